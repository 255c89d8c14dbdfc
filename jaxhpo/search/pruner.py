"""The host's side of the pruner of real fits: units, padding and the compiled step."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxhpo.policies import pruning
from jaxhpo.policies.pretrained.weights import Layers
from jaxhpo_envs.evaluation.fidelity import Fidelity, get_step_resources
from jaxhpo_envs.evaluation.model_set import ModelSet
from jaxhpo_envs.evaluation.transitions import Action, ActionKind, Observation, Transition

# Searches share a compiled program if their numbers of environments and fits pad to the same.
_PADDING_MULTIPLE = 16
_MAX_LOSS = 1e30


class Pruner:
    """Runs `pruning.step`: on NumPy, as trials cannot wait for JAX, until `use_program` is called.

    Args:
        is_capped: As in `PruningInputs`.
    """

    def __init__(self, layers: Layers, models: ModelSet, env_count: int, is_capped: bool) -> None:
        resources = get_step_resources(models.steps, len(models.problem.splits[0][0]))
        self._env_count, self._fit_count = env_count, len(resources)
        resources = np.pad(resources, (0, -len(resources) % _PADDING_MULTIPLE), "edge")
        sample_count = np.int32(Fidelity(models.steps).sample_count)
        self._inputs = pruning.PruningInputs(layers, resources, sample_count, np.bool_(is_capped))
        self._state = pruning.init(len(models.factories))
        self._step: Callable[..., Any] = functools.partial(pruning.step, xp=np)
        self._program: Callable[..., Any] = self._step
        # The first complete trial's score. Losses are relative to it, as they are float32.
        self._offset: float | None = None

    def load(self, on_compile: Callable[[], None]) -> None:
        """Compile the step, or read it from the cache. Another thread may call this."""
        from jaxhpo.search import programs

        transition = Transition.create(self._env_count, self._fit_count)
        args = self._inputs, self._state, *self._convert_transition(transition, 0.0)
        program = programs.load_program(
            pruning.trace_step, (), args, programs.get_host_device(), on_compile=on_compile
        )
        self._program = lambda *args: programs.fetch_arrays(program(*args))

    def use_program(self) -> None:
        """Run the loaded program from now on. It can round differently from NumPy."""
        self._step = self._program

    def decide(self, transition: Transition, action: Action) -> None:
        """Learn from `transition`, and set in `action` the trials to prune."""
        observation, _, done, _ = transition
        if self._offset is None:
            final_scores = observation.scores[done, -1]
            self._offset = next(iter(final_scores[~np.isnan(final_scores)].tolist()), None)
        if self._offset is None or not (done | observation.needs_verdict).any():
            return
        with np.errstate(all="ignore"):
            args = self._convert_transition(transition, self._offset)
            self._state, verdicts = self._step(self._inputs, self._state, *args)
        is_pruned, action.fit_count[:], action.checkpoint_count[:], losses = (
            array[: self._env_count] for array in verdicts
        )
        action.kind[is_pruned] = ActionKind.PRUNE
        action.estimate[:] = self._offset - losses.astype(float) * _get_unit(self._offset)

    def _convert_transition(
        self, transition: Transition, offset: float
    ) -> tuple[Observation, np.ndarray]:
        """Return the padded observation, with losses in place of scores, and `done`."""
        observation = transition.observation
        scores = np.full((self._env_count, len(self._inputs.resources)), np.nan)
        scores[:, : self._fit_count] = observation.scores
        losses = (
            ((offset - values) / _get_unit(offset)).clip(-_MAX_LOSS, _MAX_LOSS).astype(np.float32)
            for values in (scores, observation.curve)
        )
        observation = observation._replace(scores=next(losses), curve=next(losses))
        arrays = [*observation, transition.done]
        if padding := -self._env_count % _PADDING_MULTIPLE:
            arrays = [
                np.concatenate([a, np.zeros((padding, *a.shape[1:]), a.dtype)]) for a in arrays
            ]
        return Observation(*arrays[:-1]), arrays[-1]


def _get_unit(offset: float) -> float:
    return abs(offset) or 1.0
