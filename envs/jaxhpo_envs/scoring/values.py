"""Scores as floats. This module does not import scikit-learn, so any policy can use it."""

from typing import Any

Scores = dict[str, float]


def get_distance_to_optimum(score: Any) -> Any:
    """Return the distance of `score` from 1 if it is in (0, 1], and otherwise from 0."""
    return abs(1.0 * ((score > 0) & (score <= 1)) - score)
