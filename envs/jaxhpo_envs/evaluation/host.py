"""The host's side of the environments' step. It uses only NumPy and never raises."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxhpo_envs.evaluation.engine import Engine
from jaxhpo_envs.evaluation.fidelity import IterationRule
from jaxhpo_envs.evaluation.iterations import REPORT_INTERVAL_SECONDS
from jaxhpo_envs.evaluation.open_trial import OpenTrial, Progress, Pruning
from jaxhpo_envs.evaluation.records import Trial
from jaxhpo_envs.evaluation.transitions import MAX_CHECKPOINTS, Action, ActionKind, Transition


class TrialHost:
    """Applies the actions of `env_count` environments to `engine`, and observes their trials.

    Workers never wait for an action. In seeded order a pruned trial is only suspended until its
    turn to end, and is judged again after each trial that ends before it.

    Args:
        should_return: Makes a step return without any new checkpoint, after `Engine.notify`.
    """

    def __init__(
        self, engine: Engine, env_count: int, should_return: Callable[[], bool] = lambda: False
    ) -> None:
        self._engine, self._should_return = engine, should_return
        self._model_indices = {name: index for index, name in enumerate(engine.problem.models)}
        self._observation = Transition.create(env_count, len(engine.models.steps)).observation
        self._observed: dict[OpenTrial, Progress] = {}

    def step(self, action: Action) -> Transition:
        """Return once a trial has ended, or has a checkpoint that needs a verdict."""
        engine, env_count = self._engine, len(action.kind)
        reward, done = np.zeros(env_count), np.zeros(env_count, bool)
        try:
            with engine.condition:
                if not engine.is_halted:
                    self._apply_action(action)
                engine.wait_until(self._has_transition)
                self._observation.needs_verdict[:] = False
                for trial, outcome in engine.end_trials():
                    # A trial of an earlier run can have had other steps.
                    path = outcome.path[-len(trial.steps) :]
                    if outcome.is_complete != (len(path) == len(trial.steps)):
                        path = trial.path if outcome.is_complete else ()
                    self._observe(trial, path, outcome.curve)
                    del self._observed[trial]
                    self._observation.relative_work[trial.slot] = self._get_relative_work(
                        trial, outcome
                    )
                    reward[trial.slot], done[trial.slot] = outcome.reward, True
                judges_again = engine.scheduler.is_seeded and done.any()
                for trial in engine.scheduler.env_trials:
                    if judges_again or self._observed.get(trial) != trial.progress:
                        self._observe(trial, trial.path, trial.curve)
                        self._request_verdict(trial)
        except BaseException as error:
            engine.error = error
        return Transition(self._observation, reward, done, np.full(env_count, engine.is_halted))

    def _apply_action(self, action: Action) -> None:
        trials = {trial.slot: trial for trial in self._engine.scheduler.env_trials}
        for slot, trial in trials.items():
            trial.judged = self._observed[trial]
            fit_count = min(max(int(action.fit_count[slot]), 0), len(trial.path))
            if action.kind[slot] == ActionKind.PRUNE and fit_count < len(trial.steps):
                estimate, checkpoint_count = action.estimate[slot], action.checkpoint_count[slot]
                trial.pruning = Pruning(fit_count, float(estimate), int(checkpoint_count))
                if checkpoint_count:
                    self._engine.cancel_unused_fits(trial)
            elif self._observation.needs_verdict[slot]:
                trial.pruning = None
        for slot in np.flatnonzero(action.kind == ActionKind.START).tolist():
            if slot not in trials:
                self._engine.submit_point(action.point[slot], slot)
        self._engine.notify()

    def _has_transition(self) -> bool:
        scheduler = self._engine.scheduler
        trials = scheduler.env_trials
        if self._should_return() or not trials or scheduler.get_ending_trials():
            return True
        return any(map(scheduler.awaits_verdict, trials))

    def _get_relative_work(self, trial: OpenTrial, outcome: Trial) -> float:
        if trial.spec.fidelity.rule is IterationRule.FIXED:
            return 1.0
        return self._engine.models.create_spec(outcome.params).work / trial.spec.work

    def _observe(
        self, trial: OpenTrial, scores: Sequence[float], curve: Sequence[tuple[int, float]]
    ) -> None:
        observation, slot, curve = self._observation, trial.slot, curve[:MAX_CHECKPOINTS]
        observation.model_index[slot] = self._model_indices[trial.spec.model]
        observation.max_iterations[slot] = trial.spec.fidelity.fixed_iterations or np.nan
        observation.work[slot] = trial.work
        rows = observation.scores[slot], observation.iterations[slot], observation.curve[slot]
        for row, values in zip(rows, (scores, *np.reshape(curve, (-1, 2)).T), strict=True):
            row[: len(values)], row[len(values) :] = values, np.nan
        self._observed[trial] = trial.progress

    def _request_verdict(self, trial: OpenTrial) -> None:
        """In seeded order a verdict must not depend on how far the workers have run ahead."""
        observation, slot = self._observation, trial.slot
        if self._engine.scheduler.is_seeded:
            min_counts, can_cancel = (0, 0), trial.work > 2 * REPORT_INTERVAL_SECONDS
        else:
            min_counts = len(trial.path), len(trial.curve)
            can_cancel = len(trial.fits) == trial.spec.fidelity.sample_count
        observation.needs_verdict[slot] = bool(trial.path or (trial.curve and can_cancel))
        observation.min_fit_count[slot] = min_counts[0]
        observation.min_checkpoint_count[slot] = (
            min_counts[1] if can_cancel else MAX_CHECKPOINTS + 1
        )
