"""Readable names for the columns that a fitted `TableEncoder` gives a model."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

from jaxhpo_envs.preprocessing.text import N_TOPICS

_DATE_PARTS = "days since 2000", "day of year", "day of month", "day of week", "hour"


def list_derived_names(column: str, kind: str | None) -> list[str]:
    """Return the names of the features that `column` gives after its first."""
    if kind == "date":
        return [f"{column} {part}" for part in _DATE_PARTS[1:]]
    return [f"{column} topic {number + 1}" for number in range(N_TOPICS if kind == "text" else 0)]


def list_layout_names(layout: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the first feature name of every column in `layout`, and then the remaining ones."""
    derived_names = [name for names in layout.values() for name in names[1:]]
    return make_unique([*(names[0] for names in layout.values()), *derived_names])


def make_unique(names: Iterable[str]) -> list[str]:
    """Return `names`, with underscores appended to each that repeats an earlier one."""
    unique_names: dict[str, None] = {}
    for name in names:
        while name in unique_names:
            name += "_"
        unique_names[name] = None
    return list(unique_names)


def list_encoded_names(encoder: Any) -> list[str]:
    """Return the name of each output feature of the fitted `encoder`."""
    if encoder.layout is not None:
        return list_layout_names(encoder.layout)
    names = list(map(str, encoder.numeric_))
    names += [f"{name}: {part}" for name in encoder.dates_ for part in _DATE_PARTS]
    for name, topics in encoder.topics_.items():
        names += [f"{name}: length"]
        names += [f"{name}: topic {index + 1}" for index in range(len(topics.directions_))]
    names += encoder.statistics_.list_feature_names() if encoder.statistics_ else []
    names = list(compress(names, encoder.observed_))
    if encoder.encoding != "scaled":
        return [*names, *map(str, encoder.categories_)]
    if names:
        names += [f"{name}: missing" for name in compress(names, encoder.incomplete_)]
    for name, categories in encoder.categories_.items():
        names += [
            *(f"{name} = {label}" for label in categories),
            f"{name}: other",
            f"{name}: missing",
        ]
    return names + (encoder.ngrams_.list_feature_names() if encoder.ngrams_ else [])
