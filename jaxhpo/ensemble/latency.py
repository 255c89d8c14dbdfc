"""Bounding the time that a final model takes to predict one row."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from jaxhpo.ensemble.average_spec import AverageSpec
from jaxhpo.ensemble.averaging import Averaged
from jaxhpo.ensemble.blend import Blend
from jaxhpo.ensemble.blend_building import ModelsByTrial
from jaxhpo.ensemble.final_model import FinalModel
from jaxhpo.ensemble.refits import average_fold_models
from jaxhpo.search.config import SearchConfig
from jaxhpo_envs.evaluation.model_cache import TrialArtifacts
from jaxhpo_envs.evaluation.problem import SPLIT, Problem
from jaxhpo_envs.evaluation.refitting import Refit, refit_configurations

# The time to open and measure one fold model.
MEASUREMENT_SECONDS = 0.04
# Timings vary, so a model is chosen to take this fraction of the limit.
_TARGET_FRACTION = 0.9
# The minimum time of a fold model, as a difference of two timings can be negative.
_MIN_MODEL_MS = 0.01


@dataclass(frozen=True)
class LatencyLimit:
    """The user's `max_predict_ms`.

    Attributes:
        measure_ms: Returns the time from a raw row to an estimator's prediction for it. For None,
            it returns the time to parse the row.
    """

    max_ms: float
    measure_ms: Callable[[Any], float]

    @property
    def target_ms(self) -> float:
        return _TARGET_FRACTION * self.max_ms


def measure_fold_models(
    limit: LatencyLimit,
    problem: Problem,
    config: SearchConfig,
    trials: Mapping[int, TrialArtifacts],
    stored_models: ModelsByTrial,
) -> tuple[dict[int, float], float]:
    """Return by trial number the milliseconds of one fold model, and the total that is allowed.

    A trial whose model is neither cached nor stored is fitted again. It is left out if that fails
    or misses the deadline of `config`.
    """
    total_ms = {}
    for number, artifacts in trials.items():
        if models := stored_models.get(number) or artifacts.load_models(1):
            total_ms[number] = limit.measure_ms(next(iter(models.values())))
    missing = [artifacts for number, artifacts in trials.items() if number not in total_ms]
    configurations = [m.trial.params | {SPLIT: m.steps[0].split} for m in missing]
    fits = refit_configurations(problem, configurations, config.refit_cores, config.deadline)
    for artifacts, fit in zip(missing, fits, strict=True):
        if isinstance(fit, Refit):
            total_ms[artifacts.trial.number] = limit.measure_ms(fit.model)
    parse_ms = limit.measure_ms(None)
    model_ms = {number: max(ms - parse_ms, _MIN_MODEL_MS) for number, ms in total_ms.items()}
    return model_ms, max(limit.target_ms - parse_ms, min(model_ms.values(), default=math.inf))


def drop_fold_models(limit: LatencyLimit, blend: Blend, model_ms: Mapping[int, float]) -> Blend:
    """Return `blend` with as many fold models as meet `limit`, and at least one for each member.

    `model_ms` has the time of one fold model, by trial number.
    """
    members = blend.plan["members"]
    costs = [model_ms.get(member["number"], _MIN_MODEL_MS) for member in members]
    models = [
        dict(zip(member["model_splits"], estimators, strict=True))
        for member, estimators in zip(members, blend.estimators, strict=True)
    ]

    def get_savings_per_variance(index: int) -> float:
        """Without one of its n models, a member adds weight² / (n (n - 1)) more variance."""
        count = len(models[index])
        return costs[index] * count * (count - 1) / members[index]["weight"] ** 2

    def can_drop() -> bool:
        return any(len(by_split) > 1 for by_split in models)

    while can_drop() and (excess_ms := limit.measure_ms(blend) - limit.target_ms) > 0:
        while can_drop() and excess_ms > 0:
            index = max(range(len(members)), key=get_savings_per_variance)
            # Members that retain different splits have seen more rows between them.
            split_counts = Counter(split for by_split in models for split in by_split)
            del models[index][max(reversed(models[index]), key=split_counts.__getitem__)]
            excess_ms -= costs[index]
        pairs = zip(members, models, strict=True)
        members = [member | {"model_splits": list(by_split)} for member, by_split in pairs]
        blend = Blend([list(m.values()) for m in models], blend.plan | {"members": members})
    return blend


def choose_blend_within_limit(
    limit: LatencyLimit,
    build: Callable[[float], FinalModel],
    model_ms: Mapping[int, float],
    max_ms: float,
) -> FinalModel:
    """Return `build(max_ms)`, built again with a lower argument while it exceeds `limit`.

    That argument bounds the sum of the members' `model_ms`, which only estimates the blend's time.
    """
    min_ms = min(model_ms.values(), default=0.0)
    while True:
        final = build(max_ms)
        blend = final.refit.model
        member_ms = sum(model_ms.get(member["number"], 0.0) for member in blend.plan["members"])
        if member_ms <= min_ms or (blend_ms := limit.measure_ms(blend)) <= limit.target_ms:
            return final
        max_ms = max(min(member_ms, max_ms) - (blend_ms - limit.target_ms), min_ms)


def choose_refit_within_limit(
    limit: LatencyLimit, final: FinalModel, problem: Problem, config: SearchConfig, test_rows: Any
) -> FinalModel:
    """Return the best of `final` and its alternatives that meets `limit`, or else the quickest."""
    quickest, min_ms = final, math.inf
    for option in _generate_refits(final, problem, config, test_rows):
        if (ms := limit.measure_ms(option.refit.model)) <= limit.target_ms:
            return option
        if ms < min_ms:
            quickest, min_ms = option, ms
    return quickest


def _generate_refits(
    final: FinalModel, problem: Problem, config: SearchConfig, test_rows: Any
) -> Iterator[FinalModel]:
    """Yield `final`, then averages of fewer of its models, and then refits of other trials.

    Those are the trials that were quicker to fit than every better one, from the best down.
    """
    yield final
    result, model = final.result, final.refit.model
    for count in range(len(model.estimators) - 1, 0, -1) if isinstance(model, Averaged) else ():
        members = result.members[:count]
        yield replace(
            final,
            refit=average_fold_models(list(model.estimators[:count]), test_rows),
            result=replace(result, members=members),
            spec=AverageSpec(problem, members),
        )
    if final.fitted_on != "all":
        return
    min_seconds = fmean(split.fit_seconds for split in result.best.splits)
    for trial in sorted((t for t in result.trials if t.is_complete), key=lambda t: -t.reward):
        if (seconds := fmean(split.fit_seconds for split in trial.splits)) >= min_seconds:
            continue
        min_seconds, spec = seconds, AverageSpec(problem, [trial.params])
        refit = spec.refit_model(problem, config.refit_cores, config.refit_deadline, test_rows)
        if refit is None:
            return
        trial_result = replace(result, best=trial, members=spec.members)
        yield replace(final, refit=refit, result=trial_result, spec=spec)
