"""A problem's models in one space: the model is a choice, and its hyperparameters depend on it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from jaxhpo_envs.evaluation.fit_specs import FitSpec, FitSpecFactory
from jaxhpo_envs.evaluation.problem import MODEL, Model, Problem
from jaxhpo_envs.spaces import Categorical, Int, Params, Space
from jaxhpo_envs.spaces.space import Axis


def join_spaces(spaces: Mapping[str, Space]) -> Space:
    """Return one space for the models of `spaces`, whose names become prefixes, as in `svc__C`."""
    axes = [Axis(MODEL, Categorical(list(spaces)))]
    auto_sizes: list[tuple[str, Int]] = []
    for name, space in spaces.items():
        space = space.rename_params(f"{name}__".__add__)
        auto_sizes += space.auto_sizes
        for axis in space.axes:
            when = {**axis.dimension.when, MODEL: [name]}
            axes.append(Axis(axis.name, replace(axis.dimension, when=when)))
    return Space(tuple(axes), tuple(auto_sizes))


class ModelSet:
    """Turns the points of a search's `space` into specs.

    Args:
        uses_row_samples: Trials on a large table begin with growing samples of its rows.

    Attributes:
        factories: By model name.
        steps: The fits of a trial.
    """

    def __init__(self, problem: Problem, space: Space, uses_row_samples: bool = False) -> None:
        self.problem, self.space = problem, space
        self.steps = tuple(problem.get_steps(uses_row_samples))
        self.factories = {
            name: FitSpecFactory(model, _select_space(space, model), self.steps)
            for name, model in problem.models.items()
        }

    def create_spec(self, params: Params) -> FitSpec:
        model = self.problem.get_model(params)
        return self.factories[model.name].create_spec(model.to_estimator_params(params))

    def get_axis_indices(self, name: str) -> list[int]:
        """Return the indices in `space` of the dimensions of the model `name`."""
        selector = self.problem.models[name].selector
        return [
            index
            for index, axis in enumerate(self.space.axes)
            if all(axis.dimension.when.get(key) == [value] for key, value in selector.items())
        ]

    def embed_point(self, name: str, model_point: np.ndarray) -> np.ndarray:
        """Return the point of `space` for a point in the space of the model `name`."""
        point = np.full(self.space.n_dims, 0.5, np.float32)
        for index, value in enumerate(self.problem.models[name].selector.values()):
            point[index] = self.space.axes[index].dimension.encode(value)
        point[self.get_axis_indices(name)] = model_point
        return point


def _select_space(space: Space, model: Model) -> Space:
    """Return the part of `space` for `model`, with the names that its estimator takes."""

    def remove_prefix(axis: Axis) -> Axis:
        when = {name.removeprefix(model.prefix): v for name, v in axis.dimension.when.items()}
        return Axis(axis.name.removeprefix(model.prefix), replace(axis.dimension, when=when))

    axes = tuple(map(remove_prefix, space.fix_params(model.selector).axes))
    auto_sizes = tuple(
        (name.removeprefix(model.prefix), limit)
        for name, limit in space.auto_sizes
        if name.startswith(model.prefix)
    )
    return Space(axes, auto_sizes).add_prefix(model.estimator_prefix)
