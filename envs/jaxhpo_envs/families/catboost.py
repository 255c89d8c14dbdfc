"""CatBoost, an optional extra. The first k rounds of one fit are the k-round model."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from jaxhpo_envs.families.base import AUTO_SIZE, Family, count_boosting_cells, get_positive_float
from jaxhpo_envs.spaces import Params

if TYPE_CHECKING:
    from jaxhpo_envs.families.stages import Request, Stage

_ARGUMENT_BY_ALIAS = {
    **dict.fromkeys(("n_estimators", "num_boost_round", "num_trees"), "iterations"),
    "max_bin": "border_count",
    "eta": "learning_rate",
    "max_depth": "depth",
    "reg_lambda": "l2_leaf_reg",
    "colsample_bylevel": "rsm",
}
# Unless these are set, CatBoost chooses them by the number of rounds.
_ROUND_DEPENDENT_PARAMS = {"learning_rate", "leaf_estimation_iterations", "max_ctr_complexity"}
_COLUMN_PARAMS = {"cat_features", "text_features", "embedding_features"}
_LOGGING_PARAMS = {"verbose", "silent", "logging_level"}
_FILE_PARAMS = {"allow_writing_files", "train_dir", "save_snapshot"}
_SAFE_PARAMS = {
    *("iterations", "depth", "max_depth", "l2_leaf_reg", "reg_lambda", "rsm", "colsample_bylevel"),
    *("random_strength", "bagging_temperature", "bootstrap_type", "subsample"),
    *("border_count", "max_bin"),
    *("grow_policy", "max_leaves", "min_data_in_leaf", "one_hot_max_size", "cat_features"),
    *("loss_function", "random_state", "random_seed", "thread_count", "allow_writing_files"),
    *_ROUND_DEPENDENT_PARAMS,
    *_LOGGING_PARAMS,
}


class CatBoost(Family):
    name = "catboost"
    library = "jaxhpo_envs.families.catboost_estimators"
    classes = ("CatBoostClassifier", "CatBoostRegressor")
    extra = "catboost"
    encoding = "categories"
    settings: ClassVar[Params] = {"verbose": False, "allow_writing_files": False}
    size_param = "iterations"
    threads_param = "thread_count"
    supports_early_stopping = True
    cells_per_thread = 50_000
    time_exponent = 1.0
    rounds_exponent = 0.4
    startup_seconds, cell_seconds = 0.3, 2e-9
    safe_params = frozenset(_SAFE_PARAMS)

    def create_estimator(self, task: str, seed: int) -> Any:
        return super().create_estimator(task, seed).set_params(random_state=seed)

    def has_class(self, module: str, name: str) -> bool:
        return name in self.classes and module in (self.library, "catboost.core")

    def get_pinned_params(self, user_params: Params) -> Params:
        return user_params | {
            name: user_params[alias]
            for alias, name in _ARGUMENT_BY_ALIAS.items()
            if alias in user_params
        }

    def work(self, params: Params) -> float:
        rounds = params.get("iterations")
        if rounds == AUTO_SIZE:
            rounds = 30 / get_positive_float(params.get("learning_rate"), 0.1) + 30
        depth = min(get_positive_float(params.get("depth"), 6), 16)
        # Each leaf scans every bin of every column.
        bin_fraction = get_positive_float(params.get("border_count"), 254) / 254
        return get_positive_float(rounds, 1000) * (depth + bin_fraction * 2**depth / 12)

    def estimate_fit_seconds(
        self, work: float, n_rows: int, n_columns: int, n_classes: int
    ) -> float:
        return 0.02 + self.cell_seconds * work * count_boosting_cells(n_rows, n_columns, n_classes)

    def accepts_frame(self, model: Any, X: Any, names: Collection[str]) -> bool:
        from jaxhpo_envs.preprocessing.encoding import has_categories
        from jaxhpo_envs.preprocessing.raw_table import to_pandas

        declares_columns = not _COLUMN_PARAMS.isdisjoint([*model.get_params(), *names])
        return declares_columns or not has_categories(to_pandas(X))

    def enable_categories(self, model: Any) -> Any:
        from jaxhpo_envs.families import catboost_estimators

        return getattr(catboost_estimators, type(model).__name__)(**model.get_params())

    def set_fit_params(self, model: Any, thread_count: int) -> Params:
        params = model.get_params()
        overrides: Params = {"thread_count": thread_count}
        # By default CatBoost logs each round, and writes `catboost_info` to the working directory.
        if _LOGGING_PARAMS.isdisjoint(params):
            overrides["verbose"] = False
        if _FILE_PARAMS.isdisjoint(params):
            overrides["allow_writing_files"] = False
        model.set_params(**overrides)
        return {name: params.get(name) for name in overrides}

    def restore_params(self, model: Any, params: Params) -> None:
        # `set_params` refuses a fitted model, and cannot unset a value.
        state = model.__getstate__() | params
        model.__init__()
        model.__setstate__({name: value for name, value in state.items() if value is not None})

    def detach(self, model: Any) -> tuple[Any, bytes]:
        return type(model)(**model.get_params()), _serialize_trees(model)

    def attach(self, model: Any, saved: bytes) -> None:
        model.load_model(blob=saved)

    def truncate(self, model: Any, size: int) -> None:
        model.shrink(size)
        self.restore_params(model, {"iterations": size})

    def stages(self, model: Any, request: Request) -> Iterator[Stage] | None:
        params = model.get_params()
        classes = np.unique(request.fold.y) if type(model).__name__ == self.classes[0] else None
        loss = "RMSE" if classes is None else "Logloss" if len(classes) == 2 else "MultiClass"
        is_supported = params.get("loss_function", loss) == loss
        is_supported &= params.keys() >= _ROUND_DEPENDENT_PARAMS
        return _run_boosting(model, request, classes) if is_supported and request.sizes else None


class _RoundObserver:
    """CatBoost's metric and callback, as only a metric is shown the predictions of each round.

    `on_round` gets the round count and the raw predictions `[outputs, rows]` for each of the
    `input_count` validation sets. It ends the fit by raising.
    """

    def __init__(self, on_round: Callable[[int, Sequence[np.ndarray]], None], input_count: int):
        self._on_round, self._input_count = on_round, input_count
        self._outputs: list[np.ndarray] = []
        self.error: BaseException | None = None

    def __deepcopy__(self, memo: Any) -> _RoundObserver:
        """Return `self`, as `fit` copies its parameters."""
        return self

    def evaluate(self, approxes: Any, target: Any, weight: Any) -> tuple[float, float]:
        self._outputs.append(np.array(approxes))
        return 0.0, 1.0

    def get_final_error(self, error: float, weight: float) -> float:
        # CatBoost compiles with Numba, in every fit, any method that does not use `self`.
        return 0.0 * self._input_count

    def is_max_optimal(self) -> bool:
        return False

    def after_iteration(self, info: Any) -> bool:
        # The training rows are evaluated first.
        outputs, self._outputs = self._outputs[-self._input_count :], []
        try:
            self._on_round(info.iteration, outputs)
        except BaseException as error:
            # Raised through the library, it would lose its type and the model.
            self.error = error
        return self.error is None


def _serialize_trees(model: Any) -> bytes:
    """Return the fitted `model` in CatBoost's own binary format."""
    with tempfile.TemporaryDirectory() as directory:
        model.save_model(path := Path(directory, "model.cbm"))
        return path.read_bytes()


