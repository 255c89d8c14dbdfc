"""scikit-learn's histogram gradient boosting. The first k rounds are the k-round model."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxhpo_envs.families.base import Family, count_boosting_cells, get_positive_float
from jaxhpo_envs.spaces import Params

if TYPE_CHECKING:
    from jaxhpo_envs.families.stages import Request, Stage

# With more training rows, `early_stopping="auto"` holds out validation rows.
_MAX_ROWS_WITHOUT_EARLY_STOPPING = 10_000
_SAFE_PARAMS = {
    *("max_iter", "learning_rate", "loss", "quantile", "max_leaf_nodes", "max_depth", "max_bins"),
    *("min_samples_leaf", "l2_regularization", "max_features", "categorical_features"),
    *("monotonic_cst", "interaction_cst", "class_weight", "early_stopping", "random_state"),
}


class HistGradientBoosting(Family):
    name = "hist_gradient_boosting"
    library = "sklearn.ensemble"
    classes = ("HistGradientBoostingClassifier", "HistGradientBoostingRegressor")
    encoding = "categories"
    size_param = "max_iter"
    supports_early_stopping = predicts_with_openmp = True
    cells_per_thread = 50_000
    cell_seconds = 4.7e-10
    # skops saves its small trees one by one.
    bytes_per_second = 3e6
    safe_params = frozenset(_SAFE_PARAMS)

    def work(self, params: Params) -> float:
        return get_positive_float(params["max_iter"], 100) * (
            10 + get_positive_float(params["max_leaf_nodes"], 100)
        )

    def estimate_fit_seconds(
        self, work: float, n_rows: int, n_columns: int, n_classes: int
    ) -> float:
        return 0.005 + self.cell_seconds * work * count_boosting_cells(n_rows, n_columns, n_classes)

    def truncate(self, model: Any, size: int) -> None:
        # scikit-learn has no public access to the trees.
        model.max_iter, model._predictors = size, model._predictors[:size]

    def stages(self, model: Any, request: Request) -> Iterator[Stage] | None:
        import pandas as pd

        fold = request.fold
        is_small = len(fold.y) <= _MAX_ROWS_WITHOUT_EARLY_STOPPING
        if not (model.early_stopping is False or (model.early_stopping == "auto" and is_small)):
            return None
        if not request.sizes or not isinstance(fold.X, np.ndarray | pd.DataFrame):
            return None
        classes = np.unique(fold.y) if type(model).__name__ == self.classes[0] else None
        return (
            _run_boosting(model, request, classes) if classes is None or len(classes) > 1 else None
        )


def _run_boosting(model: Any, request: Request, classes: np.ndarray | None) -> Iterator[Stage]:
    """Yield the stages of one uninterrupted fit, as each warm start would bin the rows again.

    The estimator's only callback is the scorer of its early stopping. With `X_val` it trains on all
    rows, and calls that scorer after each round: for training rows, then for the binned `X_val`.
    """
    import pandas as pd
    from sklearn.base import clone

    from jaxhpo_envs.families.callbacks import iterate_callback_values
    from jaxhpo_envs.families.predictions import wrap_predictions
    from jaxhpo_envs.families.stages import Stage

    fold, start_time = request.fold, time.perf_counter()
    concatenate = pd.concat if isinstance(fold.inputs[0], pd.DataFrame) else np.concatenate
    X_val = concatenate(fold.inputs)
    split_indices = np.cumsum([len(X) for X in fold.inputs])[:-1]
    max_size = request.sizes[-1]
    running_model = clone(model).set_params(
        max_iter=max_size, early_stopping=True, n_iter_no_change=max_size + 1
    )

    def run_fit(emit: Callable[[tuple[int, np.ndarray]], None]) -> None:
        def on_round(estimator: Any, X: np.ndarray, y: np.ndarray, **weights: Any) -> float:
            request.control.raise_if_cancelled()
            size = len(estimator.validation_score_)
            if len(estimator.train_score_) > size and size in request.sizes:
                emit((size, (estimator.predict if classes is None else estimator.predict_proba)(X)))
            return 0.0

        y_val = np.repeat(fold.y[:1], len(X_val))
        running_model.set_params(scoring=on_round)
        running_model.fit(fold.X, fold.y, fold.weights, X_val=X_val, y_val=y_val)

    def build() -> tuple[Any, bytes]:
        # One round sets all other fitted attributes as a plain fit does.
        model.set_params(max_iter=1).fit(fold.X, fold.y, fold.weights)
        model.max_iter, model._predictors = running_model.n_iter_, running_model._predictors[:]
        return model, b""

    with contextlib.closing(iterate_callback_values(run_fit)) as checkpoints:
        for size, output in checkpoints:
            models = [wrap_predictions(part, classes) for part in np.split(output, split_indices)]
            yield Stage(size, models, fold.inputs, time.perf_counter() - start_time, build)


FAMILY = HistGradientBoosting()
