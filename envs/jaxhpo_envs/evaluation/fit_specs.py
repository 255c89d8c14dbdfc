"""Works out, without fitting, a configuration's fidelity and the work that it shares."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from sklearn.base import is_classifier
from sklearn.pipeline import Pipeline

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.fidelity import (
    Fidelity,
    IterationRule,
    Step,
    create_geometric_iterations,
)
from jaxhpo_envs.evaluation.models import find_final_estimator
from jaxhpo_envs.evaluation.names import check_names
from jaxhpo_envs.evaluation.problem import Model
from jaxhpo_envs.families import get_estimator_family
from jaxhpo_envs.families.base import AUTO_SIZE, Family
from jaxhpo_envs.spaces import Params, Space
from jaxhpo_envs.spaces.dimensions import CONTINUOUS_GRID_POINTS
from jaxhpo_envs.spaces.space import ENCODER_PREFIX, get_params_key

# Fewer iterations are scored in passing only where the search may well come back for them.
_MAX_FREE_ITERATIONS = 200
_MAX_REVISITED_CONFIGURATIONS = 100_000
_MAX_REUSED_VARIANTS = 100
# The ratio between consecutive checkpoints of a fit that chooses its own iterations.
_CHECKPOINT_RATIO = 1.2
# The hyperparameters that set the number of trees, rounds or passes of any estimator.
_ITERATION_NAMES = ("n_estimators", "max_iter", "epochs")


@dataclass(frozen=True)
class FitSpec:
    """A configuration, its fidelity, and the keys under which its work is shared.

    Attributes:
        model: The name of its model in the problem.
        work: The expected work of one fit, relative to other specs of that model.
        iterations_name: The hyperparameter that the iterations of `fidelity` are values of.
        model_key: Equal for specs that give the same model apart from its iterations.
        preprocessing_key: Equal for specs whose pipeline steps before the last are the same.
        reuse_key: Equal for specs that differ only in iterations or the family's `reuse_param`.
    """

    params: Params
    model: str
    fidelity: Fidelity
    work: float
    iterations_name: str | None
    model_key: Hashable
    preprocessing_key: Hashable
    reuse_key: Hashable

    def with_fidelity(self, **changes: Any) -> FitSpec:
        """Return a copy with these fields of `fidelity` changed. It shares no fits."""
        return replace(self, fidelity=replace(self.fidelity, **changes), model_key=object())


class FitSpecFactory:
    """Creates the specs of one model. Their `params` have the names of the search's space.

    Attributes:
        space: The model's part of the search's space, with the names that its estimator takes.
        prefix: That of the final estimator's hyperparameters in `space`.
        iterations_name, reuse_name: The family's `size_param` and `reuse_param` in `space`.
        expects_reuse: Whether `space` makes fits likely that differ only in `reuse_name`.
    """

    def __init__(self, model: Model, space: Space, steps: tuple[Step, ...]) -> None:
        self.model, self.space, self._steps = model, space, steps
        estimator = model.problem.estimator
        self.prefix, self._final_estimator = find_final_estimator(estimator)
        is_replaced = any(self.prefix.startswith(f"{name}__") for name in space.names)
        is_replaced |= "steps" in space.names
        self.family = Family() if is_replaced else get_estimator_family(self._final_estimator)
        self._defaults = self._final_estimator.get_params(deep=False) if self.family.name else {}
        self._is_classifier = is_classifier(estimator)
        self._last_step = estimator.steps[-1][0] if isinstance(estimator, Pipeline) else None
        self._keys: dict[Hashable, int] = {}
        self.iterations_name = self.family.size_param and self.prefix + self.family.size_param
        self.reuse_name = self.family.reuse_param and self.prefix + self.family.reuse_param
        variant_count = math.prod(
            axis.dimension.levels or math.inf for axis in space.axes if axis.name != self.reuse_name
        )
        self.expects_reuse = (
            self.reuse_name in space.names and variant_count <= _MAX_REUSED_VARIANTS
        )
        check_names(estimator, space.names)
        self._auto_iterations = self._find_auto_iterations()
        self._free_iterations = self._find_free_iterations()
        self._encoder_params: Params | None = None
        if model.estimator_prefix and isinstance(estimator, Pipeline):
            self._encoder_params = {
                ENCODER_PREFIX + name: value for name, value in estimator[0].get_params().items()
            }

    def create_spec(self, params: Params, may_choose_iterations: bool = True) -> FitSpec:
        """Return the spec of `params`, which have the names of `space`."""
        family, prefix = self.family, self.prefix
        inner = {name[len(prefix) :]: params[name] for name in params if name.startswith(prefix)}
        inner = family.migrate_params(inner, self._is_classifier)
        outer = {name: value for name, value in params.items() if not name.startswith(prefix)}
        params = params | {prefix + name: value for name, value in inner.items()}

        inner, fidelity = self._defaults | inner, Fidelity(self._steps)
        count: Any = inner.get(str(family.size_param), 0)
        count = family.default_size if count is None else count
        if may_choose_iterations and self._auto_iterations and self.iterations_name not in params:
            limit = max(family.get_max_iterations(inner), self._auto_iterations[0])
            iterations = tuple(value for value in self._auto_iterations if value <= limit)
            fidelity = Fidelity(self._steps, iterations, IterationRule.UNTIL_STALL)
            inner[str(family.size_param)] = AUTO_SIZE
        elif _is_count(count):
            free = [value for value in self._free_iterations if value < count]
            fidelity = Fidelity(self._steps, (*free, int(count)))

        is_understood = family.supports_params(self._final_estimator, inner)
        canonical = dict(family.canonical(inner) if is_understood else inner)
        if fidelity.fixed_iterations:
            del canonical[str(family.size_param)]
        reused = {name: value for name, value in canonical.items() if name != family.reuse_param}
        preprocessing = {
            name: value
            for name, value in params.items()
            if name.partition("__")[0] != self._last_step
        }
        return FitSpec(
            self.model.to_search_params(params),
            self.model.name,
            fidelity,
            family.work(inner),
            self.iterations_name and self.model.to_search_name(self.iterations_name),
            (self.model.name, self._get_key(outer, canonical)),
            self._get_preprocessing_key(preprocessing),
            (self.model.name, self._get_key(outer, reused)),
        )

    def create_defaults_spec(self) -> FitSpec:
        """Return the spec of the estimator's own values for all that is searched."""
        inner_names = {name: name.removeprefix(self.prefix) for name in self.space.names}
        params = {
            name: self._defaults[inner]
            for name, inner in inner_names.items()
            if inner in self._defaults
        }
        spec = self.create_spec(params, may_choose_iterations=False)
        steps = self._steps[spec.fidelity.sample_count :]
        return spec.with_fidelity(steps=steps, iterations=spec.fidelity.iterations[-1:])

    def create_sample_spec(self, spec: FitSpec, step: Step, halving_count: int) -> FitSpec:
        """Return `spec` on the rows of `step` alone, with its fixed iterations halved so often."""
        params = self.model.to_estimator_params(spec.params)
        for name in _ITERATION_NAMES if spec.fidelity.rule is IterationRule.FIXED else ():
            count: Any = params.get(self.prefix + name, self._defaults.get(name))
            if _is_count(count):
                params[self.prefix + name] = max(1, count >> halving_count)
        return self.create_spec(params).with_fidelity(steps=(step,))

    def _get_preprocessing_key(self, params: Params) -> Hashable:
        """Return a key that is equal across models whose built-in encoders have equal settings."""
        if self._encoder_params is None:
            return self.model.name, self._get_key(params)
        return repr(self._encoder_params | params), self.model.problem.rescales

    def _get_key(self, *parts: Params) -> int:
        """Return a small number for equal `parts`, as fingerprints mean nothing in a worker."""
        changed = [
            {
                name: value
                for name, value in part.items()
                if get_params_key({name: value})
                != get_params_key({name: self._defaults.get(name, ...)})
            }
            for part in parts
        ]
        key = tuple(map(get_params_key, changed))
        return self._keys.setdefault(key, len(self._keys))

    def _find_auto_iterations(self) -> tuple[int, ...]:
        for name, limit in self.space.auto_sizes:
            if name != self.iterations_name or limit.low < 1:
                raise JaxhpoError(
                    f"{name}: auto_size is for the number of trees of a forest or a boosted model."
                )
            values = create_geometric_iterations(limit.low, limit.high, _CHECKPOINT_RATIO)
            return tuple(sorted({limit.decode(limit.encode(value)) for value in values}))
        return ()

    def _find_free_iterations(self) -> list[int]:
        axes, name = self.space.axes, self.iterations_name
        searched = [axis.dimension for axis in axes if axis.name == name]
        other_count = math.prod(
            axis.dimension.levels or CONTINUOUS_GRID_POINTS for axis in axes if axis.name != name
        )
        value_count = sum(dimension.levels or math.inf for dimension in searched)
        if value_count > _MAX_FREE_ITERATIONS or other_count > _MAX_REVISITED_CONFIGURATIONS:
            return []
        values = {dimension.decode(unit) for dimension in searched for unit in dimension.grid()}
        return sorted(int(value) for value in values if _is_count(value))


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0
