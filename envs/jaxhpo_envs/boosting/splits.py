"""One feature's histogram bins and candidate splits, from XGBoost's cuts.

A feature with C cuts has C + 1 bins of values and then a bin for missing values. The most frequent
value bin is left out of histograms, which skips most cells of a typical table. Every split has one
side without that bin, and the other side is the node's total minus that side.
"""

from typing import Any, NamedTuple

import numpy as np

# No row is ever added to this bin of a histogram.
EMPTY_BIN = 0


class Splits(NamedTuple):
    """Candidate splits in XGBoost's order of evaluation, which breaks ties. Fields are [S].

    Attributes:
        threshold: Smaller values go left. Of a categorical feature, the one code that goes right.
        default_left: Whether missing values go left.
        after_bin, last_bin, missing_bin: The summed side is the bins in (`after_bin`, `last_bin`]
            plus `missing_bin`, which is `EMPTY_BIN` if missing values go to the other side.
        sums_left: Whether the summed side is the left one.
        max_bin_mask: Bit i is set if the split exists under the table's i-th `max_bin`.
    """

    feature: Any
    threshold: Any
    is_categorical: Any
    default_left: Any
    after_bin: Any
    last_bin: Any
    missing_bin: Any
    sums_left: Any
    max_bin_mask: Any


class BinnedFeature(NamedTuple):
    """`bins` [N] holds every row's histogram bin, or `EMPTY_BIN` for the most frequent one."""

    bins: np.ndarray
    bin_count: int
    splits: Splits


def bin_feature(
    feature: int, values: np.ndarray, cut_sets: list[np.ndarray], is_categorical: bool
) -> BinnedFeature:
    """Bins `values` by the union of `cut_sets`, which has one set for every `max_bin`."""
    first_bin = EMPTY_BIN + 1
    cuts = np.unique(np.concatenate(cut_sets))
    is_missing, missing_bin = np.isnan(values), first_bin + len(cuts) + 1
    bins = np.searchsorted(cuts, values, "left" if is_categorical else "right")
    mode = np.bincount(bins[~is_missing], minlength=1).argmax()
    bins = np.where(is_missing, missing_bin, np.where(bins == mode, EMPTY_BIN, first_bin + bins))

    index = np.arange(len(cuts))
    default_left = np.full(len(cuts), is_categorical)
    if is_missing.any() and is_categorical:
        index, default_left = index.repeat(2), np.tile([True, False], len(cuts))
    elif is_missing.any():
        index, default_left = np.r_[index, index[::-1]], np.r_[default_left, ~default_left]
    if is_categorical:
        sums_left = index == mode
        after, last = np.where(sums_left, -1, index - 1), np.where(sums_left, len(cuts), index)
    else:
        sums_left = index < mode
        after, last = np.where(sums_left, -1, index), np.where(sums_left, index, len(cuts))
    masks = sum(np.isin(cuts, cut_set) << bit for bit, cut_set in enumerate(cut_sets))
    splits = Splits(
        feature=np.full(len(index), feature, np.int32),
        threshold=cuts[index].astype(np.float32),
        is_categorical=np.full(len(index), is_categorical),
        default_left=default_left,
        after_bin=(first_bin + after).astype(np.int32),
        last_bin=(first_bin + last).astype(np.int32),
        missing_bin=np.where(default_left == sums_left, missing_bin, EMPTY_BIN).astype(np.int32),
        sums_left=sums_left,
        max_bin_mask=np.asarray(masks, np.int32)[index],
    )
    return BinnedFeature(bins.astype(np.int32), len(cuts) + 2, splits)


def shift_bins(feature: BinnedFeature, offset: int) -> BinnedFeature:
    """Returns `feature` with its bins moved by `offset`, to follow those of earlier features."""

    def shift_unless_empty(bins: np.ndarray) -> np.ndarray:
        return bins + (bins != EMPTY_BIN) * np.int32(offset)

    splits = feature.splits._replace(
        after_bin=feature.splits.after_bin + offset,
        last_bin=feature.splits.last_bin + offset,
        missing_bin=shift_unless_empty(feature.splits.missing_bin),
    )
    return BinnedFeature(shift_unless_empty(feature.bins), feature.bin_count, splits)
