"""Pads the pretrained sampler's arrays to a few shapes, so that searches share a compiled program.

Padded dimensions have one level, padded environments never report a trial, and the prior's padded
units have zero weights.
"""

from typing import Any

from jaxhpo.policies.pretrained.gaussian_process import GaussianProcess
from jaxhpo.policies.pretrained.prior import Prior
from jaxhpo.policies.protocol import Feedback

# Sizes are rounded up to multiples of these.
_ENV_MULTIPLE, _DIMENSION_MULTIPLE, _HIDDEN_MULTIPLE, _OUTPUT_MULTIPLE = 16, 8, 64, 8


def get_padded_shape(n_envs: int, n_dims: int) -> tuple[int, int]:
    return _round_up(n_envs, _ENV_MULTIPLE), _round_up(n_dims, _DIMENSION_MULTIPLE)


def pad_process(process: GaussianProcess, n_dims: int) -> GaussianProcess:
    """Return an equivalent `process` over `n_dims` dimensions."""
    prior = process.prior
    first, second = (_round_up(width, _HIDDEN_MULTIPLE) for width in prior.second.shape)
    last = _round_up(len(prior.last_bias), _OUTPUT_MULTIPLE)
    shapes = (n_dims, first), (first,), (first, second), (second,), (second, last), (last,)
    prior = Prior._make(map(_pad_with_zeros, prior, shapes, strict=True))
    return process._replace(geometry=process.geometry.pad(n_dims), prior=prior)


def pad_feedback(feedback: Feedback, shape: tuple[int, int]) -> Feedback:
    """Return a copy of `feedback` whose `points` have this `shape`."""
    vectors = {
        name: _pad_with_zeros(getattr(feedback, name), shape[:1])
        for name in ("rewards", "done", "is_policy_proposal", "busy", "log_work")
    }
    points = _pad_with_zeros(feedback.points, shape)
    return feedback._replace(points=points, **vectors)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _pad_with_zeros(array: Any, shape: tuple[int, ...]) -> Any:
    widths = [(0, size - old_size) for size, old_size in zip(shape, array.shape, strict=True)]
    return array.__array_namespace__().pad(array, widths)
