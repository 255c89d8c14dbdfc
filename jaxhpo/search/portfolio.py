"""The initial design of a search on real fits, over all its models."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxhpo.policies.spec import PolicySpec
from jaxhpo.search.config import SearchConfig
from jaxhpo.search.model_design import ModelDesign
from jaxhpo_envs.evaluation.cost_model import MAX_TRIAL_FRACTION
from jaxhpo_envs.evaluation.engine import Engine
from jaxhpo_envs.evaluation.fidelity import IterationRule
from jaxhpo_envs.replay.status import Choice

# The sampler takes over after no fewer trials than this.
_MIN_DESIGN_SIZE = 4


class InitialDesign(NamedTuple):
    """The `points` before the sampler's: `min_count`, and up to `max_count` while that loads."""

    points: Iterator[np.ndarray]
    min_count: float
    max_count: float


def create_initial_design(
    spec: PolicySpec, engine: Engine, config: SearchConfig, count: int, rng: np.random.Generator
) -> InitialDesign:
    """Return the grid, the agent's portfolio for these models, or else turns for each model.

    Args:
        count: The number of turns, if that is more than there are models.
    """
    models, factories = engine.models, engine.models.factories
    if spec.name == "grid":
        # Ordered so as to share the most work.
        first = next(iter(factories.values()))
        grid = models.space.grid(slowest=first.iterations_name, fastest=first.reuse_name)
        return InitialDesign(grid, math.inf, math.inf)

    def create_designs(rng: np.random.Generator | None) -> dict[str, ModelDesign]:
        seconds = engine.budget.seconds_left
        return {
            name: ModelDesign(spec, f, engine.costs, seconds, rng) for name, f in factories.items()
        }

    learned = [c for c in (spec.weights.portfolio if spec.weights else ()) if c.model in factories]
    if {choice.model for choice in learned} == factories.keys():
        designs = create_designs(None)
        if all(design.has_ensemble_space for design in designs.values()):
            # Under a trial limit every model's best guess comes first, however small the limit.
            guesses = [] if config.follows_clock else [Choice(name, 0, 1.0) for name in factories]
            choices = list(dict.fromkeys([*guesses, *learned]))
            return InitialDesign(_generate_points(choices, designs, engine), *[len(choices)] * 2)

    count = max(count, len(factories))
    choices = [Choice(name, rank, 1.0) for rank, name in itertools.product(range(count), factories)]
    choices.sort(
        key=lambda choice: choice.rank / math.exp(factories[choice.model].family.prior_mean_score)
    )
    # The pretrained sampler weighs each trial's cost, so it takes over before all turns are used.
    min_count = (
        config.pool.size + 1 if config.follows_clock else config.n_envs / (1 + bool(spec.weights))
    )
    min_count = min(max(min_count, _MIN_DESIGN_SIZE, 2 * len(factories)), count)
    points = _generate_points(choices[:count], create_designs(rng), engine)
    return InitialDesign(points, min_count, min_count if engine.scheduler.is_seeded else count)


def _generate_points(
    choices: list[Choice], designs: dict[str, ModelDesign], engine: Engine
) -> Iterator[np.ndarray]:
    """Yield the points of `choices` in order, deferring any that could not end in the time left."""
    models, started_models = engine.models, set[str]()

    def get_point(choice: Choice) -> np.ndarray:
        return models.embed_point(choice.model, designs[choice.model].get_point(*choice[1:]))

    def can_end_in_time(choice: Choice) -> bool:
        spec = models.create_spec(engine.space.decode(get_point(choice)))
        # Boosting stops at its fraction of the time, which is acceptable for a model's first trial.
        can_stop = (
            spec.fidelity.rule is IterationRule.UNTIL_STALL and choice.model not in started_models
        )
        can_stop &= models.factories[choice.model].family.supports_early_stopping
        seconds = engine.costs.estimate_fit_seconds(spec) * engine.costs.split_count
        return (
            can_stop
            or not started_models
            or seconds < MAX_TRIAL_FRACTION * engine.budget.seconds_left
        )

    stored_points = iter(engine.stored_points)
    while choices:
        # An earlier run may have had another order, as its clock differed.
        point = next(stored_points, None)
        is_stored = (c for c in choices if point is not None and (get_point(c) == point).all())
        choice = next(is_stored, None) or next(filter(can_end_in_time, choices), choices[0])
        choices.remove(choice)
        started_models.add(choice.model)
        yield get_point(choice)
