"""Random forests: the first k trees of a forest are the k-tree forest."""

import copy
import io
import time
from collections.abc import Iterator
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxhpo_envs.families.base import MIN_WIDE_FEATURES, Family, get_positive_float
from jaxhpo_envs.spaces import Params

if TYPE_CHECKING:
    from jaxhpo_envs.families.stages import Request, Stage

# Trees are fitted, evaluated and freed in batches, so the whole forest need not be in memory.
_MAX_BATCH_TREES = 100
# Slow trees have smaller batches, so that a cancelled fit stops before its worker is killed.
_BATCH_SECONDS, _MIN_TREES_PER_THREAD = 0.15, 2
_BYTES_PER_NODE = 96
_MAX_REFINED_TREES = 1000
_SAFE_PARAMS = {
    *("n_estimators", "criterion", "max_depth", "max_features", "max_leaf_nodes", "ccp_alpha"),
    *("min_samples_split", "min_samples_leaf", "min_weight_fraction_leaf"),
    *("min_impurity_decrease", "monotonic_cst", "bootstrap", "max_samples", "class_weight"),
    *("oob_score", "random_state", "n_jobs", "verbose", "warm_start"),
}


class RandomForest(Family):
    name = "random_forest"
    library = "sklearn.ensemble"
    classes = ("RandomForestClassifier", "RandomForestRegressor")
    size_param = "n_estimators"
    threads_param = "n_jobs"
    supports_thread_changes = True
    cells_per_thread = 10_000
    prior_mean_score, cell_seconds = -0.7, 1e-7
    safe_params = frozenset(_SAFE_PARAMS)
    unit_params = frozenset({"ccp_alpha", "min_impurity_decrease"})

    def get_pinned_params(self, user_params: Params) -> Params:
        # Both of these fail without bootstrap samples.
        needs_bootstrap = user_params.get("oob_score") or user_params.get("max_samples")
        return {"bootstrap": True} | user_params if needs_bootstrap else user_params

    def migrate_params(self, params: Params, is_classifier: bool) -> Params:
        if params.get("max_features") == "auto":
            return params | {"max_features": "sqrt" if is_classifier else 1.0}
        return params

    def canonical(self, params: Params) -> Params:
        params = dict(params)
        if params["criterion"] == "log_loss":
            params["criterion"] = "entropy"
        split, leaf = params["min_samples_split"], params["min_samples_leaf"]
        if all(isinstance(count, Integral) for count in (split, leaf)) and 2 <= split <= 2 * leaf:
            params["min_samples_split"] = 2
        return params

    def work(self, params: Params) -> float:
        feature_fraction = min(get_positive_float(params["max_features"], 0.25), 1.0)
        row_fraction = min(get_positive_float(params["max_samples"], 1.0), 1.0)
        depth_factor = get_positive_float(params["min_samples_leaf"], 1.0) ** -0.15
        return get_positive_float(params["n_estimators"], 100) * (
            0.1 + feature_fraction * row_fraction * depth_factor
        )

    def estimate_fit_seconds(
        self, work: float, n_rows: int, n_columns: int, n_classes: int
    ) -> float:
        return 0.1 + super().estimate_fit_seconds(work, n_rows, n_columns, 0)

    def get_metric_params(self, metric: str) -> Params:
        # A forest for the absolute error is too slow to be of use.
        return {"criterion": "poisson"} if metric == "neg_mean_poisson_deviance" else {}

    def get_low_cost_start(self, n_features: int) -> Params:
        # Few trees do not average out the noise of one-row leaves.
        if n_features >= MIN_WIDE_FEATURES:
            return {"max_features": 0.05, "min_samples_leaf": 3}
        # Many trees on a subsample score better than a few on all rows.
        return {"min_samples_leaf": 8, "max_samples": 0.3}

    def get_max_pretraining_rows(self, n_classes: int) -> int:
        return 10_000

    def get_max_refinement_factor(self, params: Params) -> float:
        return _MAX_REFINED_TREES / get_positive_float(params.get("n_estimators"), 100)

    def refine_params(self, params: Params, factor: float) -> Params:
        if "n_estimators" not in params:
            return {}
        return {"n_estimators": round(params["n_estimators"] * factor)}

    def compute_output(self, model: Any, method: str, X: Any) -> Any:
        """Sum the trees' outputs directly, as joblib and each tree's checks take far longer."""
        is_mean = (method == "predict_proba") == hasattr(model, "classes_")
        is_serial = model.n_jobs in (None, 1)
        has_categories = getattr(model, "is_categorical_", None) is not None
        if not (is_mean and is_serial and isinstance(X, np.ndarray)) or has_categories:
            return super().compute_output(model, method, X)
        X = X.astype(np.float32, copy=False)
        total = model.estimators_[0].tree_.predict(X)
        for tree in model.estimators_[1:]:
            total += tree.tree_.predict(X)
        return (total[:, 0] if method == "predict" else total) / len(model.estimators_)

    def detach(self, model: Any) -> tuple[Any, bytes]:
        """Pack `model`'s trees into a few arrays, as skops takes half a millisecond for each."""
        states = [tree.tree_.__getstate__() for tree in model.estimators_]
        arrays: dict[str, Any] = {"seeds": [tree.random_state for tree in model.estimators_]}
        for key in ("max_depth", "node_count"):
            arrays[key] = [state[key] for state in states]
        for key in ("nodes", "values"):
            arrays[key] = np.concatenate([state[key] for state in states])
        np.savez(file := io.BytesIO(), **arrays)
        model = copy.copy(model)
        model.estimators_ = model.estimators_[:1]
        return model, file.getvalue()

    def attach(self, model: Any, saved: bytes) -> None:
        if not saved:
            return
        arrays = dict(np.load(io.BytesIO(saved), allow_pickle=False))
        for key in ("nodes", "values"):
            arrays[key] = np.split(arrays[key], np.cumsum(arrays["node_count"])[:-1])
        (template,), model.estimators_ = model.estimators_, []
        tree_class, shape, _ = template.tree_.__reduce__()
        for index, seed in enumerate(arrays.pop("seeds").tolist()):
            model.estimators_.append(tree := copy.copy(template))
            tree.random_state, tree.tree_ = seed, tree_class(*shape)
            tree.tree_.__setstate__({key: column[index] for key, column in arrays.items()})

    def truncate(self, model: Any, size: int) -> None:
        model.n_estimators, model.estimators_ = size, model.estimators_[:size]

    def stages(self, model: Any, request: Request) -> Iterator[Stage] | None:
        # Growing in batches replays the seed, which a RandomState object does not allow.
        is_reproducible = model.random_state is None or isinstance(model.random_state, Integral)
        if not is_reproducible or model.oob_score or not request.sizes:
            return None
        return _grow_forest(model, request)


