"""Spaces written as TOML. The format is described in docs/spaces.md."""

import contextlib
import re
import tomllib
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxhpo_envs.errors import JaxhpoError, create_unknown_name_error, require_count
from jaxhpo_envs.spaces.dimensions import Categorical, Dimension, Float, Int
from jaxhpo_envs.spaces.space import Space, as_space

TASKS = ("classification", "regression")

# A line that delimits a code block copied from Markdown.
_MARKDOWN_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)
_LITERAL = re.compile(r"true|false|[-+]?\d+(\.\d+)?(e[-+]?\d+)?", re.IGNORECASE)
_COMMON_KEYS = ("type", "when", "start", "task", "needs_categories", "min_classes")
_METADATA_KEYS = {"type", "task", "needs_categories", "min_classes"}
_RANGE_KEYS = ("low", "high", "log", "step")
_TYPES: dict[str, tuple[type[Dimension], tuple[str, ...], tuple[str, ...]]] = {
    "float": (Float, ("low", "high"), _RANGE_KEYS),
    "int": (Int, ("low", "high"), (*_RANGE_KEYS, "auto_size")),
    "categorical": (Categorical, ("choices",), ("choices",)),
}


def load_space(
    path: str | Path,
    task: str = "classification",
    has_categories: bool = True,
    table: str | None = None,
    n_classes: int = 0,
) -> Space:
    """Return the `Space` in the TOML file at `path`.

    Entries for another `task` are omitted, as are those with `needs_categories` unless
    `has_categories`, and those whose `min_classes` exceeds `n_classes`. `table` selects a TOML
    table, in a file that has one for each model.
    """
    entries: Any = read_entries(path)
    entries = entries if table is None else entries.get(table)
    if not entries or not isinstance(entries, dict):
        raise JaxhpoError(f"{path} names no hyperparameters{f' of {table}' if table else ''}.")
    ranges = {}
    for name, entry in _parse_literals(entries).items():
        if not isinstance(entry, dict):
            entry = {"choices": entry if isinstance(entry, list) else [entry]}
        if isinstance(start := entry.get("start"), dict) and start.keys() == set(TASKS):
            entry = entry | {"start": start[task]}
        entry = _normalize_keywords(entry)
        try:
            dimension = _parse_dimension(entry)
        except JaxhpoError as error:
            raise JaxhpoError(f"{path}, [{name}]: {error}") from None
        applies = entry.get("task", task) == task and entry.get("min_classes", 0) <= n_classes
        if applies and (has_categories or not entry.get("needs_categories")):
            ranges[name] = dimension
    return as_space(ranges)


def read_entries(path: str | Path) -> dict[str, Any]:
    """Return the parsed TOML file at `path`, ignoring Markdown fences and no-break spaces."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        return tomllib.loads(_MARKDOWN_FENCE.sub("", text.replace("\N{NO-BREAK SPACE}", " ")))
    except OSError as error:
        raise JaxhpoError(f"Cannot read the space {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise JaxhpoError(f"{path} is not valid TOML: save it as UTF-8.") from None
    except ValueError as error:
        raise JaxhpoError(f"{path} is not valid TOML: {error}.") from None


def _normalize_keywords(entry: dict[str, Any]) -> dict[str, Any]:
    """Return `entry` with `type`, `task` and `start` matched to their valid spellings."""
    choices = entry.get("choices")
    valid_values = {
        "type": _TYPES,
        "task": TASKS,
        "start": choices if isinstance(choices, list) else (),
    }
    return entry | {
        key: _match_keyword(entry[key], valid_values[key])
        for key in valid_values.keys() & entry.keys()
    }


def _match_keyword(value: Any, keywords: Iterable[Any]) -> Any:
    """Return the one of `keywords` that equals `value` after normalization, or else `value`."""

    def normalize_text(keyword: Any) -> str:
        return unicodedata.normalize("NFKC", str(keyword)).strip().rstrip(".").casefold()

    matches = [
        keyword
        for keyword in keywords
        if isinstance(value, str) and normalize_text(keyword) == normalize_text(value)
    ]
    return matches[0] if len(matches) == 1 else value


def _parse_dimension(entry: dict[str, Any]) -> Dimension:
    if "type" not in entry and "choices" not in entry:
        raise JaxhpoError('Give type = "float" or "int" with low and high, or give choices.')
    type_name = str(entry.get("type", "categorical"))
    if type_name not in _TYPES:
        raise create_unknown_name_error("type", type_name, _TYPES)
    dimension_class, required_keys, allowed_keys = _TYPES[type_name]
    for key in entry.keys() - {*allowed_keys, *_COMMON_KEYS}:
        raise create_unknown_name_error("key", key, (*allowed_keys, *_COMMON_KEYS))
    for key in required_keys:
        if key not in entry:
            raise JaxhpoError(f"{key!r} is missing.")
    if entry.get("task", TASKS[0]) not in TASKS:
        raise create_unknown_name_error("task", entry["task"], TASKS)
    for key in ("auto_size", "needs_categories"):
        if entry.get(key, False) not in (True, False):
            raise JaxhpoError(f"{key} must be true or false.")
    require_count("min_classes", entry.get("min_classes", 0), 0)
    if not isinstance(entry.get("when", {}), dict):
        raise JaxhpoError('when must be a table, such as { kernel = ["rbf"] }.')
    return dimension_class(**{key: entry[key] for key in entry.keys() - _METADATA_KEYS})


def _parse_literals(value: Any) -> Any:
    """Convert "None", quoted numbers and quoted booleans in `value`, recursively."""
    if isinstance(value, dict):
        return {key: _parse_literals(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_parse_literals(item) for item in value]
    if isinstance(value, str) and _LITERAL.fullmatch(value):
        with contextlib.suppress(ValueError):
            return tomllib.loads(f"value = {value.lower()}")["value"]
    return None if value == "None" else value
