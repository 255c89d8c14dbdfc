"""A neural network. Its fits report checkpoints, and can be cancelled between chunks of steps."""

import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from jaxhpo_envs.families.base import Family, get_positive_float
from jaxhpo_envs.spaces import Params

if TYPE_CHECKING:
    from jaxhpo_envs.families.stages import Request, Stage

# The time of a step's fixed part, as a multiple of one weight's.
_STEP_COST = 8700
_TYPICAL_COLUMNS, _TYPICAL_RAMPS, _TYPICAL_RAMPS_PER_BIN = 40, 250, 12
_MAX_CHECKPOINTS, _MAX_OVERHEAD = 6, 0.03
# A checkpoint's cost in training steps: a fixed part, and one step for this many validation rows.
_CHECKPOINT_STEPS, _PREDICTED_ROWS_PER_STEP = 0.6, 260
_NARROW_PARAMS: Params = {"width": 64, "learning_rate": 0.02, "dropout": 0.05}
_RAW_INPUT_PARAMS: Params = {"bins": 1, "encode__statistics": "high_cardinality"}
_LOW_COST_PARAMS = _NARROW_PARAMS | {"epochs": 8}
_SAFE_PARAMS = {
    *("epochs", "width", "depth", "learning_rate", "weight_decay", "dropout", "bins"),
    *("label_smoothing", "loss", "device", "random_state"),
}


class NeuralNetwork(Family):
    name = "mlp"
    library = "jaxhpo_envs.network"
    classes = ("NetworkClassifier", "NetworkRegressor")
    encoding = "scaled"
    supports_batching = True
    warm_up_params: ClassVar[Params] = {"epochs": 0.001}
    time_exponent = 0.75
    prior_mean_score, startup_seconds = 0.7, 1.5
    safe_params = frozenset(_SAFE_PARAMS)
    # Few widths, depths and bins, as each combination is compiled.
    additional_start_params = (
        _RAW_INPUT_PARAMS | {"epochs": 30, "weight_decay": 0.25, "dropout": 0.05},
        {"epochs": 30, "weight_decay": 0.2, "dropout": 0.03},
        {"depth": 1, "width": 256, "epochs": 25, "learning_rate": 0.01, "weight_decay": 1.5},
        _NARROW_PARAMS,
        _NARROW_PARAMS | _RAW_INPUT_PARAMS | {"epochs": 30, "dropout": 0.03},
        _RAW_INPUT_PARAMS
        | {"width": 256, "epochs": 60, "learning_rate": 0.006, "weight_decay": 0.25},
        _LOW_COST_PARAMS,
    )

    def work(self, params: Params) -> float:
        width, depth = (
            get_positive_float(params["width"], 128),
            get_positive_float(params["depth"], 3),
        )
        n_inputs = _TYPICAL_COLUMNS + min(
            _TYPICAL_RAMPS_PER_BIN * (get_positive_float(params["bins"], 1) - 1), _TYPICAL_RAMPS
        )
        n_weights = width * (n_inputs + (depth - 1) * width)
        return get_positive_float(params["epochs"], 30) * (_STEP_COST + n_weights)

    def estimate_fit_seconds(
        self, work: float, n_rows: int, n_columns: int, n_classes: int
    ) -> float:
        training_seconds = 1.16e-7 * work * (n_rows / 1000) ** self.time_exponent
        # Computing the inputs and predicting the validation rows take time linear in the rows.
        return training_seconds * (1 + n_columns / 750) + 2.7e-8 * n_rows * (n_columns + 350)

    def get_metric_params(self, metric: str) -> Params:
        if metric.endswith("absolute_error"):
            return {"loss": "absolute_error"}
        return {"loss": "poisson"} if metric == "neg_mean_poisson_deviance" else {}

    def compute_output(self, model: Any, method: str, X: Any) -> Any:
        if method == "predict" and hasattr(model, "classes_"):
            return model.predict(X)
        return model.predict_unchecked(X)

    def get_low_cost_start(self, n_features: int) -> Params:
        return dict(_LOW_COST_PARAMS)

    def refine_params(self, params: Params, factor: float) -> Params:
        return {"epochs": round(get_positive_float(params.get("epochs"), 30) * factor)}

    def get_gpu_params(self) -> Params:
        return {"device": "gpu"}

    def get_gpu_index(self, model: Any) -> int | None:
        return 0 if model.device == "gpu" else None

    def stages(self, model: Any, request: Request) -> Iterator[Stage]:
        from jaxhpo_envs.families.predictions import wrap_predictions
        from jaxhpo_envs.families.stages import Stage

        fold, last_epoch, validation_inputs = request.fold, 0, None
        start_time = previous_time = time.perf_counter()
        previous_step_count = 0
        for progress in model.fit_in_chunks(fold.X, fold.y, fold.weights, request.is_batched):
            request.control.raise_if_cancelled()
            now = time.perf_counter()
            # Later fits are planned from this one's time, and do not repeat the start-up.
            start_time += progress.is_startup * (now - previous_time)
            previous_time = now
            if not 0 < progress.step_count < progress.total_steps:
                continue
            interval = _get_checkpoint_interval(progress.total_steps, len(fold.inputs[0]))
            is_due = progress.step_count // interval > previous_step_count // interval
            previous_step_count = progress.step_count
            epoch = int(model.epochs * progress.step_count / progress.total_steps)
            if not is_due or epoch <= last_epoch:
                continue
            if validation_inputs is None:
                validation_inputs = _compute_float32_inputs(model, fold.inputs[0])
            last_epoch = epoch
            output = model.predict_with_layers(progress.get_layers(), validation_inputs)
            if np.isfinite(output).all():
                models = [wrap_predictions(output, getattr(model, "classes_", None))]
                seconds = time.perf_counter() - start_time
                yield Stage(
                    None, models, fold.inputs[:1], seconds, lambda: None, checkpoint_iteration=epoch
                )

        fit_end_time, classes = time.perf_counter(), getattr(model, "classes_", None)
        predict = model.predict if classes is None else model.predict_proba
        outputs = [predict(X) for X in fold.inputs]
        models, end_time = (
            [wrap_predictions(output, classes) for output in outputs],
            time.perf_counter(),
        )
        n_bytes = sum(kernel.nbytes for kernel in model.kernels_)
        costs = n_bytes, (end_time - fit_end_time) / sum(map(len, outputs))
        yield Stage(None, models, fold.inputs, end_time - start_time, lambda: (model, b""), *costs)


def _get_checkpoint_interval(total_steps: int, n_validation_rows: int) -> int:
    """Return the steps between checkpoints that keeps their cost within `_MAX_OVERHEAD`."""
    cost_in_steps = _CHECKPOINT_STEPS + n_validation_rows / _PREDICTED_ROWS_PER_STEP
    # Computing the first layer's inputs, once, costs about as much as one checkpoint.
    n_checkpoints = int(_MAX_OVERHEAD * total_steps / cost_in_steps) - 1
    return math.ceil(total_steps / (1 + min(max(n_checkpoints, 0), _MAX_CHECKPOINTS)))


def _compute_float32_inputs(model: Any, X: Any) -> np.ndarray:
    from jaxhpo_envs.network.rows import iterate_row_slices

    X = np.asarray(X, np.float64)
    row_slices = iterate_row_slices(len(X), X.shape[1] + model.ramps_.shape[1])
    return np.vstack([model.compute_inputs(X[row_slice], np.float32) for row_slice in row_slices])


FAMILY = NeuralNetwork()