def _grow_forest(forest: Any, request: Request) -> Iterator[Stage]:
    from sklearn.base import is_classifier
    from sklearn.utils import check_array

    from jaxhpo_envs.families.predictions import wrap_predictions
    from jaxhpo_envs.families.stages import Stage

    fold, control = request.fold, request.control
    inputs = [
        check_array(X, dtype=np.float32, accept_sparse="csr", ensure_all_finite="allow-nan")
        for X in fold.inputs
    ]
    classes = np.unique(fold.y) if is_classifier(forest) else None
    method = "predict" if classes is None else "predict_proba"

    # The sums over the trees of an earlier, smaller fit are all that scoring a larger one needs.
    empty_state: tuple = 0, [0.0] * len(inputs), 0.0, [], 0
    n_trees, totals, fit_seconds, trees, n_bytes = (
        request.cache.get(request.reuse_key) or empty_state
    )
    if n_trees > request.sizes[-1] or (request.model_bytes and len(trees) < n_trees):
        n_trees, totals, fit_seconds, trees, n_bytes = empty_state
    trees = list(trees)
    start_time = time.perf_counter() - fit_seconds
    settings = {"warm_start": forest.warm_start, "n_jobs": forest.n_jobs}

    def build() -> tuple[Any, bytes] | None:
        forest.estimators_ = trees
        return (forest.set_params(**settings), b"") if len(trees) == n_trees else None

    for size in [size for size in request.sizes if size >= n_trees]:
        while n_trees < size:
            control.raise_if_cancelled()
            # A warm start reads only how many trees there are, to skip their seeds.
            forest.estimators_ = [None] * n_trees
            forest.warm_start, forest.n_jobs = True, control.threads
            n_trees_in_time = int(_BATCH_SECONDS * n_trees / (time.perf_counter() - start_time))
            batch_size = min(
                max(n_trees_in_time, _MIN_TREES_PER_THREAD * control.threads), _MAX_BATCH_TREES
            )
            forest.n_estimators = min(size, n_trees + batch_size)
            forest.fit(fold.X, fold.y, sample_weight=fold.weights)
            for tree in forest.estimators_[n_trees:]:
                predict = getattr(tree, method)
                totals = [
                    total + predict(X, check_input=not isinstance(X, np.ndarray))
                    for total, X in zip(totals, inputs, strict=True)
                ]
                n_bytes += _BYTES_PER_NODE * tree.tree_.node_count + tree.tree_.value.nbytes
                trees += [tree] if n_bytes <= request.model_bytes else []
            n_trees = forest.n_estimators
        fit_seconds = time.perf_counter() - start_time
        cached_bytes = sum(total.nbytes for total in totals) + min(n_bytes, request.model_bytes)
        request.cache.put(
            request.reuse_key, (n_trees, totals, fit_seconds, trees[:], n_bytes), cached_bytes
        )
        models = [wrap_predictions(total / size, classes) for total in totals]
        yield Stage(size, models, inputs, fit_seconds, build, n_bytes)


FAMILY = RandomForest()
