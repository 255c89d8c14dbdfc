"""Compares a space with its family's wide space."""

import functools

from jaxhpo_envs.families.base import Family
from jaxhpo_envs.spaces import Categorical, Space, load_space


@functools.cache
def load_wide_space(family: Family, is_classifier: bool) -> Space:
    return load_space(family.get_space_file(), "classification" if is_classifier else "regression")


def get_unchanged_range_names(
    family: Family, is_classifier: bool, space: Space, prefix: str
) -> set[str]:
    """Return the names in `space`, with `prefix`, whose range and start are the wide space's.

    A space with any such name was derived from the wide one. Fixed values and boolean choices are
    excluded, as any space could have them.
    """
    wide_ranges = load_wide_space(family, is_classifier).ranges if family.name else []
    wide_signatures = {
        prefix + name: (repr(dimension), dimension.start)
        for name, dimension in wide_ranges
        if dimension.levels != 1
        and not (isinstance(dimension, Categorical) and True in dimension.choices)
    }
    return {
        name
        for name, dimension in space.ranges
        if name in wide_signatures and (repr(dimension), dimension.start) == wide_signatures[name]
    }
