"""Post-processing of one family's outputs: shrinkage, and a class prior exponent."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxhpo.ensemble.blend import shrink
from jaxhpo_envs.scoring.thresholds import Outputs, predict_with_prior_exponent


@dataclass(frozen=True)
class Adjustment:
    """Model files store the fields as JSON.

    Attributes:
        constant: The prediction that ignores the features: a value, or each class's prior.
        shrinkage: The weight of `constant` in the outputs, from 0 to 1.
        prior_exponent: Labels of more than two classes follow probability / prior ** exponent.
    """

    constant: Any
    shrinkage: float = 0.0
    prior_exponent: float = 0.0

    def get_class_priors(self, classes: np.ndarray) -> np.ndarray:
        """Return the priors of the class indices `classes`, normalized to a sum of 1."""
        priors = np.asarray(self.constant)[classes]
        return priors / priors.sum()

    def apply(self, outputs: Outputs) -> Outputs:
        """Return the adjusted `outputs`, in the format of `compute_model_outputs`."""
        if "values" in outputs:
            return {"values": shrink(outputs["values"], self.constant, self.shrinkage)}
        classes = outputs["classes"]
        priors = self.get_class_priors(classes)
        if "chances" in outputs:
            probabilities = shrink(outputs["chances"], priors, self.shrinkage)
            indices = predict_with_prior_exponent(probabilities, priors, self.prior_exponent)
            return {"classes": classes, "chances": probabilities, "labels": classes[indices]}
        if not self.shrinkage:
            return outputs
        # Margins have no scale in common with the priors, so the constant replaces them.
        margins = np.zeros_like(outputs["margins"])
        margins += priors if margins.ndim > 1 else np.log(priors[1] / priors[0])
        labels = np.full(len(margins), classes[priors.argmax()])
        return {"classes": classes, "margins": margins, "labels": labels}