def _convert_raw_output(raw: np.ndarray, classes: np.ndarray | None) -> np.ndarray:
    from scipy.special import expit, softmax

    if classes is None:
        return raw[0]
    return expit(raw[0]) if len(raw) == 1 else softmax(raw.T, axis=1)


def _run_boosting(model: Any, request: Request, classes: np.ndarray | None) -> Iterator[Stage]:
    from jaxhpo_envs.families.callbacks import iterate_callback_values
    from jaxhpo_envs.families.predictions import wrap_predictions
    from jaxhpo_envs.families.stages import Stage

    fold, start_time = request.fold, time.perf_counter()
    running_model = type(model)(**model.get_params())
    FAMILY.set_fit_params(running_model, request.control.threads)

    def run_fit(emit: Callable[[tuple[int, Sequence[np.ndarray]]], None]) -> None:
        def on_round(size: int, outputs: Sequence[np.ndarray]) -> None:
            request.control.raise_if_cancelled()
            if size in request.sizes:
                emit((size, outputs))

        observer = _RoundObserver(on_round, len(fold.inputs))
        running_model.set_params(
            iterations=request.sizes[-1], eval_metric=observer, use_best_model=False
        )
        # The labels of a validation set are required, but only the observer sees them.
        eval_set = [(X, np.repeat(fold.y[:1], X.shape[0])) for X in fold.inputs]
        running_model.fit(
            fold.X, fold.y, sample_weight=fold.weights, eval_set=eval_set, callbacks=[observer]
        )
        if observer.error:
            raise observer.error

    def build() -> tuple[Any, bytes]:
        # The library has a model only once its fit has ended.
        checkpoints.close()
        return model, _serialize_trees(running_model)

    with contextlib.closing(checkpoints := iterate_callback_values(run_fit)):
        for size, outputs in checkpoints:
            models = [wrap_predictions(_convert_raw_output(o, classes), classes) for o in outputs]
            yield Stage(size, models, fold.inputs, time.perf_counter() - start_time, build)


FAMILY = CatBoost()
