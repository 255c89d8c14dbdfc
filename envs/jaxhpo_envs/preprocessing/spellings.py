"""Matching of alternative spellings of a category, label or column name."""

import functools
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

TRUE_LITERALS, FALSE_LITERALS = ("true", "yes", "y", "t"), ("false", "no", "n", "f")

_ASCII_PUNCTUATION = (
    dict.fromkeys(map(ord, "\u2018\u2019\u02bc"), "'")
    | dict.fromkeys(map(ord, "\u201c\u201d\u201e"), '"')
    | dict.fromkeys(map(ord, "\u2010\u2011\u2013\u2014\u2212"), "-")
    | dict.fromkeys(map(ord, "\u00ad\u200b\ufeff"))
)
_MAX_SYMBOL_LENGTH = 2
_BOOLEAN_KEYS = dict.fromkeys([*TRUE_LITERALS[:3], "1"], True) | dict.fromkeys(
    [*FALSE_LITERALS[:3], "0"], False
)


def normalize_text(text: str) -> str:
    """Return `text` in NFKC, with ASCII quotes and dashes, single spaces and no invisible marks."""
    text = (
        text
        if text.isascii()
        else unicodedata.normalize("NFKC", text).translate(_ASCII_PUNCTUATION)
    )
    return " ".join(text.split())


def normalize_name(name: object) -> str:
    """Return `name` as a string with each run of whitespace replaced by one space."""
    return " ".join(str(name).split())


def compute_spelling_keys(texts: Sequence[str]) -> list[str]:
    """Return a key for each of a column's distinct `texts`, equal for spellings of one value."""
    texts = list(map(normalize_text, texts))
    keys = [text.casefold() for text in texts]
    if (booleans := _normalize_booleans(keys)) is not None:
        return booleans
    return texts if _is_case_sensitive(texts, keys) else keys


def _normalize_booleans(keys: Sequence[str]) -> list[str] | None:
    """Return `keys` as "true" and "false", or None unless all are unambiguous boolean literals."""
    if (
        not set(keys) <= {*TRUE_LITERALS, *FALSE_LITERALS}
        or {"n", "f"} <= set(keys)
        or {"y", "t"} <= set(keys)
    ):
        return None
    return [TRUE_LITERALS[0] if key in TRUE_LITERALS else FALSE_LITERALS[0] for key in keys]


def _is_case_sensitive(texts: Sequence[str], keys: Sequence[str]) -> bool:
    """Return whether case distinguishes `texts`, as in "a" and "A", or "hid" and "hId"."""
    if max(map(len, keys)) <= _MAX_SYMBOL_LENGTH:
        return not set(keys) <= {"m", "f"}
    counts = Counter(keys)
    mixed_case = {
        text
        for text, key in zip(texts, keys, strict=True)
        if counts[key] > 1
        and text not in (text.lower(), text.upper(), text.title(), text.capitalize())
    }
    # A single pair such as "iPhone" and "iphone" is a spelling variant.
    return len(mixed_case) > 1 or any(len(text) <= _MAX_SYMBOL_LENGTH + 1 for text in mixed_case)


def find_canonical_indices(texts: Sequence[str], counts: np.ndarray) -> np.ndarray:
    """Return, for each of `texts`, the index of its spelling with the highest of `counts`."""
    keys = compute_spelling_keys(texts)
    canonical: dict[str, int] = {}
    for index in sorted(range(len(keys)), key=lambda index: (-counts[index], texts[index])):
        canonical.setdefault(keys[index], index)
    return np.array([canonical[key] for key in keys])


class SpellingIndex:
    """Finds values among `categories`, in any unambiguous spelling.

    With `as_values`, "yes" also matches True, and a numeral matches its number.
    """

    def __init__(self, categories: Any, as_values: bool = True) -> None:
        self._categories, self._as_values = _to_list(categories), as_values
        self._exact = {category: index for index, category in enumerate(self._categories)}

    def __len__(self) -> int:
        return len(self._categories)

    def find_indices(self, values: Sequence[Any]) -> list[int]:
        """Return the index in `categories` of each of `values`, or -1."""
        indices = [self._exact.get(value, -1) for value in values]
        for compute_keys, lookup in self._key_lookups if -1 in indices else ():
            positions = [position for position, index in enumerate(indices) if index < 0]
            keys = compute_keys([str(values[position]) for position in positions])
            for position, key in zip(positions, keys, strict=True):
                indices[position] = lookup.get(key, -1)
        return indices

    @functools.cached_property
    def _key_lookups(self) -> list[tuple[Callable[[list[str]], list[Any]], dict[Any, int]]]:
        """Each function of keys, with the index of every category whose key is unique."""
        texts, lookups = list(map(str, self._categories)), []
        value_functions = (_parse_booleans, _parse_numerals) if self._as_values else ()
        for compute_keys in (_fold_case, *value_functions):
            counts = Counter(keys := compute_keys(texts))
            lookup = {k: index for index, k in enumerate(keys) if k is not None and counts[k] == 1}
            lookups += [(compute_keys, lookup)] if lookup else []
        return lookups


def match_spellings(values: Any, categories: Any, as_values: bool = True) -> np.ndarray:
    """Return the index in `categories` of each of `values`, or -1, as `SpellingIndex` finds it."""
    return np.array(SpellingIndex(categories, as_values).find_indices(_to_list(values)), np.intp)


def _to_list(values: Any) -> list[Any]:
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _fold_case(texts: list[str]) -> list[Any]:
    return [normalize_text(text).casefold() for text in texts]


def _parse_booleans(texts: list[str]) -> list[Any]:
    """Return `texts` as booleans, or None for each unless all are boolean literals."""
    booleans = [_BOOLEAN_KEYS.get(text.lower()) for text in texts]
    return [None] * len(texts) if None in booleans else booleans


def _parse_numerals(texts: list[str]) -> list[Any]:
    """Return `texts` as numbers or None, so that "01234" matches a spreadsheet's 1234."""
    numbers = pd.to_numeric(np.array(texts, object), errors="coerce").astype(float)
    return [number if abs(number) < 2**53 else None for number in numbers.tolist()]
