"""The `EnsembleSpec` of an equal-weight average of refits on all the rows."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxhpo.ensemble.averaging import assign_member_seeds
from jaxhpo.ensemble.decision import Decision, compute_residuals, tune_decision
from jaxhpo.ensemble.intervals import Residuals
from jaxhpo.ensemble.refits import average_refits
from jaxhpo.ensemble.validation import ValidationSet
from jaxhpo.search.run import SearchResult
from jaxhpo_envs.evaluation.fidelity import Step
from jaxhpo_envs.evaluation.problem import SPLIT, Problem
from jaxhpo_envs.evaluation.records import Trial
from jaxhpo_envs.evaluation.refitting import Refit, refit_configurations
from jaxhpo_envs.families.predictions import compute_model_outputs
from jaxhpo_envs.scoring.calibration import pad_columns
from jaxhpo_envs.scoring.thresholds import to_probabilities
from jaxhpo_envs.spaces import Params
from jaxhpo_envs.spaces.space import remove_param_prefix


@dataclass(frozen=True)
class AverageSpec:
    """`members` are configurations of `problem`'s only model, the best trial's first."""

    problem: Problem
    members: list[Params]

    @classmethod
    def from_outcome(cls, problem: Problem, search_outcome: Mapping[str, Any]) -> AverageSpec:
        return cls(problem, search_outcome["members"])

    def describe_members(self, model_name: str, prefix: str, max_members: int) -> dict[str, Any]:
        members = [remove_param_prefix(params, prefix) for params in self.members]
        weight = 1 / len(members)
        return {
            "members": [{"model": model_name, "params": p, "weight": weight} for p in members],
            "ensemble": members if max_members > 1 else None,
        }

    def choose_decision(
        self,
        result: SearchResult,
        load_predictions: Callable[[Trial], dict[int, np.ndarray]],
        stored_residuals: Residuals | None,
        cores: int,
        deadline: float,
    ) -> Decision:
        problem, best = self.problem, result.best
        # The members are refinements of the top trials, whose predictions approximate theirs.
        others = [t for t in result.trials if t.is_complete and t.parent is None and t is not best]
        others.sort(key=lambda trial: (-trial.reward, trial.number))
        trials = [best, *others[: len(self.members) - 1]]
        cached = next((artifacts for artifacts in result.retained if artifacts.trial is best), None)
        steps = sorted(cached.steps) if cached else problem.get_steps(with_samples=False)
        predictions = [load_predictions(trial) if trial.is_complete else {} for trial in trials]
        predictions[0] |= cached.predictions if cached else {}
        params = [trial.params for trial in trials]
        outputs = _compute_mean_outputs(problem, steps, params, predictions, cores, deadline)
        if outputs is None:
            return Decision.from_tuned(problem, best.decision, best.reward)
        return tune_decision(ValidationSet(problem, steps), outputs, best.reward)

    def recompute_residuals(self, cores: int) -> Residuals | None:
        problem, steps = self.problem, self.problem.get_steps(with_samples=False)
        if problem.classes is not None:
            return None
        outputs = _compute_mean_outputs(problem, steps, self.members[:1], [{}], cores, math.inf)
        return None if outputs is None else compute_residuals(ValidationSet(problem), outputs)

    def rebuild_model(self, cores: int, test_rows: Any) -> tuple[Refit, str]:
        model = self.refit_model(self.problem, cores, math.inf, test_rows)
        assert model is not None
        return model, "all"

    def refit_model(
        self, problem: Problem, cores: int, deadline: float, test_rows: Any = None
    ) -> Refit | None:
        configurations = assign_member_seeds(problem.estimator, self.members)
        refits = refit_configurations(problem, configurations, cores, deadline, test_rows)
        return average_refits(refits, test_rows) if all(refits) else None


def _compute_mean_outputs(
    problem: Problem,
    steps: Sequence[Step],
    configurations: Sequence[Params],
    predictions: Sequence[Mapping[int, np.ndarray]],
    cores: int,
    deadline: float,
) -> np.ndarray | None:
    """Return the mean validation outputs of `configurations`, fitting any `predictions` lacks.

    Returns None if one of those fits fails or does not finish by `deadline`.
    """
    completed = [dict(by_split) for by_split in predictions]
    missing = [
        (index, step.split)
        for index, by_split in enumerate(completed)
        for step in steps
        if step.split not in by_split
    ]
    if missing and steps[0].n_rows is not None:
        return None
    split_configurations = [configurations[index] | {SPLIT: split} for index, split in missing]
    fits = refit_configurations(problem, split_configurations, cores, deadline)
    for (index, split), fit in zip(missing, fits, strict=True):
        if not isinstance(fit, Refit):
            return None
        outputs = compute_model_outputs(fit.model, problem.X.iloc[problem.splits[split][1]])
        (name,) = outputs.keys() & {"chances", "margins", "values"}
        completed[index][split] = outputs[name]
    step_means = []
    for step in steps:
        mean = np.mean([by_split[step.split] for by_split in completed], axis=0)
        if problem.classes is not None:
            mean = pad_columns(
                to_probabilities(mean), problem.y[problem.get_rows(step)[0]], problem.classes
            )
        step_means.append(mean)
    return np.concatenate(step_means)
