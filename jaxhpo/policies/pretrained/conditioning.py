"""A family's prior, for one table and for any space that was made from its wide one."""

import math
from collections import Counter
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from jaxhpo.policies.pretrained.prior import (
    MAX_FEATURES,
    MAX_ROWS,
    MetaFeatures,
    Prior,
    create_prior_inputs,
)
from jaxhpo.policies.pretrained.weights import Weights
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.families.base import Family
from jaxhpo_envs.families.wide import get_unchanged_range_names, load_wide_space
from jaxhpo_envs.spaces import Dimension, Float, Int, Space

# Of the rows that `collect` takes from a table.
_TRAINING_FRACTION = 0.75
# The coordinates at which a changed range is compared with the one that the prior learned.
_COORDINATES = (np.arange(128) + 0.5) / 128


def create_family_prior(
    weights: Weights,
    family: Family,
    prefix: str,
    space: Space,
    traits: MetaFeatures,
    settings: Mapping[str, Any] | None = None,
) -> Prior | None:
    """Return the family's prior over `space`, or None unless that keeps one of the wide ranges.

    A value beyond a learned range is rated as its nearest end, and an added range has no effect.

    Args:
        settings: The estimator's own values, which hold for whatever is not searched.
    """
    is_classifier = traits.n_classes > 0
    if family.name not in weights.priors or not get_unchanged_range_names(
        family, is_classifier, space, prefix
    ):
        return None
    names, prior = weights.priors[family.name]
    wide = {axis.name: axis.dimension for axis in load_wide_space(family, is_classifier).axes}
    # In a list of spaces a name can have several ranges, which one input cannot follow.
    counts = Counter(axis.name for axis in space.axes)
    input_names = {
        prefix + name: name for name in names if name in wide and counts[prefix + name] == 1
    }
    if not input_names:
        return None
    curves = {
        (index, names.index(name)): _compute_coordinate_map(axis.dimension, wide[name])
        for index, axis in enumerate(space.axes)
        if (name := input_names.get(axis.name))
    }
    units = {
        name: _encode_nearest(dimension, (settings or {}).get(name, ...))
        for name, dimension in wide.items()
    }

    # Past the tables that it has seen, quality stays and cost follows the family's law.
    surveyed = int(_TRAINING_FRACTION * family.get_max_pretraining_rows(min(traits.n_classes, 10)))
    seen_rows = min(traits.n_rows, MAX_ROWS, surveyed)
    exponent = family.time_exponent + family.rounds_exponent
    extra_log_cost = exponent * math.log(traits.n_rows / seen_rows)
    extra_log_cost += math.log(max(traits.n_features / MAX_FEATURES, 1))
    is_cost = np.arange(len(prior.last_bias)) == 1
    prior = prior._replace(last_bias=prior.last_bias + np.float32(extra_log_cost) * is_cost)
    inputs = create_prior_inputs(units, names, traits._replace(n_rows=seen_rows))
    return prior.condition_on(inputs, curves, space.n_dims)


def _compute_coordinate_map(searched: Dimension, learned: Dimension) -> np.ndarray:
    """Return the position in `learned` of the values along `searched`."""
    if repr(searched) == repr(learned):
        return _COORDINATES
    return np.array(
        [_encode_nearest(learned, searched.decode(unit)) for unit in _COORDINATES.tolist()]
    )


def _encode_nearest(learned: Dimension, value: Any) -> float:
    """Return the coordinate nearest to `value`, or the start's for another type, as of "sqrt"."""
    if isinstance(learned, Float | Int) and isinstance(value, Real):
        value = min(max(value, learned.low), learned.high)
    try:
        return learned.encode(value)
    except JaxhpoError:
        return learned.encode(learned.start) if learned.has_start else 0.5
