"""The configurations that a search has already proposed."""

from collections.abc import Hashable, Iterator

import numpy as np

from jaxhpo_envs.spaces.space import Params, Space, get_params_key

# The standard deviations of the perturbations of a repeated point, smallest first.
_PERTURBATION_SCALES = np.geomspace(0.02, 0.6, 12)
_UNIFORM_DRAWS = 500


class History:
    """Shared by all environments of a search, so that none repeats another's trial."""

    def __init__(self, space: Space, rng: np.random.Generator) -> None:
        self._space = space
        self._rng = rng
        self._seen: set[Hashable] = set()
        self._grid_iterator = space.grid()

    def __contains__(self, params: Params) -> bool:
        return get_params_key(params) in self._seen

    def add(self, params: Params) -> bool:
        """Record `params`, and return whether they were new."""
        previous_count = len(self._seen)
        self._seen.add(get_params_key(params))
        return len(self._seen) > previous_count

    def discard(self, params: Params) -> None:
        self._seen.discard(get_params_key(params))
        self._grid_iterator = self._space.grid()

    def reserve_nearest(self, point: np.ndarray) -> tuple[np.ndarray, Params] | None:
        """Record and return `point` or an untried one near it, with its parameters.

        Returns None if the space is exhausted.
        """
        for candidate in self._generate_candidates(point):
            params = self._space.decode(candidate)
            if self.add(params):
                return candidate, params
        return None

    def _generate_candidates(self, point: np.ndarray) -> Iterator[np.ndarray]:
        yield point
        for scale in _PERTURBATION_SCALES:
            perturbed = point + scale * self._rng.standard_normal(point.shape)
            yield np.clip(perturbed, 0, 1).astype(np.float32)
        if not self._space.is_finite:
            yield from self._rng.random((_UNIFORM_DRAWS, len(point)), np.float32)
        # Not `yield from`, which would close the grid iterator with this generator. It
        # only advances, so proving that a space is exhausted costs one pass in all.
        while (candidate := next(self._grid_iterator, None)) is not None:
            yield candidate
