"""Compares a search with the textual descriptions that studies held before fingerprints."""

import json
import re
from collections.abc import Mapping
from typing import Any

from jaxhpo.storage.defaults import load_legacy_defaults
from jaxhpo.storage.fingerprints import PARAMETERS, Tree, find_change, hash_text


def find_description_change(
    stored: Mapping[str, Any], current: Mapping[str, Any]
) -> list[str] | None:
    """Return the names that lead to the first difference, or None if there is none."""
    for name, value in current.items():
        if name == "estimator":
            if (path := _find_estimator_change(stored[name], value)) is not None:
                return [name, *path]
        elif _strip_default_arguments(stored[name]) != _strip_default_arguments(value):
            return [name]
    return None


def _find_estimator_change(
    stored: Mapping[str, str], current: Mapping[str, Any]
) -> list[str] | None:
    """Compare two results of `describe_estimator`, one nested estimator at a time."""
    for prefix, summary in current[PARAMETERS].items():
        current_tree = _build_tree(current, prefix) | {PARAMETERS: summary}
        if (path := find_change(_build_tree(stored, prefix), current_tree)) is not None:
            return [*filter(None, prefix.split("__")), *path]
    return None


def _build_tree(descriptions: Mapping[str, str], prefix: str) -> Tree:
    """Return the hashed `descriptions` of the parameters of the nested estimator at `prefix`."""
    return {
        name.rpartition("__")[2]: hash_text(text)
        for name, text in descriptions.items()
        if name.rpartition("__")[0] == prefix and name != PARAMETERS
    }


def _strip_default_arguments(description: Any) -> str:
    """Return `description` as text, without the arguments in any `repr` that had default values.

    An estimator's `repr` omits the current defaults, so it changes when they do.
    """
    text = json.dumps(description).replace("\\n", "")
    for legacy_class, defaults in load_legacy_defaults().items():
        if re.search(rf"\b{legacy_class.partition('.')[2]}\(", text):
            arguments = [f"{name}={value}" for name in defaults for value in defaults[name]]
            pattern = "|".join(map(re.escape, [*arguments, "n_jobs=None"]))
            text = re.sub(rf"\b({pattern})(?=[,)])", "", text)
    return re.sub(r"(?<=[(,])[\s,]+|,[\s,]*(?=\))", "", text)
