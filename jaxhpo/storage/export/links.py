"""Inverse link functions, from a model's raw scores to its values or probabilities."""

from jaxhpo.storage.export.graph import Tensor, concatenate


def apply_sigmoid(scores: Tensor) -> Tensor:
    """ONNX Runtime's `Sigmoid` is an approximation, with a large relative error near 0."""
    return 1 / ((scores * -1).apply("Exp") + 1)


def add_complement(probability: Tensor) -> Tensor:
    """Return the probabilities of two classes from the `[rows, 1]` `probability` of the second."""
    return concatenate([1 - probability, probability])


def compute_probabilities(logits: Tensor, logit_count: int) -> Tensor:
    """Return the probabilities for `logits`, of which a single one is for the second class."""
    return logits.apply("Softmax") if logit_count > 1 else add_complement(apply_sigmoid(logits))
