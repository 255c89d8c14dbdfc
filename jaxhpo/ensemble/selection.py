"""Selecting a blend from the trials' validation predictions, which costs no fit.

Every plan is scored by the functions that a `Blend` predicts with, and the best trial alone and a
constant compete too. So the selected plan never validates worse than either.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxhpo.ensemble.blend import Plan, PlanMember, combine_outputs, compute_weighted_mean, shrink
from jaxhpo.ensemble.decision import Decision
from jaxhpo.ensemble.greedy import SmoothLoss, select_weights
from jaxhpo.ensemble.members import describe_member
from jaxhpo.ensemble.validation import ValidationSet, fit_constant
from jaxhpo.ensemble.weighting import CHANCE_GAIN, weigh_outputs
from jaxhpo_envs.evaluation.model_cache import TrialArtifacts
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.evaluation.records import Trial
from jaxhpo_envs.scoring.calibration import compute_logit_features, fit_calibration

# The user's metric is noisier and slower than a smooth loss, so it chooses among fewer trials.
_METRIC_ROUNDS, _METRIC_TRIALS = 5, 3
_SHRINKAGE_COUNT = 6


class MemberCandidate(NamedTuple):
    """A trial, with the seconds to test and save its models and to fit those that are missing.

    `predict_ms` is the time that one of its models takes for a row, or 0 if that is not limited.
    """

    artifacts: TrialArtifacts
    finalization_seconds: float = 0.0
    fit_seconds: float = 0.0
    predict_ms: float = 0.0


class _Limits(NamedTuple):
    """The arguments of `select_weights` that bound a blend."""

    max_members: int
    costs: np.ndarray
    max_cost: tuple[float, float]


class Selection(NamedTuple):
    """A plan with its outputs in `validation`, and its score on each step of that.

    Attributes:
        best_trial: The best on those steps, unless they are all the splits.
    """

    plan: Plan
    validation: ValidationSet
    outputs: np.ndarray
    split_scores: Sequence[float]
    best_trial: Trial | None = None

    @property
    def score(self) -> float:
        """NaN for a scorer that needs a real model."""
        return float(np.mean(self.split_scores))


def select_blend(
    problem: Problem,
    candidates: Sequence[MemberCandidate],
    max_members: int,
    seconds: float = math.inf,
    predict_ms: float = math.inf,
) -> Selection:
    """Return the best plan whose members take at most `seconds`, and `predict_ms` for a row.

    A trial that has only its first splits counts too. The plan is scored on the splits that at
    least half of its weight has finished.
    """
    candidates = [c for c in candidates if c.predict_ms <= predict_ms]
    min_seconds = min(candidate.finalization_seconds for candidate in candidates)
    candidates = [c for c in candidates if c.finalization_seconds <= max(seconds, min_seconds)]
    # A sample of the rows counts only where there is nothing larger.
    row_counts = [c.artifacts.steps[0].n_rows or math.inf for c in candidates]
    candidates = [c for c, n in zip(candidates, row_counts, strict=True) if n == max(row_counts)]
    candidates.sort(key=lambda c: (len(c.artifacts.steps), c.artifacts.trial.reward), reverse=True)
    trials = [candidate.artifacts for candidate in candidates]
    all_steps = sorted(trials[0].steps)
    get_validation = functools.cache(lambda count: ValidationSet(problem, all_steps[:count]))
    members, outputs = zip(
        *(_describe_candidate(get_validation(len(t.steps)), t, calibrates=True) for t in trials),
        strict=True,
    )
    costs = np.array([(c.finalization_seconds + c.fit_seconds, c.predict_ms) for c in candidates])
    # The best trial is allowed even if its models must be fitted again.
    limits = _Limits(max_members, costs, (max(seconds, costs[0, 0]), predict_ms))
    loss = SmoothLoss(get_validation(len(all_steps)))
    weights, padded = weigh_outputs(loss, outputs, *limits, removes_weak_members=True)
    split_counts = [len(trial.steps) for trial in trials]
    split_count = -int(
        np.quantile(np.negative(split_counts), 0.5, weights=weights, method="inverted_cdf")
    )
    validation = get_validation(split_count)
    padded = [output[: len(validation.y)] for output in padded]
    best = _select_plan(validation, trials, members, padded, weights, limits)
    # As for a pruned trial, the gain on the common splits estimates that on all of them.
    score, reward = best.score, trials[0].trial.reward
    if split_count < len(problem.splits) and all_steps[0].n_rows is None:
        score = min(score + reward - _get_reward(trials[0], split_count), max(score, reward))
        best = best._replace(best_trial=trials[_rank_trials(trials, split_count)[0]].trial)
    return best._replace(plan=best.plan | {"score": None if math.isnan(score) else float(score)})


def select_constant(validation: ValidationSet) -> Selection:
    """Return the plan with no members, which predicts the same for every row."""
    selection = _evaluate_members(validation, [], [])
    score = None if math.isnan(selection.score) else selection.score
    return selection._replace(plan=selection.plan | {"score": score})


def _select_plan(
    validation: ValidationSet,
    trials: Sequence[TrialArtifacts],
    members: Sequence[PlanMember],
    outputs: Sequence[np.ndarray],
    weights: np.ndarray,
    limits: _Limits,
) -> Selection:
    """Return the plan of `weights`, unless the user's metric prefers another."""
    problem, loss, split_count = validation.problem, SmoothLoss(validation), len(validation.steps)
    max_members, costs, max_cost = limits
    ranking = _rank_trials(trials, split_count)
    best_reward = _get_reward(trials[ranking[0]], split_count)

    def evaluate_weights(weights: np.ndarray) -> Selection:
        order = [index for index in np.argsort(-weights, kind="stable") if weights[index]]
        selected = [members[index] | {"weight": float(weights[index])} for index in order]
        return _evaluate_members(
            validation, selected, [outputs[index] for index in order], calibrates=True
        )

    best = evaluate_weights(weights if max_members > 1 else np.eye(len(trials))[ranking[0]])
    member, output = _describe_candidate(validation, trials[ranking[0]], calibrates=False)
    best_trial = _evaluate_members(validation, [member | {"weight": 1.0}], [output])
    # A scorer that inspects the model, or predicts other rows, cannot judge predictions alone.
    if not (problem.scores_predictions or np.isclose(best_trial.score, best_reward, 1e-4)):
        return best._replace(split_scores=[math.nan] * len(validation.steps))
    if max_members > 1 and not loss.is_metric:
        indices = np.unique([*np.flatnonzero(weights), *ranking[:_METRIC_TRIALS]])
        weights = np.zeros(len(trials))
        weights[indices] = select_weights(
            np.stack([outputs[index] for index in indices]),
            lambda blends: np.array(list(map(validation.estimate_score, blends))),
            max_members,
            costs[indices],
            max_cost,
            _METRIC_ROUNDS,
        )
        other = evaluate_weights(weights)
        best = other if validation.is_gain(other.score, best.score) else best
    alternative = best_trial
    if validation.constant_score > best_trial.score:
        alternative = _evaluate_members(validation, [], [])
    options = _generate_shrunk_selections(best, loss)
    return next((option for option in options if not option.score < alternative.score), alternative)


