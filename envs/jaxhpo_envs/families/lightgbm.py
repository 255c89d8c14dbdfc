"""LightGBM, an optional extra. The first k rounds of one fit are the k-round model."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from jaxhpo_envs.families import FAMILY_DIRECTORY
from jaxhpo_envs.families.base import Family, count_boosting_cells, get_positive_float
from jaxhpo_envs.spaces import Params

if TYPE_CHECKING:
    from jaxhpo_envs.families.stages import Request, Stage

# LightGBM's other names for the arguments of the scikit-learn classes.
_ALIASES = {
    "boosting_type": "boosting boost",
    "n_estimators": "num_iterations num_iteration n_iter num_tree num_trees num_round num_rounds"
    " nrounds num_boost_round max_iter",
    "learning_rate": "shrinkage_rate eta",
    "num_leaves": "num_leaf max_leaves max_leaf max_leaf_nodes",
    "min_child_samples": "min_data_in_leaf min_data_per_leaf min_data min_samples_leaf",
    "min_child_weight": "min_sum_hessian_in_leaf min_sum_hessian_per_leaf min_sum_hessian"
    " min_hessian",
    "min_split_gain": "min_gain_to_split",
    "subsample": "bagging_fraction sub_row bagging",
    "subsample_freq": "bagging_freq",
    "colsample_bytree": "feature_fraction sub_feature",
    "reg_alpha": "lambda_l1 l1_regularization",
    "reg_lambda": "lambda_l2 lambda l2_regularization",
}
_ARGUMENT_BY_ALIAS = {
    alias: name for name, aliases in _ALIASES.items() for alias in aliases.split()
}
# The scikit-learn classes take all of LightGBM's parameters and their aliases as extra keyword
# arguments. A test compares this list with the installed library's.
_KEYWORD_PARAMS = (FAMILY_DIRECTORY / "lightgbm_params.txt").read_text().split()
_SAFE_PARAMS = {
    *("boosting_type", "objective", "n_estimators", "learning_rate", "num_leaves", "max_depth"),
    *("min_child_samples", "min_child_weight", "min_split_gain", "reg_alpha", "reg_lambda"),
    *("subsample", "subsample_freq", "colsample_bytree", "colsample_bynode", "extra_trees"),
    *("class_weight", "scale_pos_weight", "is_unbalance", "max_bin", "subsample_for_bin"),
    *("cat_l2", "cat_smooth", "max_cat_threshold", "max_cat_to_onehot", "min_data_per_group"),
    *("max_delta_step", "path_smooth", "monotone_constraints", "interaction_constraints"),
    *("alpha", "tweedie_variance_power", "deterministic", "force_col_wise", "force_row_wise"),
    *("importance_type", "random_state", "n_jobs", "verbose", "verbosity"),
}
_CLASSIFIER_OBJECTIVES = (None, "binary", "multiclass")
_REGRESSOR_OBJECTIVES = (
    *(None, "regression", "l2", "regression_l1", "l1"),
    *("huber", "quantile", "poisson", "gamma", "tweedie"),
)


class LightGBM(Family):
    name = "lightgbm"
    library = "lightgbm"
    classes = ("LGBMClassifier", "LGBMRegressor")
    extra = "lightgbm"
    encoding = "categories"
    settings: ClassVar[Params] = {"verbose": -1}
    size_param = "n_estimators"
    threads_param = "n_jobs"
    supports_early_stopping = predicts_from_codes = predicts_with_openmp = True
    cell_seconds = 3.8e-10
    cells_per_thread = 50_000
    unit_params = frozenset({"max_delta_step", "min_split_gain", "reg_alpha"})
    keyword_params = frozenset(_KEYWORD_PARAMS)
    safe_params = frozenset(_SAFE_PARAMS)

    def compute_output(self, model: Any, method: str, X: Any) -> Any:
        from jaxhpo_envs.families.predictions import expand_binary_probabilities

        # The estimator's methods warn if an array lacks the feature names of `fit`.
        if method == "predict" and hasattr(model, "classes_"):
            return model.classes_[self.compute_output(model, "predict_proba", X).argmax(axis=1)]
        is_raw = method == "decision_function"
        output = model.booster_.predict(X, raw_score=is_raw, num_threads=max(model.n_jobs or 0, 0))
        return expand_binary_probabilities(output) if method == "predict_proba" else output

    def get_pinned_params(self, user_params: Params) -> Params:
        user_params = user_params | {
            name: user_params[alias]
            for alias, name in _ARGUMENT_BY_ALIAS.items()
            if alias in user_params
        }
        # Sampling by gradient cannot be combined with bagging.
        strategies = {
            str(user_params.get(name)).lower() for name in ("boosting_type", "data_sample_strategy")
        }
        return (
            {"subsample": 1.0, "subsample_freq": 0} | user_params
            if "goss" in strategies
            else user_params
        )

    def work(self, params: Params) -> float:
        return get_positive_float(params["n_estimators"], 100) * (
            10 + get_positive_float(params["num_leaves"], 31)
        )

    def estimate_fit_seconds(
        self, work: float, n_rows: int, n_columns: int, n_classes: int
    ) -> float:
        return 0.005 + self.cell_seconds * work * count_boosting_cells(n_rows, n_columns, n_classes)

    def truncate(self, model: Any, size: int) -> None:
        empty_rounds = vars(model).pop("empty_rounds_", [])
        n_iterations = size - sum(round_index < size for round_index in empty_rounds)
        model.booster_.model_from_string(model.booster_.model_to_string(n_iterations))
        model.n_estimators = model.booster_.params["num_iterations"] = size

    def stages(self, model: Any, request: Request) -> Iterator[Stage] | None:
        is_classifier = type(model).__name__ == self.classes[0]
        objectives = _CLASSIFIER_OBJECTIVES if is_classifier else _REGRESSOR_OBJECTIVES
        # DART rescales earlier trees in each round, and a random forest averages them.
        if model.boosting_type not in ("gbdt", "goss") or model.objective not in objectives:
            return None
        if is_classifier:
            n_classes = len(np.unique(request.fold.y))
            # In these cases `predict_proba` does not return one column for each class.
            if n_classes < 2 or (n_classes == 2 and model.objective == "multiclass"):
                return None
        return _run_boosting(model, request) if request.sizes else None


def _create_booster(model: Any, request: Request) -> Any:
    """Fit `model` for one round, and return a new booster with its parameters and binned rows.

    The estimator thus validates the input, and encodes labels and class weights. The booster has
    one thread: LightGBM's sums depend on the thread count, which cannot change during a fit.
    """
    import lightgbm
    from sklearn.utils import check_array

    fold, captured = request.fold, []

    def capture_setup(environment: Any) -> None:
        captured.append((environment.params, environment.model.train_set))

    n_jobs, model.n_jobs, model.n_estimators = model.n_jobs, 1, 1
    model.fit(fold.X, fold.y, sample_weight=fold.weights, callbacks=[capture_setup])
    model.n_jobs, model.n_estimators = n_jobs, request.sizes[-1]
    ((params, train_set),) = captured
    params = params | {"num_iterations": request.sizes[-1], "metric": "None"}
    booster = lightgbm.Booster(params, train_set)
    # The booster updates the predictions of a validation set with each new tree.
    for index, X in enumerate(fold.inputs):
        if not hasattr(X, "columns"):
            X = check_array(X, accept_sparse=True, ensure_all_finite=False)
        booster.add_valid(train_set.create_valid(X, params=params), f"input {index}")
    return booster


def _get_predictions(booster: Any) -> list[np.ndarray]:
    """Return a copy of the current predictions for each validation set of `booster`."""
    outputs = []

    def capture_output(output: np.ndarray, dataset: Any) -> list:
        outputs.append(output.copy())
        return []

    booster.eval_valid(capture_output)
    return outputs


def _run_boosting(model: Any, request: Request) -> Iterator[Stage]:
    from jaxhpo_envs.families.predictions import wrap_predictions
    from jaxhpo_envs.families.stages import Stage

    start_time = time.perf_counter()
    booster = _create_booster(model, request)
    classes = getattr(model, "classes_", None)
    # A round that finds no split adds no tree, unless it is the first. `truncate` skips those.
    empty_rounds: list[int] = []

    def build() -> tuple[Any, bytes]:
        model.booster_.model_from_string(booster.model_to_string())
        model.empty_rounds_ = list(empty_rounds)
        return model, b""

    n_rounds = 0
    for size in request.sizes:
        for round_index in range(n_rounds, size):
            request.control.raise_if_cancelled()
            if booster.update() and round_index:
                empty_rounds.append(round_index)
        n_rounds = size
        models = [wrap_predictions(output, classes) for output in _get_predictions(booster)]
        yield Stage(size, models, request.fold.inputs, time.perf_counter() - start_time, build)


FAMILY = LightGBM()
