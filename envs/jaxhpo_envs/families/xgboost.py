"""XGBoost: the first k rounds of one uninterrupted loop are the k-round model."""

import functools
import math
import time
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.families.base import AUTO_SIZE, MIN_WIDE_FEATURES, Family, get_positive_float
from jaxhpo_envs.spaces import Params

if TYPE_CHECKING:
    from jaxhpo_envs.families.stages import Request, Stage

# The values with which `_run_boosting` equals the estimator's `fit` and `predict`.
_SUPPORTED_SETTINGS: dict[str, tuple[Any, ...]] = {
    "booster": (None, "gbtree"),
    "tree_method": (None, "auto", "hist"),
    "device": (None, "cpu", "cuda", "cuda:0", "gpu"),
    "multi_strategy": (None, "one_output_per_tree", "multi_output_tree"),
}
_CLASSIFIER_OBJECTIVES = ("binary:logistic", "multi:softprob")
_REGRESSOR_OBJECTIVES = (
    "reg:squarederror",
    "reg:absoluteerror",
    "reg:pseudohubererror",
    "reg:tweedie",
    "reg:gamma",
    "count:poisson",
)
# Rounds times learning rate. A fit that has not stalled by then is slow and scores poorly.
_MAX_TOTAL_STEP = 120
_MIN_REFINED_RATE, _MAX_REFINEMENT_FACTOR = 0.015, 4.0
_LEAF_WISE: Params = {"grow_policy": "lossguide", "max_depth": 12}
_COLUMN_PROPERTIES = ("feature_names", "feature_types")
_ALIASES = {
    "eta": "learning_rate",
    "alpha": "reg_alpha",
    "lambda": "reg_lambda",
    "min_split_loss": "gamma",
}
# Booster parameters that the scikit-learn classes take as extra keyword arguments. They are those
# in `save_config()` for any objective, booster or tree method, which a test checks.
_KEYWORD_PARAMS = {
    *_ALIASES,
    *("seed", "seed_per_iteration", "nthread", "fail_on_invalid_gpu_id", "debug_synchronize"),
    *("num_class", "num_target", "boost_from_average", "disable_default_eval_metric"),
    *("max_cached_hist_node", "updater", "process_type", "refresh_leaf", "sparse_threshold"),
    *("default_direction", "opt_dense_col", "multi_projection_ratio"),
    *("tweedie_variance_power", "huber_slope", "quantile_alpha", "expectile_alpha"),
    *("aft_loss_distribution", "aft_loss_distribution_scale", "ndcg_exp_gain"),
    *("lambdarank_pair_method", "lambdarank_num_pair_per_sample", "lambdarank_unbiased"),
    *("lambdarank_bias_norm", "lambdarank_normalization", "lambdarank_score_normalization"),
    *("rate_drop", "one_drop", "skip_drop", "sample_type", "normalize_type"),
    *("feature_selector", "top_k", "tolerance", "max_row_perbatch"),
}
_SAFE_PARAMS = {
    *("n_estimators", "learning_rate", "objective", "base_score", "num_parallel_tree"),
    *("max_depth", "max_leaves", "grow_policy", "min_child_weight", "max_delta_step", "gamma"),
    *("reg_alpha", "reg_lambda", "scale_pos_weight", "subsample", "sampling_method"),
    *("colsample_bytree", "colsample_bylevel", "colsample_bynode", "max_bin", "missing"),
    *("enable_categorical", "feature_types", "max_cat_threshold", "max_cat_to_onehot"),
    *("monotone_constraints", "interaction_constraints", "tweedie_variance_power"),
    *("huber_slope", "max_cached_hist_node", "eval_metric", "importance_type", "random_state"),
    *("seed", "n_jobs", "verbosity", "validate_parameters", "multi_projection_ratio"),
}
# Searched hyperparameters that the exact method rejects or ignores, and those of trees only.
_HISTOGRAM_PARAMS = "colsample_bynode", "max_bin", "max_cat_threshold"
_TREE_PARAMS = *_HISTOGRAM_PARAMS, "max_depth", "min_child_weight", "subsample", "colsample_bytree"