def _generate_shrunk_selections(selection: Selection, loss: SmoothLoss) -> Iterator[Selection]:
    """Yield the blend mixed with a constant: first by as much as chance explains its gain over
    one, then by less, and last not at all.
    """
    plan, validation, outputs, *_ = selection
    gain = loss.compute_log_likelihood_gain(outputs, validation.constant_outputs)
    max_weight = (CHANCE_GAIN / max(gain, CHANCE_GAIN)) ** 2
    for weight in np.linspace(max_weight, 0, _SHRINKAGE_COUNT).round(2).tolist():
        shrunk = shrink(outputs, validation.constant_outputs, weight)
        yield _score_plan(plan | {"shrinkage": weight}, validation, shrunk)


def _describe_candidate(
    validation: ValidationSet, artifacts: TrialArtifacts, calibrates: bool
) -> tuple[PlanMember, np.ndarray]:
    member, outputs = describe_member(
        validation, artifacts.trial, artifacts.predictions, calibrates
    )
    if not artifacts.trial.is_complete:
        member["splits"] = sorted(step.split for step in artifacts.steps)
    return member, outputs


def _rank_trials(trials: Sequence[TrialArtifacts], split_count: int) -> list[int]:
    """Return the indices of the `trials` that have the first `split_count` splits, best first."""
    indices = [index for index, trial in enumerate(trials) if len(trial.steps) >= split_count]
    return sorted(indices, key=lambda index: -_get_reward(trials[index], split_count))


def _get_reward(artifacts: TrialArtifacts, split_count: int) -> float:
    measurements = artifacts.trial.splits[:split_count]
    return (
        float(np.mean([m.value for m in measurements])) if measurements else artifacts.trial.reward
    )


def _evaluate_members(
    validation: ValidationSet,
    members: list[PlanMember],
    outputs: Sequence[np.ndarray],
    calibrates: bool = False,
) -> Selection:
    """Complete the plan of `members`, and score it as a `Blend` would predict."""
    problem, classes = validation.problem, validation.problem.classes
    plan: Plan = {"members": members, "classes": None if classes is None else classes.tolist()}
    if classes is not None:
        plan |= {"shares": problem.class_priors.tolist(), "calibration": None}
        if calibrates:
            mean = compute_weighted_mean(members, outputs)
            parts = compute_logit_features(mean, False, np.arange(len(classes)), len(classes))
            rows = validation.class_indices, validation.weights
            plan["calibration"] = fit_calibration(parts, plan["shares"], *rows)
    else:
        plan["centre"] = fit_constant(problem, problem.refit_rows)
    blended = combine_outputs(plan, outputs) if members else validation.constant_outputs
    return _score_plan(plan, validation, blended)


def _score_plan(plan: Plan, validation: ValidationSet, outputs: np.ndarray) -> Selection:
    """Tune the decision of `plan` on its `outputs`, and score it."""
    problem, classes = validation.problem, validation.problem.classes
    tuned_value, split_scores = validation.score_splits(outputs)
    decision = Decision.from_tuned(problem, tuned_value)
    if decision.threshold is not None:
        plan["positive"] = problem.scoring.get_positive_index(classes)
        plan["threshold"] = decision.threshold
    elif classes is not None:
        plan["tilt"] = decision.prior_exponent
    return Selection(plan, validation, outputs, split_scores)
