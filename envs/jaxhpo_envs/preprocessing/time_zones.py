"""Time zones. The reader converts times with a zone to UTC, and leaves the others as written."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxhpo_envs.errors import JaxhpoError

NO_ZONE, SEVERAL_OFFSETS = "", "several"

_OFFSET = r":\d\d[^-+ZUG]*(?:Z|UTC|GMT|(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?\d*)$"


def parse_offsets(cells: pa.Array) -> np.ndarray:
    """Return the UTC offset that each of `cells` ends in, or NaT if it has none."""
    parts = pc.extract_regex(cells, _OFFSET)
    if parts.null_count == len(parts):
        return np.full(len(cells), "NaT", "timedelta64[m]")
    hours, minutes = (
        pc.utf8_lpad(parts.field(name), 1, "0").cast(pa.int64()).to_numpy()
        for name in ("hours", "minutes")
    )
    signs = np.where(pc.equal(parts.field("sign"), "-"), -1, 1)
    offsets = (signs * (60 * hours + minutes)).astype("timedelta64[m]")
    return np.where(parts.is_valid(), offsets, np.timedelta64("NaT", "m"))


def get_offsets(column: pd.Series) -> np.ndarray:
    """Return the UTC offset of each time in a typed `column`, or NaT if it has none."""
    if _get_zone_name(column):
        times = pd.DatetimeIndex(column)
        return (times.tz_localize(None) - times.tz_convert(None)).to_numpy()
    if column.dtype != object:
        return np.full(len(column), "NaT", "timedelta64[m]")
    offsets = [time.utcoffset() if getattr(time, "tzinfo", None) else None for time in column]
    return np.array(offsets, "timedelta64[s]")


def find_zone(column: object, times: np.ndarray, offsets: np.ndarray) -> str | None:
    """Return the zone's name or only offset, `NO_ZONE` or `SEVERAL_OFFSETS`.

    Returns None if only some of `times` have `offsets`.
    """
    offsets = pd.unique(offsets[~np.isnat(times)])
    if np.isnat(offsets).any() or not len(offsets):
        return NO_ZONE if len(offsets) == 1 else None
    offset = pd.Timedelta(offsets[0]).to_pytimedelta()
    offset_name = str(datetime.timezone(offset)) if len(offsets) == 1 else SEVERAL_OFFSETS
    return _get_zone_name(column) or offset_name


def convert_to_training_zone(
    name: str, times: np.ndarray, offsets: np.ndarray, zone: str | None
) -> np.ndarray:
    """Return `times` such that a clock time means what it did in the training column's `zone`."""
    if zone == NO_ZONE:
        return np.where(np.isnat(offsets), times, times + offsets).astype(times.dtype)
    is_naive = np.isnat(offsets) & ~np.isnat(times)
    if zone is None or not is_naive.any():
        return times
    if zone == SEVERAL_OFFSETS:
        raise JaxhpoError(
            f"the column {name!r} has times without a time zone, but had several UTC offsets in"
            " training. Add the offsets, as with Series.dt.tz_localize."
        )
    # An hour that occurs twice is taken as standard time.
    local_times = pd.DatetimeIndex(times).tz_localize(zone, False, "shift_forward")
    return np.where(is_naive, local_times.tz_convert(None).to_numpy(times.dtype), times)


def _get_zone_name(column: object) -> str | None:
    if isinstance(column, pd.Series) and column.dtype.kind == "M":
        return getattr(pa.array(column.iloc[:0]).type, "tz", None)
    return None