class XGBoost(Family):
    name = "xgboost"
    library = "xgboost"
    classes = ("XGBClassifier", "XGBRegressor")
    encoding = "categories"
    settings: ClassVar[Params] = {"enable_categorical": True}
    variant_cycles = (
        ({"multi_strategy": "multi_output_tree"}, {"multi_strategy": "one_output_per_tree"}),
        ({}, _LEAF_WISE | {"max_leaves": 32}, {}, _LEAF_WISE | {"max_leaves": 64}, {}, {}),
        ({}, {}, {"encode__statistics": "pairs"}),
    )
    size_param = "n_estimators"
    default_size = 100
    threads_param = "n_jobs"
    supports_thread_changes = supports_batching = True
    cells_per_thread = 20_000
    time_exponent = 1.0
    rounds_exponent = 0.4
    supports_early_stopping = True
    target_scales = 1e-2, 1e10
    unit_params = frozenset({"base_score", "gamma", "huber_slope", "max_delta_step", "reg_alpha"})
    needs_label_codes = predicts_from_codes = predicts_with_openmp = True
    prior_mean_score, cell_seconds = 1.0, 2e-9
    keyword_params = frozenset(_KEYWORD_PARAMS)
    safe_params = frozenset({*_SAFE_PARAMS, *_SUPPORTED_SETTINGS, *_ALIASES})

    def get_pinned_params(self, user_params: Params) -> Params:
        is_exact = user_params.get("tree_method") == "exact" or "colmaker" in str(
            user_params.get("updater")
        )
        unused = (
            _TREE_PARAMS
            if user_params.get("booster") == "gblinear"
            else _HISTOGRAM_PARAMS * is_exact
        )
        has_vector_leaves = not any(map(callable, user_params.values())) and all(
            user_params.get(name) in _SUPPORTED_SETTINGS.get(name, [None])
            for name in ("booster", "tree_method", "updater")
        )
        unused += ("multi_strategy",) * (not has_vector_leaves)
        aliased = {
            name: user_params[alias] for alias, name in _ALIASES.items() if alias in user_params
        }
        return dict.fromkeys(unused) | user_params | aliased

    def work(self, params: Params) -> float:
        rounds = params["n_estimators"]
        if rounds == AUTO_SIZE:
            rounds = 15 / _get_learning_rate(params) + 30
        max_leaves = get_positive_float(params["max_leaves"], 2**12)
        depth = min(get_positive_float(params["max_depth"], 6), math.log2(max_leaves) + 2, 12)
        return get_positive_float(rounds, 100) * (2 + depth)

    def get_metric_params(self, metric: str) -> Params:
        objectives = {
            "neg_mean_absolute_error": "reg:absoluteerror",
            "neg_median_absolute_error": "reg:absoluteerror",
            "neg_mean_poisson_deviance": "count:poisson",
            "neg_mean_gamma_deviance": "reg:gamma",
        }
        return {"objective": objectives[metric]} if metric in objectives else {}

    def get_max_iterations(self, params: Params) -> float:
        return _MAX_TOTAL_STEP / _get_learning_rate(params)

    def get_low_cost_start(self, n_features: int) -> Params:
        # Each node clears and scans a bin for each feature, which on wide tables is most of a fit.
        overrides = {"max_bin": 32, "colsample_bynode": 0.15, "max_depth": 5, "learning_rate": 0.25}
        return overrides if n_features >= MIN_WIDE_FEATURES else {}

    def get_max_refinement_factor(self, params: Params) -> float:
        return min(_get_learning_rate(params) / _MIN_REFINED_RATE, _MAX_REFINEMENT_FACTOR)

    def refine_params(self, params: Params, factor: float) -> Params:
        if not {"learning_rate", "n_estimators"} <= params.keys():
            return {}
        # At a high rate a large L2 penalty keeps the steps small. A lower rate needs less of it.
        # The defaults' values are None.
        values = {
            "learning_rate": _get_learning_rate(params),
            "reg_lambda": params.get("reg_lambda"),
        }
        changes = {
            name: float(f"{value / factor:.4g}")
            for name, value in values.items()
            if value is not None
        }
        return changes | {
            "n_estimators": round(get_positive_float(params["n_estimators"], 100) * factor)
        }

    def get_training_progress(self, params: Params) -> float:
        return super().get_training_progress(params) * _get_learning_rate(params)

    def get_gpu_params(self) -> Params:
        import xgboost

        # Left to itself, XGBoost would only warn and use the CPU.
        if not xgboost.build_info()["USE_CUDA"]:
            raise JaxhpoError("This build of XGBoost has no GPU support: install `xgboost`.")
        return {"device": "cuda"}

    def get_gpu_index(self, model: Any) -> int | None:
        device_type, _, ordinal = str(model.device).partition(":")
        return (
            int(ordinal if ordinal.isdecimal() else 0) if device_type in ("cuda", "gpu") else None
        )

    def compute_output(self, model: Any, method: str, X: Any) -> Any:
        from jaxhpo_envs.families.predictions import expand_binary_probabilities

        objectives = _CLASSIFIER_OBJECTIVES if method == "predict_proba" else _REGRESSOR_OBJECTIVES
        booster = model.get_booster()
        if (
            model.objective not in objectives
            or model.booster not in _SUPPORTED_SETTINGS["booster"]
            or booster.attr("best_iteration") is not None
        ):
            return getattr(model, method)(X, validate_features=False)
        output = booster.inplace_predict(X, missing=model.missing, validate_features=False)
        return expand_binary_probabilities(output) if method == "predict_proba" else output

    def detach(self, model: Any) -> tuple[Any, bytes]:
        from sklearn.base import clone

        # The saved model must predict on a machine without a GPU. Only this format of its trees,
        # and not a booster's pickled state, is promised to later versions.
        return clone(model).set_params(device=None), bytes(model.get_booster().save_raw("ubj"))

    def attach(self, model: Any, saved: bytes) -> None:
        _load_booster(model, saved)

    def truncate(self, model: Any, size: int) -> None:
        _load_booster(model, model.get_booster()[:size].save_raw("ubj"))
        model.n_estimators = size

    def stages(self, model: Any, request: Request) -> Iterator[Stage] | None:
        is_classifier = type(model).__name__ == self.classes[0]
        objectives = _CLASSIFIER_OBJECTIVES if is_classifier else _REGRESSOR_OBJECTIVES
        is_supported = model.objective in objectives and all(
            isinstance(getattr(model, name), str | None) and getattr(model, name) in values
            for name, values in _SUPPORTED_SETTINGS.items()
        )
        # With other values the estimator's own `fit` or `predict` raises, and so must the trial.
        is_supported &= isinstance(model.missing, Real) and _is_valid_eval_metric(model.eval_metric)
        if not (is_supported and request.sizes):
            return None
        if request.is_batched:
            from jaxhpo_envs.families.batched_xgboost import run_batched_boosting

            return run_batched_boosting(model, request, is_classifier)
        return _run_boosting(model, request, is_classifier)


