"""Labels from probabilities: by a threshold for two classes, and by the class priors for more."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import expit

DEFAULT_THRESHOLD = 0.5

Outputs = Mapping[str, np.ndarray]


def to_probabilities(output: np.ndarray) -> np.ndarray:
    """Return `output` if it is `[rows, 2]` probabilities, or else the logistic of its margins."""
    return output if output.ndim == 2 else expit(np.column_stack([-output, output]), dtype=float)


def predict_class_indices(probabilities: np.ndarray, positive: int, threshold: float) -> np.ndarray:
    """Return `positive` where that column of `probabilities` is at least `threshold`.

    Other rows get the other index. At `threshold=0.5` a tie gives index 0, as `argmax` does.
    """
    if threshold == DEFAULT_THRESHOLD:
        return probabilities.argmax(axis=1)
    return np.where(probabilities[:, positive] >= threshold, positive, 1 - positive)


def predict_with_prior_exponent(
    probabilities: np.ndarray, priors: Any, exponent: float
) -> np.ndarray:
    """Return class indices. An `exponent` of 1 treats all classes as equally common."""
    return (probabilities / np.asarray(priors) ** exponent).argmax(axis=1)


def apply_threshold(outputs: Outputs, positive: int | None, threshold: float | None) -> Outputs:
    """Return `outputs` with labels at `threshold`, if it is set and there are two classes."""
    if positive is None or threshold is None or len(outputs["classes"]) != 2:
        return outputs
    probabilities = to_probabilities(outputs["chances" if "chances" in outputs else "margins"])
    indices = predict_class_indices(probabilities, positive, threshold)
    return {**outputs, "labels": outputs["classes"][indices]}
