"""The model that a study already has, which a resumed search must beat to replace it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jaxhpo.ensemble.blend_building import ModelsByTrial
from jaxhpo.ensemble.final_model import FALLBACKS
from jaxhpo.storage.database import MODEL_FILE, Study
from jaxhpo.storage.model_file import load_model
from jaxhpo_envs.errors import JaxhpoError

# The keys of a result that describe the search, and not the model that it saved.
_SEARCH_KEYS = (
    *("n_trials", "n_pruned", "n_failed", "n_timed_out", "n_fits", "worker_use"),
    *("stop_reason", "best_by_model", "default_valid_score", "default_test_score"),
)


@dataclass(frozen=True)
class StoredModel:
    """`result` and `search_outcome` are its stored metadata, and `models` its reusable fits."""

    result: dict[str, Any]
    search_outcome: dict[str, Any]
    models: ModelsByTrial

    @classmethod
    def load(
        cls, study: Study, extract_models: Callable[[Any, str], ModelsByTrial]
    ) -> StoredModel | None:
        """Return None if `study` has no model that the installed libraries can load.

        Args:
            extract_models: Returns `models`, given the saved estimator and its `fitted_on`.
        """
        result, search_outcome = study.get_metadata("result"), study.get_metadata("ending")
        if not (result and (study.directory / MODEL_FILE).exists()):
            return None
        try:
            estimator = load_model(study.directory).estimator
        except JaxhpoError:
            return None
        return cls(result, search_outcome, extract_models(estimator, result["fitted_on"]))

    def is_better(self, result: dict[str, Any], has_complete_trial: bool) -> bool:
        """Return whether to retain this model instead of the one that `result` describes."""
        score = self.result.get("threshold_valid_score") or self.result["valid_score"]
        is_fallback, is_new_fallback = (r["fitted_on"] in FALLBACKS for r in (self.result, result))
        # A fallback's score can be from fewer rows, so it does not compare with a full one.
        if is_fallback and not is_new_fallback:
            return False
        if is_new_fallback and not is_fallback:
            is_comparable = has_complete_trial and result["fitted_on"] == "splits"
            return not is_comparable or score >= result["valid_score"]
        is_same = json.loads(json.dumps(result["members"], default=str)) == self.result.get(
            "members"
        )
        return score > result["valid_score"] or (is_same and not is_fallback)

    def update_result(self, result: dict[str, Any]) -> dict[str, Any]:
        """Return the stored result, with the search statistics of `result`."""
        return self.result | {name: result[name] for name in _SEARCH_KEYS}
