"""Averages and blends of pipelines as nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxhpo.ensemble.averaging import Averaged
from jaxhpo.ensemble.blend import Blend, Plan, PlanMember
from jaxhpo.storage.export.columns import Columns
from jaxhpo.storage.export.graph import Tensor, compute_weighted_sum, concatenate
from jaxhpo.storage.export.pipelines import add_pipeline
from jaxhpo_envs.scoring.calibration import MIN_PROBABILITY, pad_columns


def list_pipelines(estimator: Any) -> list[tuple[str, Any]]:
    """Return each fitted pipeline of `estimator`, after its member's name for error messages."""
    if isinstance(estimator, Blend):
        members = zip(estimator.plan["members"], estimator.estimators, strict=True)
        return [
            (f"member {number} ({member['model']})", pipeline)
            for number, (member, pipelines) in enumerate(members, 1)
            for pipeline in pipelines
        ]
    if isinstance(estimator, Averaged):
        return [(f"member {number}", model) for number, model in enumerate(estimator.estimators, 1)]
    return [("the model", estimator)]


def add_ensemble(columns: Columns, estimator: Any) -> Tensor:
    """Return the probabilities, margins or values of a blend, an average or a single pipeline."""
    if isinstance(estimator, Blend):
        return _add_blend(columns, estimator)
    return _compute_mean([add_pipeline(columns, model) for _, model in list_pipelines(estimator)])


def shrink(outputs: Tensor, constant: Any, weight: float) -> Tensor:
    return outputs * (1 - weight) + weight * np.asarray(constant) if weight else outputs


def pad_probabilities(probabilities: Tensor, labels: np.ndarray, classes: np.ndarray) -> Tensor:
    """Return the `probabilities` of `labels` with a column for each of `classes`."""
    if len(labels) == len(classes):
        return probabilities
    return probabilities @ pad_columns(np.eye(len(labels)), labels, classes)


def _compute_mean(outputs: Sequence[Tensor], weights: Sequence[float] | None = None) -> Tensor:
    weights = weights or [1] * len(outputs)
    total = compute_weighted_sum(outputs, weights)
    return total if sum(weights) == 1 else total / sum(weights)


def _add_blend(columns: Columns, blend: Blend) -> Tensor:
    plan = blend.plan
    constant = plan["centre"] if plan["classes"] is None else plan["shares"]
    if not blend.estimators:
        return columns.repeat_row(constant)
    outputs = [
        _compute_mean([_add_member_model(columns, blend, member, model) for model in models])
        for member, models in zip(plan["members"], blend.estimators, strict=True)
    ]
    if "range" in plan:
        outputs = _clamp_values(plan, outputs)
    mean = _compute_mean(outputs, [member["weight"] for member in plan["members"]])
    if "range" in plan:
        mean = (mean - plan["centre"]) * plan["slope"] + plan["centre"]
    elif plan["classes"] is not None:
        if plan["calibration"] is not None:
            mean = _calibrate([_compute_log(mean)], plan["shares"], plan["calibration"])
        mean /= mean.reduce("Sum")
    return shrink(mean, constant, plan.get("shrinkage", 0.0))


def _clamp_values(plan: Plan, outputs: list[Tensor]) -> list[Tensor]:
    """For model format 3: clamp each member to within its `reach` of the tree models' mean."""
    pairs = list(zip(plan["members"], outputs, strict=True))
    if not (trees := [(member, output) for member, output in pairs if member["is_bounded"]]):
        return outputs
    anchor = _compute_mean(
        [output for _, output in trees], [member["weight"] for member, _ in trees]
    )
    return [
        output
        if member["is_bounded"]
        else output.maximum(anchor - member["reach"]).minimum(anchor + member["reach"])
        for member, output in pairs
    ]


def _add_member_model(columns: Columns, blend: Blend, member: PlanMember, model: Any) -> Tensor:
    outputs, plan = add_pipeline(columns, model), blend.plan
    if plan["classes"] is None:
        return outputs.clip(*plan["range"]) if "range" in plan else outputs
    if member["calibration"] is None:
        return pad_probabilities(outputs, model.classes_, blend.classes_)
    seen_count = len(model.classes_)
    parts = _split_margins(outputs, seen_count) if member["margins"] else [_compute_log(outputs)]
    if seen_count < len(blend.classes_):
        indices = np.full(len(blend.classes_), seen_count)
        indices[np.searchsorted(blend.classes_, model.classes_)] = range(seen_count)
        parts = [concatenate([x, x.reduce("Min") - 5]).select_columns(indices) for x in parts]
    return _calibrate(parts, plan["shares"], member["calibration"])


def _compute_log(probabilities: Tensor) -> Tensor:
    return probabilities.astype(np.float32).maximum(MIN_PROBABILITY).apply("Log")


def _split_margins(margins: Tensor, class_count: int) -> list[Tensor]:
    """Return `compute_logit_features` of the `margins` of an SVC with `class_count` classes."""
    margins = margins.astype(np.float32)
    if class_count == 2:
        return [margins * [-1, 1], margins * [0, 0]]
    votes = margins.apply("Round")
    squashed = ((margins - votes) * 3).clip(-0.999, 0.999)
    return [squashed / (1 - squashed.apply("Abs")) / class_count, votes - votes.reduce("Max")]


def _calibrate(parts: list[Tensor], priors: Sequence[float], coefficients: list[float]) -> Tensor:
    *weights, prior_weight = coefficients
    logits = compute_weighted_sum(parts, weights) + prior_weight * np.log(priors)
    return logits.apply("Softmax").astype(np.float64)
