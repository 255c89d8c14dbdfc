"""The training rows: deduplication, input features, and batch sampling."""

import itertools
from collections.abc import Iterator

import numpy as np

_TAIL_FRACTION, SAMPLE_ROWS = 0.05, 4096
# No scaled value exceeds this, so that a far outlier cannot dominate a prediction.
MAX_SCALED_VALUE = 4.0
_CELLS_PER_BLOCK = 1 << 18
# With many columns each gets fewer bins, as the first layer would take most of the time.
_MAX_RAMPS = 384
_RAMP_HEIGHT = 2.0


def iterate_row_slices(n_rows: int, n_columns: int) -> Iterator[slice]:
    """Yield slices over `n_rows`, each small enough for the CPU cache at `n_columns`."""
    block_rows = max(1, _CELLS_PER_BLOCK // n_columns)
    return (slice(start, start + block_rows) for start in range(0, n_rows, block_rows))


def deduplicate_rows(
    X: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return one index for each distinct row of `(X, y)`, and the sum of its `weights`.

    The order is pseudorandom and depends only on the values, so a weight of 2 gives the same fit as
    a repeated row.
    """
    ranks = np.unique(y, return_inverse=True)[1]
    multipliers = np.random.default_rng(0).integers(2**64, size=X.shape[1] + 1, dtype=np.uint64) | 1
    hashes = np.empty(len(X), np.uint64)
    for row_slice in iterate_row_slices(*X.shape):
        bits = np.column_stack([X[row_slice], ranks[row_slice] + 0.0]).view(np.uint64)
        # Round numbers differ only in their high bits, which a product alone would shift out.
        bits ^= bits >> 32
        bits *= multipliers
        bits ^= bits >> 32
        hashes[row_slice] = bits @ multipliers
    _, first_indices, groups = np.unique(hashes, return_index=True, return_inverse=True)
    return first_indices, np.bincount(groups, weights)


def compute_center_and_scale(X: np.ndarray, sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and standard deviation in `sample`, with the tails clipped.

    The scale of an indicator, or of a column that varies only in its tails, is half its range in
    `X`. That of a constant column is infinity, which maps any later value to 0.
    """
    low, high = X.min(axis=0).astype(np.float64), X.max(axis=0).astype(np.float64)
    is_indicator = ((sample == low) | (sample == high)).all(axis=0)
    lower, upper = np.quantile(sample, [_TAIL_FRACTION, 1 - _TAIL_FRACTION], axis=0)
    sample = sample.clip(lower, upper)
    scale = np.where(is_indicator | (lower == upper), (high - low) / 2, sample.std(axis=0))
    return sample.mean(axis=0), np.where(scale > 0, scale, np.inf)


def scale_columns(
    X: np.ndarray, center: np.ndarray, scale: np.ndarray, dtype: type = np.float64
) -> np.ndarray:
    """Standardise `X` by `center` and `scale`, and clip it smoothly to `MAX_SCALED_VALUE`.

    The result has `dtype`, but `X` is standardised in float64.
    """
    values = X - center
    values /= scale
    values = values.clip(-1e6, 1e6, out=values).astype(dtype, copy=False)
    divisors = np.square(values)
    divisors *= MAX_SCALED_VALUE**-2
    divisors += 1
    values /= np.sqrt(divisors, out=divisors)
    return values


def compute_quantile_ramps(sample: np.ndarray, bins: int) -> np.ndarray:
    """Return `[4, n_ramps]`: the column, lower edge, upper edge and height of each ramp.

    Each column of `sample` but an indicator gets up to `bins` ramps, one for each quantile bin,
    with which the network can learn step functions as trees do. This is the piecewise linear
    encoding of Gorishniy, Rubachev and Babenko (2022).
    """
    is_indicator = ((sample == sample.min(axis=0)) | (sample == sample.max(axis=0))).all(axis=0)
    columns = np.flatnonzero(~is_indicator)
    bins, ramps = min(bins, _MAX_RAMPS // max(len(columns), 1)), []
    for column in columns if bins > 1 else ():
        quantiles = np.linspace(0, 1, bins + 1)
        edges = np.unique(np.quantile(sample[:, column], quantiles, method="nearest"))
        height = _RAMP_HEIGHT / np.sqrt(len(edges) - 1)
        ramps += [(column, low, high, height) for low, high in itertools.pairwise(edges)]
    return np.reshape(ramps, (-1, 4)).T


def append_ramps(values: np.ndarray, ramps: np.ndarray) -> np.ndarray:
    """Return `values` with one more column for each of `ramps`."""
    columns, low, high, height = ramps
    center, slope, limit = np.array(
        [(low + high) / 2, height / (high - low), height / 2], values.dtype
    )
    ramp_values = np.take(values, columns.astype(int), axis=1)
    ramp_values -= center
    ramp_values *= slope
    # Faster than `clip`, with arrays as bounds.
    np.minimum(ramp_values, limit, out=ramp_values)
    return np.hstack([values, np.maximum(ramp_values, -limit, out=ramp_values)])


def sample_row_indices(
    weights: np.ndarray, count: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield `count` row indices at a time. Each epoch has rows in proportion to `weights`.

    That has less variance than weighting the loss, and with equal weights an epoch is a
    permutation.
    """
    n_rows = len(weights)
    cumulative_weights = np.cumsum(weights * (n_rows / weights.sum()))[:-1]
    pending_indices = np.empty(0, np.intp)
    while True:
        while len(pending_indices) < count:
            row_indices = np.searchsorted(cumulative_weights, np.arange(n_rows) + rng.random())
            pending_indices = np.concatenate([pending_indices, rng.permutation(row_indices)])
        yield pending_indices[:count]
        pending_indices = pending_indices[count:]
