"""The features of columns of numbers and dates."""

from typing import Any

import numpy as np
import pandas as pd

# float32 cannot resolve a smaller ratio of scale to magnitude. Forests ignore differences of 1e-7.
_MIN_RELATIVE_SCALE, _SAMPLE_ROWS = 2.0**-14, 256
_ORIGIN, _MONDAY = np.datetime64("2000-01-01", "us"), np.datetime64("2000-01-03")


def find_low_precision_columns(numbers: pd.DataFrame) -> dict[Any, tuple[float, float]]:
    """Map each column of `numbers` that float32 trees cannot resolve to its median and scale."""
    sample = numbers.iloc[:: 1 + len(numbers) // _SAMPLE_ROWS].to_numpy(float, na_value=np.nan)
    last_index = np.maximum(np.isfinite(sample).sum(axis=0) - 1, 0)
    indices = (np.array([[0], [0.25], [0.5], [0.75], [1]]) * last_index).astype(int)
    minimum, low, median, high, maximum = np.take_along_axis(
        np.sort(sample, axis=0), indices, axis=0
    )
    scale = np.where(high > low, high - low, maximum - minimum)
    is_low_precision = (scale > 0) & (scale < _MIN_RELATIVE_SCALE * np.maximum(np.abs(median), 1))
    return {
        numbers.columns[index]: (float(median[index]), float(scale[index]))
        for index in np.flatnonzero(is_low_precision)
    }


def extract_date_features(times: np.ndarray) -> np.ndarray:
    """Return five columns for `times`: days since 2000, day of year, month and week, and hour."""
    dates, day = times.astype("datetime64[D]"), np.timedelta64(1, "D")
    hours, minutes = np.divmod((times.astype("datetime64[m]") - dates) / np.timedelta64(1, "m"), 60)
    features = [
        (times - _ORIGIN) / day,
        (dates - dates.astype("datetime64[Y]")) / day + 1,
        (dates - dates.astype("datetime64[M]")) / day + 1,
        (dates - _MONDAY) / day % 7,
        hours + minutes / 60,
    ]
    return np.array(features).T
