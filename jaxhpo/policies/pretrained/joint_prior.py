"""The priors of several models as one network over their joint space."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.linalg import block_diag

from jaxhpo.policies.pretrained.prior import N_PATTERNS, Prior

# The slope of the units that tell the models apart: steep enough for `tanh` to be a step.
_STEP_SLOPE = 20.0
# The standard deviations of a model's mean quality across tables, and of quality within a model.
_MODEL_STD, _WITHIN_MODEL_STD = 1.0, 0.4


def create_joint_prior(
    parts: Sequence[tuple[Prior | None, list[int], float, float]], n_dims: int
) -> Prior:
    """Return one prior from `parts`: each model's prior, dimensions, mean quality and fit time.

    The model is the first dimension. A dimension that does not apply is at 0.5, so the networks run
    side by side, and each counts only by its difference from its value there.
    """
    n_parts = len(parts)
    n_outputs = 2 + N_PATTERNS + n_parts
    # A unit is 1 from its model on, and -1 before it.
    steps = np.zeros((n_dims, n_parts))
    steps[0] = _STEP_SLOPE * n_parts
    first_layers, first_biases = [steps], [_STEP_SLOPE * (n_parts - 2.0 * np.arange(n_parts))]
    second_layers, second_biases = [_STEP_SLOPE * np.eye(n_parts)], [np.zeros(n_parts)]
    last_layers, levels, bias = [], np.zeros((n_parts, n_outputs)), np.zeros(n_outputs)
    scale = np.array([_WITHIN_MODEL_STD, 1, *[_WITHIN_MODEL_STD] * N_PATTERNS])
    for index, (prior, dim_indices, mean_quality, fit_seconds) in enumerate(parts):
        levels[index, [0, 1, 2 + N_PATTERNS + index]] = (
            mean_quality,
            math.log(fit_seconds),
            _MODEL_STD,
        )
        if prior is not None and dim_indices:
            first_layers.append(np.zeros((n_dims, len(prior.first_bias))))
            first_layers[-1][dim_indices] = prior.first
            first_biases.append(prior.first_bias)
            second_layers.append(prior.second)
            second_biases.append(prior.second_bias)
            last_layers.append(np.pad(prior.last * scale, ((0, 0), (0, n_parts))))
            center_outputs = prior.compute_outputs(np.full((1, len(dim_indices)), 0.5, np.float32))[
                0
            ]
            bias[: len(scale)] += (prior.last_bias - center_outputs) * scale
            levels[index, 1] = center_outputs[1]
    increments = np.diff(levels, axis=0, prepend=0) / 2
    layers = (
        *(np.hstack(first_layers), np.concatenate(first_biases)),
        *(block_diag(*second_layers), np.concatenate(second_biases)),
        *(np.vstack([increments, *last_layers]), bias + increments.sum(axis=0)),
    )
    return Prior(*(layer.astype(np.float32) for layer in layers))
