"""Combining the refits or the fold models of several members into one model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxhpo.ensemble.averaging import Averaged
from jaxhpo_envs.evaluation.refitting import Refit, compute_timed_outputs


def check_refits(refits: Sequence[Refit | Exception | None]) -> list[Refit | None]:
    """Raise the first error in `refits`, or return them. None marks one that timed out."""
    checked = []
    for fit in refits:
        if isinstance(fit, Exception):
            raise fit
        checked.append(fit)
    return checked


def average_refits(refits: Sequence[Refit | Exception | None], test_rows: Any) -> Refit | None:
    """Return the average of the finished `refits`, or None if there are none."""
    finished = [fit for fit in check_refits(refits) if fit]
    if len(finished) <= 1:
        return next(iter(finished), None)
    model = Averaged([fit.model for fit in finished])
    outputs = {} if test_rows is None else _average_outputs(model, [f.outputs for f in finished])
    warnings = [warning for fit in finished for warning in fit.warnings]
    return Refit(model, outputs, warnings, sum(fit.predict_seconds for fit in finished))


def average_fold_models(models: list[Any], test_rows: Any) -> Refit:
    """Return the average of `models`, with its outputs for `test_rows`."""
    first, *others = models
    # A fold that lacked a class has fewer columns of probabilities.
    classes = getattr(first, "classes_", ())
    others = [model for model in others if np.array_equal(getattr(model, "classes_", ()), classes)]
    return compute_timed_outputs(Averaged([first, *others]) if others else first, test_rows)


def _average_outputs(
    model: Averaged, member_outputs: list[dict[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    """Return the outputs of `model` from `member_outputs`, without predicting again."""
    means: dict[str, Any] = {
        name: sum(outputs[name] for outputs in member_outputs) / len(member_outputs)
        for name in member_outputs[0].keys() - {"classes", "labels"}
    }
    if "margins" in means:
        means["labels"] = model.convert_margins_to_labels(means["margins"])
    return member_outputs[0] | means
