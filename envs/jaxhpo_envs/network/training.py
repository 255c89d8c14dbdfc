"""The host side of a fit: the schedule, and the batches of each chunk."""

import itertools
import math
from collections.abc import Callable, Generator
from typing import NamedTuple, Protocol

import numpy as np

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.network.layers import Layers, initialize_parameters
from jaxhpo_envs.network.rows import iterate_row_slices, sample_row_indices

BATCH_ROWS = 128
# `epochs` and `weight_decay` are stated for a table of this many rows.
REFERENCE_ROWS = 1000
STEPS_EXPONENT = 0.75
# Folds differ by a few inputs. Padded to a multiple of this, most folds and tables share a program.
_COLUMN_MULTIPLE = 64
# A step takes about 15 ns for each weight, so a chunk takes about 0.1 s at most.
_WEIGHTS_PER_CHUNK, _MAX_CHUNK_STEPS = 8_000_000, 64
_WARM_UP_FRACTION, _N_MASKS = 0.1, 1 << 16
_ALIGNMENT_BYTES = 64


class NetworkSpec(Protocol):
    """What training reads of an estimator."""

    width: int
    depth: int
    epochs: float
    learning_rate: float
    weight_decay: float
    dropout: float
    device: str
    ramps_: np.ndarray

    def compute_inputs(self, X: np.ndarray, dtype: type, /) -> np.ndarray: ...

    def get_objective(
        self, y: np.ndarray, weights: np.ndarray, /
    ) -> tuple[str, np.ndarray, np.ndarray]: ...


class Progress(NamedTuple):
    """The state of a fit after one piece of work.

    Attributes:
        is_startup: The work was loading JAX or compiling, which is slow only once in a process.
        step_count, total_steps: The training steps taken so far, and those of the whole fit.
        get_layers: Returns the current kernels and biases; None before the first step.
    """

    is_startup: bool = False
    step_count: int = 0
    total_steps: int = 0
    get_layers: Callable[[], Layers] | None = None


def count_steps(epochs: float, n_rows: int) -> int:
    """Return the number of training steps for `epochs` on `n_rows` distinct rows."""
    n_samples = epochs * REFERENCE_ROWS * (n_rows / REFERENCE_ROWS) ** STEPS_EXPONENT
    return math.ceil(n_samples / BATCH_ROWS)


def train_network(
    model: NetworkSpec,
    X: np.ndarray,
    row_indices: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    rng: np.random.Generator,
    is_batched: bool,
) -> Generator[Progress, None, Layers]:
    """Train `model`, yielding a `Progress` after each piece of work, and return the layers.

    Args:
        row_indices: The rows of `X` to train on, which `y` and `weights` describe.
        is_batched: Train on JAX's default device, together with the fits of other threads.
    """
    n_rows, n_columns = len(row_indices), X.shape[1] + model.ramps_.shape[1]
    inputs = np.zeros((n_rows, n_columns + -n_columns % _COLUMN_MULTIPLE), np.float32)
    for row_slice in iterate_row_slices(*inputs.shape):
        inputs[row_slice, :n_columns] = model.compute_inputs(X[row_indices[row_slice]], np.float32)
        yield Progress()

    from jaxhpo_envs.network.batched import BatchedTrainer
    from jaxhpo_envs.network.program import Chunk, Settings, Trainer

    yield Progress(is_startup=True)
    loss, initial_output, smoothing = model.get_objective(y, weights)
    sizes = [inputs.shape[1], *[model.width] * model.depth, len(initial_output)]
    keep_mask = rng.random(BATCH_ROWS * model.width + _N_MASKS) >= model.dropout
    settings = Settings(
        np.float32(model.weight_decay * math.sqrt(REFERENCE_ROWS / n_rows)),
        np.float32(keep_mask / (1 - model.dropout)),
        smoothing.astype(np.float32),
    )
    params = initialize_parameters(sizes, X.shape[1], initial_output, rng)
    if is_batched:
        trainer: Trainer = BatchedTrainer(params, settings, loss, BATCH_ROWS)
        chunk_steps = _MAX_CHUNK_STEPS
    else:
        trainer = Trainer(params, settings, loss, model.device)
        n_weights = sum(a * b for a, b in itertools.pairwise(sizes))
        chunk_steps = min(max(_WEIGHTS_PER_CHUNK // n_weights, 1), _MAX_CHUNK_STEPS)

    def get_layers() -> Layers:
        (first_kernel, *later_kernels), biases = trainer.get_layers()
        return Layers([first_kernel[:n_columns], *later_kernels], biases)

    batches = sample_row_indices(weights, chunk_steps * BATCH_ROWS, rng)
    batch_inputs = _allocate_aligned((chunk_steps, BATCH_ROWS, inputs.shape[1]))
    total_steps = count_steps(model.epochs, n_rows)
    for step_count in range(0, total_steps, chunk_steps):
        batch = next(batches).reshape(chunk_steps, BATCH_ROWS)
        # The default mode would write to a temporary array first.
        inputs.take(batch, axis=0, out=batch_inputs, mode="clip")
        offsets = rng.integers(_N_MASKS, size=(chunk_steps, model.depth), dtype=np.int32)
        progress = (step_count + 0.5 + np.arange(chunk_steps)) / total_steps
        schedule = np.interp(progress, [0, _WARM_UP_FRACTION, 1], [0, model.learning_rate, 0])
        n_steps = min(chunk_steps, total_steps - step_count)
        chunk = Chunk(batch_inputs, y[batch], offsets, np.float32(schedule), np.int32(n_steps))
        if not step_count:
            # Compiles, and takes no step.
            trainer.run_chunk(chunk._replace(n_steps=np.int32(0)))
            yield Progress(is_startup=True)
        trainer.run_chunk(chunk)
        yield Progress(False, step_count + n_steps, total_steps, get_layers)

    layers = get_layers()
    if not all(np.isfinite(array).all() for array in (*layers.kernels, *layers.biases)):
        raise JaxhpoError("The network diverged. Lower its learning_rate.")
    return layers


def _allocate_aligned(shape: tuple[int, ...]) -> np.ndarray:
    """Return an empty float32 array of `shape`, aligned so that JAX reads it without a copy."""
    n_bytes = 4 * math.prod(shape)
    buffer = np.empty(n_bytes + _ALIGNMENT_BYTES, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT_BYTES
    return buffer[start : start + n_bytes].view(np.float32).reshape(shape)
