"""The part of a search's initial design that comes from an earlier study."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class WarmDesign:
    """An earlier study's best configurations in this search's space. Studies store the fields.

    Attributes:
        points: The first points of the initial design, best first.
        trial_count: The earlier trials in the same space that `points` were the best of.
        is_refined: Whether the earlier winner was a refinement of one of `points`.
    """

    points: Sequence[Sequence[float]] = ()
    trial_count: int = 0
    is_refined: bool = False
