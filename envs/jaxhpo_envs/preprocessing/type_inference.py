"""Inference of a column's kind from its distinct cells."""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxhpo_envs.preprocessing import dates, literals

# Above this fraction of numbers or dates, a column has that kind and other cells are errors.
_MIN_MATCH_FRACTION, _MIN_DISTINCT_CELLS = 0.9, 10
_MIN_TEXT_WORDS, _MIN_DISTINCT_TEXT_FRACTION, _MIN_DISTINCT_TEXTS = 4, 0.2, 20
_BARE_NUMBER = r"-?(?:0|[1-9]\d{0,14})(?:\.\d+)?(?:[eE][-+]?\d+)?"
# Leading zeros, or more digits than a float holds.
_CODE = r"0\d+|\d{16,}"
_DATE_NAME = re.compile(r"(?i:day|(?:.*[_ .])?(?:date|datum|fecha)(?:[_ .].*)?)|.*[a-z]Date")
# Spreadsheet serial dates from 1954 to 2091.
_SERIAL = r"[2-6]\d{4}(?:\.\d+)?"


def infer_kind(name: str, cells: pa.Array, value_count: int) -> str:
    """Return the kind of the column `name` from its distinct, non-missing `cells`.

    `value_count` is the number of rows that are not empty.
    """
    if literals.match_pattern(cells, _BARE_NUMBER).all():
        is_serial = _DATE_NAME.fullmatch(name) and literals.match_pattern(cells, _SERIAL).all()
        return "date" if is_serial else "number"
    if len(cells) <= 20 and literals.match_pattern(cells, "(?i:true|false)").all():
        return "boolean"
    has_many_cells = len(cells) > _MIN_DISTINCT_CELLS

    def matches_most(match: Callable[[pa.Array], np.ndarray]) -> bool:
        # The patterns are slow, and a prefix usually suffices to reject one.
        if not match(cells[:50]).any():
            return False
        is_match = match(cells)
        return bool(is_match.all() or (has_many_cells and is_match.mean() > _MIN_MATCH_FRACTION))

    if matches_most(literals.match_dates):
        sample = next(iter(dates.parse_dates(cells[:200]).values()))
        if np.isnat(sample).mean() <= 1 - _MIN_MATCH_FRACTION:
            return "date"
    elif matches_most(literals.match_numbers):
        if not (_are_codes(cells) or _are_number_sequences(cells)):
            return "number"
    elif has_many_cells and (
        matches_most(literals.match_times)
        or (matches_most(literals.match_quantities) and _are_quantities(cells, value_count))
    ):
        return "number"
    mean_word_count = pc.count_substring(cells[:1000], " ").to_numpy().mean() + 1
    is_varied = len(cells) > max(_MIN_DISTINCT_TEXTS, _MIN_DISTINCT_TEXT_FRACTION * value_count)
    return "text" if is_varied and mean_word_count >= _MIN_TEXT_WORDS else "category"


def _are_codes(cells: pa.Array) -> bool:
    """Return whether `cells` are codes. A few leading zeros among many numbers do not suffice."""
    if not (code_fraction := literals.match_pattern(cells, _CODE).mean()):
        return False
    lengths = np.bincount(pc.utf8_length(cells).to_numpy())
    is_fixed_width = lengths.max() == len(cells)
    return (
        code_fraction > 1 - _MIN_MATCH_FRACTION
        or is_fixed_width
        or len(cells) <= 2 * _MIN_DISTINCT_CELLS
    )


def _are_number_sequences(cells: pa.Array) -> bool:
    """Return whether `cells` are versions, addresses or lists, and so not decimal numbers."""
    pattern = r".*\d[., ]\d{1,2}[., ]\d{1,2}(?:\D.*)?|.*\d \d{1,2}(?: .*)?"
    return literals.match_pattern(cells[:200], pattern).mean() > 1 - _MIN_MATCH_FRACTION


def _are_quantities(cells: pa.Array, value_count: int) -> bool:
    """Return whether `cells` are measurements with units, and not labels such as 12A and 14C."""
    cells = cells.filter(literals.match_quantities(cells))
    if _are_number_sequences(cells):
        return False
    if len(literals.parse_numbers(cells)[1]) == 1:
        return literals.match_numbers(cells).mean() < 0.5
    is_measure = literals.match_pattern(cells, r".*\d[.,]\d.*|.*\d [a-z]{1,3}")
    return 2 * len(cells) > value_count and is_measure.mean() > 0.5