def _is_valid_eval_metric(metrics: Any) -> bool:
    """Return whether `metrics` is None, one metric, or a sequence of distinctly named ones."""
    if metrics is None or isinstance(metrics, str) or callable(metrics):
        return True
    if not isinstance(metrics, Sequence):
        return False
    names = [
        getattr(metric, "__name__", None) if callable(metric) else metric for metric in metrics
    ]
    return all(isinstance(name, str) for name in names) and len(set(names)) == len(names)


def _get_learning_rate(params: Params) -> float:
    return get_positive_float(params.get("learning_rate") or params.get("eta"), 0.3)


def _load_booster(model: Any, saved: bytes | bytearray) -> None:
    """Load the booster `saved` into `model`, preserving the settings that loading overwrites."""
    names = "booster", "base_score", "feature_types", "enable_categorical"
    settings = {name: getattr(model, name) for name in names}
    model.load_model(bytearray(saved))
    vars(model).update(settings)


@functools.cache
def _get_training_classes() -> tuple[type, type]:
    """Return subclasses of `Booster` and `QuantileDMatrix` that cache their feature names.

    `Booster.update` otherwise copies both objects' names from the C library in each round.
    """
    import xgboost

    class TrainingMatrix(xgboost.QuantileDMatrix):
        @functools.cached_property
        def feature_names(self) -> Any:
            return super().feature_names

    return type("Booster", (xgboost.Booster,), dict.fromkeys(_COLUMN_PROPERTIES)), TrainingMatrix


