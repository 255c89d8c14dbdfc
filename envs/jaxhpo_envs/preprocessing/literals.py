"""Recognition and parsing of number and time literals in a column's distinct cells."""

import datetime
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING_LITERALS = ["", "?"]
# These denote a missing value in number and date columns. In text columns they are categories.
NON_TEXT_MISSING_LITERALS = [
    *("na", "n/a", "n.a.", "nan", "nat", "<na>", "null", "none", "\\n", "-", "--", "."),
    *("\u2013", "\u2014", "#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"),
]
PERCENT, HOURS, MINUTES = "%", "h:m", "m:s"

_BARE_NUMBER = r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_SYMBOLS = "[$¢£¥฿\u20a0-\u20bf]"
_CURRENCY = (
    rf"[A-Z]{{0,2}}{_SYMBOLS}|USD|EUR|GBP|CHF|JPY|CNY|INR|SEK|NOK|DKK|PLN|CZK|AUD|CAD|BRL|MXN"
    r"|kr\.?|Rs\.?|Fr\.|Rp|zł"
)
_SPACES = "[ \u00a0\u202f\u2009'\u2019]"
_PREFIX = f"(?:{_CURRENCY}|[-+(%\u2212\u2013]|{_SPACES})*"
_DIGITS = rf"[.,]?\d(?:[\d.,]|{_SPACES}\d{{3}})*(?:[eE][-+]?\d+)?|(?i:inf(?:inity)?)"
_NUMBER = rf"{_PREFIX}(?:{_DIGITS})(?:{_CURRENCY}|[-)%]|{_SPACES})*"
# Any short word, or two as in "sq ft", that does not start with ASCII punctuation.
_UNIT = r"[^\x00-@\[-`{-\x7f][^\d\s,()]{0,11}(?: [a-z]{1,3}\.?)?[23]?"
_SUFFIX = rf"(?:{_CURRENCY}|[-)%]|{_SPACES})*(?:{_UNIT})?\)?"
_BASE_60 = r"[0-5]\d(?:\.\d+)?"
_CLOCK = rf"(?P<h>\d{{1,3}}):(?P<m>{_BASE_60})(?::(?P<s>{_BASE_60}))? ?(?P<half>(?i:[ap]m))?"
_DECIMAL_PATTERNS = {
    ".": r"(?:\d*|[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+)(?:\.\d*)?(?:[eE][-+]?\d+)?",
    ",": r"(?:\d*|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d*)?(?:[eE][-+]?\d+)?",
}
_GROUPED = re.compile(f"[-+]?{_DECIMAL_PATTERNS[',']}")
_UNIT_ALIASES = {"usd": "$", "us$": "$", "eur": "€", "gbp": "£", "jpy": "¥", "inr": "₹"}
_MULTIPLIERS = {"k": 1e3, "m": 1e6, "b": 1e9, "bn": 1e9}

_TIME = (
    r"(?:[T ,]+\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[AaPp][Mm])? ?(?:Z|UTC|GMT|[-+]\d\d:?\d*)?)?"
)
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]*\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
THREE_NUMBERS = r"(\d{1,2})[-/.] ?(\d{1,2})[-/.] ?(\d{4}|\d\d)"
DAY_AND_MONTH = rf"(?:[A-Za-z]+,? )?(?:{_DAY}[- /]{_MONTH}[- /,]+|{_MONTH} {_DAY},? )"
_DATE = (
    rf"(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|(?:19|20)\d\d-(?:0\d|1[012])|{THREE_NUMBERS}"
    rf"|{DAY_AND_MONTH}\d{{2,4}}|{_MONTH} \d{{4}}){_TIME}"
)
_VALUE = re.compile(f"{_NUMBER}|{_DATE}|{_CLOCK}")


def format_cell(value: object) -> str:
    """Return `value` as text that does not depend on its type: 3.0 and 3 both give "3"."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    if isinstance(value, datetime.timedelta):
        return str(value / datetime.timedelta(days=1))
    return "" if value is None else str(value)


def is_missing(cell: str) -> bool:
    return cell in MISSING_LITERALS or cell.lower() in NON_TEXT_MISSING_LITERALS


def is_value(cell: str) -> bool:
    """Return whether `cell` is a number, date or time literal."""
    return _VALUE.fullmatch(cell) is not None


def match_pattern(cells: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the `cells` that `pattern` matches in full."""
    return pc.match_substring_regex(cells, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)


def match_numbers(cells: pa.Array) -> np.ndarray:
    """Return a mask of the `cells` that are numbers with at most a currency or a percent sign."""
    return match_pattern(cells, _NUMBER)


def match_quantities(cells: pa.Array) -> np.ndarray:
    """Return a mask of the `cells` that are numbers, with or without a unit."""
    # The full pattern takes longer to compile than this one to run.
    if (is_bare := match_pattern(cells, _BARE_NUMBER)).all():
        return is_bare
    return match_pattern(cells, f"{_PREFIX}(?:{_DIGITS}){_SUFFIX}")


