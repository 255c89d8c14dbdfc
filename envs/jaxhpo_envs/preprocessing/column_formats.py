"""Column formats, which are learned in training and resolve ambiguous values in later tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from jaxhpo_envs.caching import TransientProperty
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.preprocessing import dates, literals
from jaxhpo_envs.preprocessing.spellings import SpellingIndex

# About the square root of 1,000, the ratio between the two interpretations of 1.125.
_MAX_SCALE_RATIO = 30
_YEAR_TOLERANCE = 5
_AMBIGUITY_MESSAGES = {
    "number": "has a decimal mark or a thousands separator. Give --decimal . or --decimal ,",
    "date": "has the day, the month or the year first. Give --date-order dmy, mdy or ymd",
}


@dataclass(frozen=True)
class ColumnFormat:
    """The format of a training column. None means unknown. Model files store the field names.

    Attributes:
        way: The convention: a decimal separator or a date order.
        unit: The unit of its numbers; "" if they had none.
        sizes: The minimum, median and maximum of its years, or of its nonzero absolute values.
        categories: All categories; None if there are too many to store.
        has_missing: Whether it had a missing value.
        na_categories: Its values, such as "None", that `pandas.read_csv` parses as NaN.
        zone: Its time zone, from `time_zones.find_zone`.
    """

    way: str | None = None
    unit: str | None = None
    sizes: Sequence[float] | None = None
    categories: Sequence[str] | None = None
    has_missing: bool | None = None
    na_categories: Sequence[str] = ()
    zone: str | None = None

    @property
    def middle_year(self) -> float | None:
        return None if self.sizes is None else (self.sizes[0] + self.sizes[2]) / 2

    @TransientProperty
    def category_index(self) -> SpellingIndex:
        return SpellingIndex(self.categories or ())

    def is_plausible(self, candidate: np.ndarray) -> bool:
        """Return whether the median of `candidate` is near the range of the training column."""
        magnitudes = summarize_magnitudes(candidate)
        return magnitudes is None or self.is_near_range(magnitudes[1], candidate.dtype.kind == "M")

    def is_near_range(self, magnitude: float, is_year: bool = False) -> bool:
        if self.sizes is None:
            return True
        if is_year:
            return self.sizes[0] - _YEAR_TOLERANCE <= magnitude <= self.sizes[2] + _YEAR_TOLERANCE
        return self.sizes[0] / _MAX_SCALE_RATIO <= magnitude <= self.sizes[2] * _MAX_SCALE_RATIO


def summarize_magnitudes(column: np.ndarray) -> list[float] | None:
    """Return the minimum, median and maximum year or nonzero magnitude in a sample of `column`."""
    column = column[:: 1 + len(column) // 5000]
    if column.dtype.kind == "M":
        magnitudes = 1970.0 + column[~np.isnat(column)].astype("datetime64[Y]").astype(int)
    else:
        magnitudes = np.abs(column[np.isfinite(column) & (column != 0)].astype(float))
    if not len(magnitudes):
        return None
    magnitudes.sort()
    return [magnitudes.item(index) for index in (0, len(magnitudes) // 2, -1)]


@dataclass(frozen=True)
class Dialect:
    """Table-level conventions. The mappings have the keys "number" and "date".

    Attributes:
        separator: The field separator of a text file; "" for a sheet, and None for a typed source.
        matches_training: Whether the table probably has the training table's conventions.
        overrides: The decimal separator and date order that the user specified.
        inferred: Those that the table's unambiguous columns agree on.
    """

    separator: str | None = None
    matches_training: bool = False
    overrides: Mapping[str, str] = field(default_factory=dict)
    inferred: Mapping[str, str] = field(default_factory=dict)


def choose_convention(
    name: str,
    kind: str,
    cells: pa.Array,
    candidates: Mapping,
    dialect: Dialect,
    column_format: ColumnFormat,
) -> str:
    """Return the most likely key of `candidates`, or raise `JaxhpoError` if it is ambiguous."""
    allowed = [
        convention
        for convention, candidate in candidates.items()
        if column_format.is_plausible(candidate)
    ]
    plausible = allowed[0] if len(allowed) == 1 else None
    override, inferred = dialect.overrides.get(kind), dialect.inferred.get(kind)
    if kind == "number":
        training_convention = column_format.way if dialect.matches_training else None
        ranked = [
            override,
            plausible,
            *_rank_decimal_separators(cells, inferred or training_convention, dialect.separator),
        ]
    else:
        ranked = [
            override,
            *_rank_date_orders(cells, candidates, inferred, column_format.way),
            plausible,
        ]
    if convention := next((convention for convention in ranked if convention in candidates), None):
        return convention
    first, *others = candidates.values()
    differs = (np.array(others) != first).any(axis=0) & (first == first)
    raise JaxhpoError(
        f"it is unclear whether {cells[int(differs.argmax())].as_py()!r} in the column {name!r}"
        f" {_AMBIGUITY_MESSAGES[kind]}."
    )


def _rank_decimal_separators(
    cells: pa.Array, expected: str | None, separator: str | None
) -> list[str | None]:
    """Return the decimal separators that `cells` can have, most likely first."""
    # With both 857 and 27.359, the two interpretations differ by more than a constant factor.
    has_integers = literals.match_pattern(cells, r"\D*[1-9]\d{0,2}\D*").any()
    has_commas = literals.match_pattern(cells, r".*\d,\d.*").any()
    if separator in (",", "") or (separator is None and not has_commas):
        return [expected, "."]
    # A program that writes the trailing zero of 63.110 would also write 857.000.
    has_trailing_zero = literals.match_pattern(cells, r".*[.,]\d\d0\D*").any()
    if has_integers and has_trailing_zero:
        implied = "." if has_commas else ","
        return [implied] if expected in (None, implied) else []
    # Locales with a decimal comma use semicolons as field separators.
    return [expected, None if separator == ";" or has_integers or has_commas else "."]


def _rank_date_orders(
    cells: pa.Array, candidates: Mapping, inferred: str | None, training_convention: str | None
) -> list[str | None]:
    """Return the date orders that `cells` can have, most likely first."""
    if training_convention == "ymd" or ("ymd" in candidates and dates.suggests_year_first(cells)):
        return [inferred, training_convention]
    others = [order for order in candidates if order != "ymd"]
    agree = all(
        np.array_equal(candidates[others[0]], candidates[other], equal_nan=True) for other in others
    )
    # Only day-first locales separate the parts of a date with dots.
    is_dotted = literals.match_pattern(cells, r"\d+\..*").any()
    return [
        "dmy" if is_dotted else None,
        inferred,
        training_convention,
        others[0] if agree else None,
    ]


def convert_to_training_unit(
    name: str, numbers: np.ndarray, unit: str, column_format: ColumnFormat
) -> tuple[np.ndarray, str | None]:
    """Return `numbers` in the unit of `column_format`, and a note on any change of scale."""
    if unit and column_format.unit and unit != column_format.unit:
        raise JaxhpoError(
            f"the column {name!r} is in {unit}, but was in {column_format.unit} in training."
            " Convert it."
        )
    if column_format.sizes is None or (magnitudes := summarize_magnitudes(numbers)) is None:
        return numbers, None
    if (unit == literals.PERCENT) != (column_format.unit == literals.PERCENT):
        factor = 100 if unit else 1 / 100
        distances = np.abs(np.log(np.array([1, factor]) * magnitudes[1] / column_format.sizes[1]))
        is_scaled = distances[1] < distances[0]
        note = (
            f"The column {name!r} has changed its form: it has {'gained' if unit else 'lost'} its"
            f" % signs. 40% is taken to be {40 if is_scaled else 0.4}."
        )
        return ((numbers * 100 if unit else numbers / 100) if is_scaled else numbers), note
    if column_format.is_near_range(magnitudes[1]):
        return numbers, None
    return numbers, (
        f"The column {name!r} has changed its scale: its numbers are around {magnitudes[1]:.3g},"
        f" and were from {column_format.sizes[0]:.3g} to {column_format.sizes[2]:.3g} in training."
    )