def _run_boosting(model: Any, request: Request, is_classifier: bool) -> Iterator[Stage]:
    import xgboost

    from jaxhpo_envs.families.predictions import wrap_predictions
    from jaxhpo_envs.families.stages import Stage
    from jaxhpo_envs.families.threads import set_openmp_limit

    fold, control = request.fold, request.control
    booster_class, matrix_class = _get_training_classes()
    set_openmp_limit(thread_count := control.threads)
    params = model.get_xgb_params() | {"n_jobs": thread_count}
    if isinstance(metrics := params.get("eval_metric"), Sequence) and not isinstance(metrics, str):
        # A booster takes only a list of names. Callables apply to `eval_set`, which is not given.
        params["eval_metric"] = [metric for metric in metrics if isinstance(metric, str)]
    classes, labels = np.unique(fold.y, return_inverse=True) if is_classifier else (None, fold.y)
    if classes is not None and len(classes) > 2:
        params |= {"objective": "multi:softprob", "num_class": len(classes)}

    matrix_options = {
        "missing": model.missing,
        "enable_categorical": model.enable_categorical,
        "feature_types": model.feature_types,
    }
    key = (fold.key, "quantiles", model.max_bin, repr(matrix_options))
    if (matrices := request.cache.get(key)) is None:
        start_time = time.perf_counter()
        matrix_options["nthread"] = thread_count
        train_matrix = matrix_class(
            fold.X, labels, weight=fold.weights, max_bin=model.max_bin, **matrix_options
        )
        inputs = [xgboost.DMatrix(X, **matrix_options) for X in fold.inputs]
        matrices = train_matrix, inputs, time.perf_counter() - start_time
        request.cache.put(key, matrices, 2 * fold.n_bytes)
    train_matrix, inputs, matrix_seconds = matrices

    start_time = time.perf_counter() - matrix_seconds
    # The booster caches predictions for these matrices, so each stage adds only its new trees.
    booster = booster_class(params, [train_matrix, *inputs])

    def build() -> tuple[Any, bytes]:
        for name in _COLUMN_PROPERTIES:
            getattr(xgboost.Booster, name).fset(booster, getattr(train_matrix, name))
        return model, bytes(booster.save_raw("ubj"))

    n_rounds = 0
    for size in request.sizes:
        for round_index in range(n_rounds, size):
            control.raise_if_cancelled()
            if thread_count != control.threads:
                set_openmp_limit(thread_count := control.threads)
                booster.set_param({"n_jobs": thread_count})
            booster.update(train_matrix, round_index)
        n_rounds = size
        outputs = [booster.predict(matrix, validate_features=False) for matrix in inputs]
        models = [wrap_predictions(output, classes) for output in outputs]
        yield Stage(size, models, fold.inputs, time.perf_counter() - start_time, build)


FAMILY = XGBoost()
