"""The features of a date column, from seconds since 1970 in local clock time."""

import functools

import numpy as np

from jaxhpo.storage.export.graph import Tensor, concatenate
from jaxhpo_envs.preprocessing.time_zones import SEVERAL_OFFSETS, convert_to_training_zone

DATE_FEATURE_COUNT = 5
DAY_SECONDS, YEAR_2000_SECONDS = 86_400, 946_684_800
_MICROSECONDS = 1e6
# A zone's changes of offset are recorded between these dates.
_FIRST_DAY, _LAST_DAY = "1900-01-01", "2100-01-01"


def add_date_features(seconds: Tensor, zone: str | None) -> Tensor:
    """Return the features of `TableEncoder` for the column `seconds`, in the training `zone`."""
    is_missing = seconds.apply("IsNaN")
    seconds = seconds.replace_where(is_missing, 0)
    if zone and zone != SEVERAL_OFFSETS:
        starts, slopes, intercepts = list_zone_segments(zone)
        segment = (seconds >= starts[1:]).astype(np.int64).reduce("Sum")
        seconds = seconds * segment.look_up(slopes) + segment.look_up(intercepts)
    microseconds = (seconds * _MICROSECONDS).apply("Round")
    elapsed = (microseconds - YEAR_2000_SECONDS * _MICROSECONDS) / (DAY_SECONDS * _MICROSECONDS)
    minutes = microseconds // (60 * _MICROSECONDS)
    days, hours = minutes // 1440, minutes // 60
    hour_of_day = hours - days * 24 + (minutes - hours * 60) / 60
    calendar = _add_calendar_features(days.astype(np.int64)).astype(np.float64)
    return concatenate([elapsed, calendar, hour_of_day]).replace_where(is_missing, np.nan)


def _add_calendar_features(days: Tensor) -> Tensor:
    """Return the day of the year, month and week for `days` since 1970.

    The Gregorian calendar repeats every 400 years. Years start in March here, so that a leap day is
    the last of its year.
    """
    day_of_era = (days + 719_468) % 146_097
    year = (day_of_era - day_of_era // 1460 + day_of_era // 36_524 - day_of_era // 146_096) // 365
    day = day_of_era - (year * 365 + year // 4 - year // 100)
    years, dates = np.arange(400), np.arange("2003-03", "2004-03", dtype="datetime64[D]")
    is_leap_year = (years % 4 == 0) & ((years % 100 > 0) | (years == 0))
    day_of_year, day_of_month = (
        day.look_up((dates - dates.astype(f"datetime64[{unit}]")).astype(np.int64) + 1)
        for unit in "YM"
    )
    leap_day = year.look_up(is_leap_year.astype(np.int64)) * (day < 306).astype(np.int64)
    return concatenate([day_of_year + leap_day, day_of_month, (days + 3) % 7])


@functools.cache
def list_zone_segments(zone: str) -> np.ndarray:
    """Return `[3, segments]`: the starts, slopes and intercepts that map `zone`'s clock to UTC.

    The slope is 0 in an hour that the clock skips.
    """

    def convert_to_utc(seconds: np.ndarray) -> np.ndarray:
        offsets = np.full(len(seconds), "NaT", "timedelta64[s]")
        times = convert_to_training_zone("", seconds.astype("datetime64[s]"), offsets, zone)
        return times.astype(np.int64)

    days = np.arange(_FIRST_DAY, _LAST_DAY, dtype="datetime64[D]").astype(np.int64) * DAY_SECONDS
    changed_days = days[:-1][np.diff(convert_to_utc(days) - days) != 0]
    starts = np.union1d(days[:1], changed_days[:, None] + np.arange(0, DAY_SECONDS + 1, 60))
    times = convert_to_utc(starts)
    slopes = convert_to_utc(starts + 1) - times
    segments = np.array([starts, slopes, times - slopes * starts], np.float64)
    return segments[:, np.r_[True, np.diff(segments[1:]).any(axis=0)]]
