"""Rescaling of a regression target to a range that suits float32 and fixed solver tolerances."""

from typing import Any, NamedTuple

import numpy as np

# The median distance from the median, times this, is the standard deviation of normal values.
_TO_STANDARD_DEVIATION = 1.4826
# The minimum scale, as a fraction of the mean absolute deviation, so that no value overflows.
_MIN_SCALE_FRACTION = 1e-6
# Above this ratio of median to scale, too few of float32's seven digits would vary.
_MAX_MEDIAN_TO_SCALE = 1000


class TargetUnit(NamedTuple):
    """A model is fitted on `(y - offset) / scale`."""

    offset: float
    scale: float

    @classmethod
    def from_target(cls, y: Any) -> TargetUnit:
        """Return the unit of `y`, with a scale from the median absolute deviation.

        The offset is 0 unless the median is far from 0. Positive values stay positive in both
        cases, as Poisson, gamma and Tweedie objectives require.
        """
        y = np.asarray(y, np.float64)
        median = float(np.median(y))
        distances = np.abs(y[y != median] - median)
        if not distances.size:
            return cls(0.0, abs(median) or 1.0)
        scale = float(
            max(
                _TO_STANDARD_DEVIATION * np.median(distances),
                _MIN_SCALE_FRACTION * distances.mean(),
            )
        )
        return cls(
            float(y.min()) - scale if abs(median) > _MAX_MEDIAN_TO_SCALE * scale else 0.0, scale
        )

    def apply(self, y: Any) -> np.ndarray:
        # Rounded, as the last bits differ between units and would break a tree's ties differently.
        scaled = (np.asarray(y, np.float64) - self.offset) / self.scale
        return scaled.astype(np.float32).astype(np.float64)

    def restore(self, values: Any) -> np.ndarray:
        return self.offset + self.scale * np.asarray(values, np.float64)
