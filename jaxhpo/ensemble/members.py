"""A trial as a member of a blend: its description in a plan, and its validation outputs."""

from collections.abc import Mapping

import numpy as np

from jaxhpo.ensemble.blend import PlanMember
from jaxhpo.ensemble.validation import ValidationSet
from jaxhpo_envs.evaluation.problem import MODEL
from jaxhpo_envs.evaluation.records import Trial
from jaxhpo_envs.scoring.calibration import (
    apply_calibration,
    compute_logit_features,
    fit_calibration,
    pad_columns,
)


def describe_member(
    validation: ValidationSet,
    trial: Trial,
    predictions: Mapping[int, np.ndarray],
    calibrates: bool = True,
) -> tuple[PlanMember, np.ndarray]:
    """Return the plan entry of `trial`, without a weight, and its outputs in `validation`.

    Args:
        predictions: The trial's predictions, by split.
        calibrates: Also calibrate probabilities. Margins always are.
    """
    problem = validation.problem.get_model(trial.params).problem
    member: PlanMember = {
        "number": trial.number,
        "model": trial.params[MODEL],
        "params": trial.params,
    }
    if (classes := problem.classes) is None:
        return member, validation.concatenate(predictions)
    outputs = [predictions[step.split] for step in validation.steps]
    labels = [np.asarray(problem.y)[train] for train, _ in validation.splits]
    member |= {"margins": problem.gives_margins, "calibration": None}
    if not (calibrates or problem.gives_margins):
        padded = [pad_columns(*pair, classes) for pair in zip(outputs, labels, strict=True)]
        return member, np.concatenate(padded)
    evidence_by_step = []
    for output, y in zip(outputs, labels, strict=True):
        seen = classes if max(output[0].size, 2) == len(classes) else np.unique(y)
        columns = np.searchsorted(classes, seen)
        evidence_by_step.append(
            compute_logit_features(output, problem.gives_margins, columns, len(classes))
        )
    parts = [np.concatenate(arrays) for arrays in zip(*evidence_by_step, strict=True)]
    priors = validation.problem.class_priors
    coefficients = fit_calibration(parts, priors, validation.class_indices, validation.weights)
    return member | {"calibration": coefficients}, apply_calibration(parts, priors, coefficients)
