"""One model's initial design on real fits: its configurations by rank and effort."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from jaxhpo.policies.pretrained.prior import generate_initial_portfolio
from jaxhpo.policies.spec import PolicySpec
from jaxhpo.search.initial_design import generate_initial_points
from jaxhpo.search.priors import create_prior
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.cost_model import CostModel
from jaxhpo_envs.evaluation.fit_specs import FitSpecFactory
from jaxhpo_envs.families.wide import get_unchanged_range_names, load_wide_space
from jaxhpo_envs.preprocessing.encoding import has_categories
from jaxhpo_envs.spaces import Params, Space, load_space
from jaxhpo_envs.spaces.space import remove_param_prefix

# With time for fewer trials than this, a design begins with the family's cheap start.
FEW_TRIALS = 6
# The prior counts a trial's cost against it as it nears this time, or a quarter of all workers'.
_CHEAP_TRIAL_SECONDS = 4.0
# On fewer rows that time is shorter, as costlier configurations are no better there.
_MIN_ROWS_AT_FULL_COST = 5000
# The number of points that are drawn at once, so that a rank does not depend on how many are used.
_DRAW_COUNT = 64


class ModelDesign:
    """Maps a rank and an effort to a point in the space of `factory`, alike on every table.

    Args:
        seconds: The time that the search has.
        rng: None gives the design that the ranks of a learned portfolio refer to.
    """

    def __init__(
        self,
        spec: PolicySpec,
        factory: FitSpecFactory,
        costs: CostModel,
        seconds: float,
        rng: np.random.Generator | None = None,
    ) -> None:
        # A portfolio weighs the cost of its entries by itself.
        self._scales_with_rows, rng = rng is not None, rng or np.random.default_rng(0).spawn(1)[0]
        self._spec, self._factory, self._costs, self._seconds = spec, factory, costs, seconds
        self._problem, self._family = factory.model.problem, factory.family
        # A family's space for ensembles begins as its wide one does, with the least effort.
        self._source = factory
        if (
            self.has_ensemble_space
            and self._family.get_blend_space_file() != self._family.get_space_file()
        ):
            wide = self._load_space(self._family.get_space_file())
            self._source = FitSpecFactory(factory.model, wide, ())
        self._prior = create_prior(spec, self._source)
        self._points: list[np.ndarray] = []
        self._next_points = self._generate_points(rng)

    @cached_property
    def has_ensemble_space(self) -> bool:
        """Whether it searches the space that its family has in `--model auto`."""
        if not self._family.name:
            return False
        built_in = self._load_space(self._family.get_blend_space_file())
        return repr(built_in.axes) == repr(self._factory.space.axes)

    @cached_property
    def trial_count(self) -> float:
        """How often its best guess fits in the time; infinite unless the agent knows its ranges."""
        space, classifies = self._source.space, self._problem.n_classes > 0
        is_known = self._spec.weights and get_unchanged_range_names(
            self._family, classifies, space, self._factory.prefix
        )
        if self._seconds == math.inf or not is_known:
            return math.inf
        best_guess = next(self._generate_best_points(np.random.default_rng(0)))
        spec = self._source.create_spec(space.decode(best_guess))
        return self._costs.estimate_trial_count(spec, self._seconds)

    def get_point(self, rank: int, effort: float = 1.0) -> np.ndarray:
        """Return the configuration at `rank`, changed to take `effort` times its usual work."""
        self._points += itertools.islice(self._next_points, max(rank + 1 - len(self._points), 0))
        point, factory = self._points[rank], self._factory
        names = {name.removeprefix(factory.prefix) for name in factory.space.names}
        for cycle in self._family.variant_cycles if self._prior else ():
            if (changes := cycle[rank % len(cycle)]).keys() <= names:
                point = _apply_changes(factory, point, changes)
        if effort == 1:
            return point
        params = remove_param_prefix(factory.space.decode(point), factory.prefix)
        params = {str(self._family.size_param): None} | params
        return _apply_changes(factory, point, self._family.refine_params(params, effort))

    def _generate_points(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        source, space = self._source, self._factory.space
        points, start = self._generate_best_points(rng), source.space.start()
        is_short = self.trial_count < FEW_TRIALS
        if start is not None and (is_short or (self._prior and self._has_user_start())):
            if is_short:
                start = _apply_changes(
                    source, start, self._family.get_low_cost_start(self._problem.n_features)
                )
            others = (point for point in points if not np.array_equal(point, start))
            points = itertools.chain([start], others)
        for point in points:
            if source.space is not space:
                params = remove_param_prefix(source.space.decode(point), source.prefix)
                point = _apply_changes(self._factory, space.start(), params)
            yield point

    def _generate_best_points(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Yield the prior's choices or the start values, and then random points without end."""
        source, start = self._source, self._source.space.start()
        if self._prior is not None:
            seconds = min(_CHEAP_TRIAL_SECONDS, max(self._seconds, 0.1) * self._costs.pool.size / 4)
            if self._scales_with_rows:
                seconds *= min(1, self._problem.shape[0] / _MIN_ROWS_AT_FULL_COST) ** 2
            # A stream of its own, so that nothing else depends on how many points are drawn.
            fit_seconds = seconds / len(self._problem.splits)
            yield from generate_initial_portfolio(
                self._prior, source.space, fit_seconds, rng.spawn(1)[0]
            )
        else:
            points = list(generate_initial_points(self._spec, source.space, _DRAW_COUNT, rng))
            if self._spec.weights and start is not None:
                later = (
                    _apply_changes(source, start, c) for c in self._family.additional_start_params
                )
                points[1:1] = [point for point in later if not np.array_equal(point, start)]
            yield from points
        while True:
            yield rng.random(source.space.n_dims, np.float32)

    def _has_user_start(self) -> bool:
        """Return whether the user chose a start value, which then precedes the prior's choices."""
        source = self._source
        wide = load_wide_space(self._family, self._problem.n_classes > 0).add_prefix(source.prefix)
        starts = {name: dimension.start for name, dimension in wide.ranges}
        return any(
            dimension.has_start and (name not in starts or dimension.start != starts[name])
            for name, dimension in source.space.ranges
        )

    def _load_space(self, path: Path) -> Space:
        problem = self._problem
        task = "classification" if problem.n_classes else "regression"
        space = load_space(path, task, has_categories(problem.X), n_classes=problem.n_classes)
        return space.add_prefix(self._factory.prefix)


def _apply_changes(factory: FitSpecFactory, point: np.ndarray, changes: Params) -> np.ndarray:
    """Return a copy of `point` with those of the model's `changes` that its space allows."""
    point = point.copy()
    for index, axis in enumerate(factory.space.axes):
        if (name := axis.name.removeprefix(factory.prefix)) in changes:
            with contextlib.suppress(JaxhpoError):
                point[index] = axis.dimension.encode(changes[name])
    return point