def match_times(cells: pa.Array) -> np.ndarray:
    has_colon = pc.match_substring(cells, ":").to_numpy(zero_copy_only=False)
    return match_pattern(cells, _CLOCK) if has_colon.any() else has_colon


def match_dates(cells: pa.Array) -> np.ndarray:
    return match_pattern(cells, _DATE)


def normalize_digits(cells: pa.Array) -> pa.Array:
    """Apply NFKC only to `cells` with full-width digits, as it would also turn 10² into 102."""
    if pc.all(pc.string_is_ascii(cells)).as_py() is not False:
        return cells
    is_wide = pc.match_substring_regex(cells, "[\uff10-\uff19]")
    return pc.if_else(is_wide, pc.utf8_normalize(cells, "NFKC"), cells)


def cast_numbers(cells: pa.Array) -> dict[str, np.ndarray]:
    """Return the candidates of `parse_numbers` by a cast; empty if `cells` need the full parser."""
    try:
        # A failing cast is slow on a long array, so a prefix is cast first.
        _, numbers = _cast_to_float(cells[:20]), _cast_to_float(cells)
    except pa.ArrowInvalid:
        return {}
    dotted = cells.filter(pc.match_substring(cells, "."))
    if not len(dotted):
        return {"": numbers}
    could_be_grouped = all(map(_GROUPED.fullmatch, dotted[:20].to_pylist()))
    return {} if could_be_grouped else {".": numbers}


def parse_numbers(cells: pa.Array) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the values of `cells` under each decimal separator that fits all, and their units."""
    if match_pattern(cells, _BARE_NUMBER).all():
        candidates = {".": _cast_to_float(cells)}
        if all(
            match_pattern(part, f"-?{_DECIMAL_PATTERNS[',']}").all() for part in (cells[:20], cells)
        ):
            candidates[","] = _cast_to_float(pc.replace_substring(cells, ".", ""))
        return candidates, []
    # "12,-" is an integer amount, not a negative one.
    cells = pc.replace_substring_regex(cells, r"[.,]-+(\D*)$", r"\1")
    parts = pc.extract_regex(
        cells, f"^(?P<prefix>{_PREFIX})(?P<digits>{_DIGITS})(?P<suffix>{_SUFFIX})$"
    )
    digits = pc.replace_substring_regex(parts.field("digits"), _SPACES, "")
    affixes = pc.binary_join_element_wise(parts.field("prefix"), parts.field("suffix"), "\n")
    affixes = affixes.dictionary_encode()
    units, factors = zip(*map(_parse_affixes, affixes.dictionary.to_pylist()), strict=True)
    indices = affixes.indices.to_numpy()
    factor, divisor = np.array(factors)[indices], np.where(np.array(units) == PERCENT, 100, 1)
    candidates = {}
    for separator, grouping in (".,", ",."):
        if match_pattern(digits, f"{_DECIMAL_PATTERNS[separator]}|(?i:inf.*)").all():
            normalized = pc.replace_substring(
                pc.replace_substring(digits, grouping, ""), separator, "."
            )
            candidates[separator] = _cast_to_float(normalized) * factor / divisor[indices]
    return candidates, sorted(set(units) - {""})


def _parse_affixes(affixes: str) -> tuple[str, float]:
    """Return the unit and factor of `affixes`: a number's prefix and suffix, on separate lines."""
    is_negative = re.search("[-(\u2212\u2013].*\n|\n\\W*-", affixes)
    unit = re.sub(f"[-+().\n\u2212\u2013]|{_SPACES}", "", affixes).casefold()
    factor = -1.0 if is_negative else 1.0
    if multiple := re.fullmatch(f"(.*{_SYMBOLS})(k|m|bn?)", unit):
        unit, factor = multiple[1], factor * _MULTIPLIERS[multiple[2]]
    # Strip a plural "s", except from two-letter units such as "ms".
    unit = unit.removesuffix("s") if len(unit) > 2 else unit
    return _UNIT_ALIASES.get(unit, unit), factor


def parse_times(cells: pa.Array, unit: str | None) -> tuple[np.ndarray, str]:
    """Return the times or durations in `cells` in days, and their unit, `HOURS` or `MINUTES`."""
    parts = pc.extract_regex(cells, f"^{_CLOCK}$")
    first, second, third = (
        _cast_to_float(pc.utf8_lpad(parts.field(name), 1, "0")) for name in "hms"
    )
    lacks_seconds = match_pattern(parts.field("s"), "")
    if unit not in (HOURS, MINUTES):
        unit = MINUTES if not lacks_seconds.all() and (first[lacks_seconds] > 24).any() else HOURS
    is_am, is_pm = (match_pattern(parts.field("half"), f"(?i:{half})") for half in ("am", "pm"))
    seconds = np.where(is_am | is_pm, first % 12 + 12 * is_pm, first) * 3600 + second * 60 + third
    return seconds / np.where(lacks_seconds & (unit == MINUTES), 60, 1) / 86_400, unit


def _cast_to_float(cells: pa.Array) -> np.ndarray:
    return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
