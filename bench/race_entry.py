"""What a contestant of race.py is given. Imports are inside the methods, as they are timed."""

import os
import time
from dataclasses import dataclass, replace
from typing import Any

CORE_COUNT = (
    len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
)

# Name: low, high, log scale; or a list of choices. For scikit-learn's searches, which cannot stop
# boosting early and so need ranges of their own. Optuna gets jaxhpo's.
RANDOM_SEARCH_SPACES: dict[str, dict[str, Any]] = {
    "xgboost": {
        "learning_rate": (0.01, 0.3, True),
        "max_depth": (2, 12, False),
        "min_child_weight": (0.1, 30.0, True),
        "subsample": (0.5, 1.0, False),
        "colsample_bytree": (0.3, 1.0, False),
        "reg_lambda": (0.01, 30.0, True),
        "reg_alpha": (0.001, 10.0, True),
    },
    "random_forest": {
        "n_estimators": (100, 500, True),
        "max_features": (0.05, 1.0, True),
        "min_samples_leaf": (1, 32, True),
        "bootstrap": [True, False],
        "criterion": ["gini", "entropy"],
    },
    "svc": {"C": (0.03, 1000.0, True), "gamma": (1e-4, 3.0, True), "epsilon": (0.01, 0.5, True)},
}


@dataclass(frozen=True)
class Entry:
    """A contestant's training data. `deadline` is a `time.time`, set by another process."""

    model: str
    task: str
    X: Any
    y: Any
    deadline: float
    seed: int

    @property
    def metric(self) -> str:
        if self.task == "regression":
            return "neg_root_mean_squared_error"
        return "accuracy" if self.model == "svc" else "neg_log_loss"

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - time.time(), 0.1)

    @property
    def space(self) -> dict[str, Any]:
        unused = "criterion" if self.task == "regression" else "epsilon"
        return {
            name: spec for name, spec in RANDOM_SEARCH_SPACES[self.model].items() if name != unused
        }

    def create_pipeline(self) -> Any:
        """Return the estimator after jaxhpo's preprocessing, for a peer."""
        from jaxhpo_envs.families import get_family
        from jaxhpo_envs.families.pipeline import build_pipeline

        return build_pipeline(get_family(self.model), self.task, self.seed)

    def create_wide_space(self) -> Any:
        """Return jaxhpo's ranges, extended to the rates and tree counts of its refinement."""
        from jaxhpo_envs.families import get_family
        from jaxhpo_envs.preprocessing.encoding import has_categories
        from jaxhpo_envs.spaces import Int, as_space, load_space

        family = get_family(self.model)
        n_classes = len(set(self.y)) if self.task == "classification" else 0
        path = family.get_space_file()
        space = load_space(path, self.task, has_categories(self.X), n_classes=n_classes)
        space = space.remove_encoder_params()
        ranges: dict[str, Any] = {axis.name: axis.dimension for axis in space.axes}
        if self.model == "xgboost":
            rate = ranges["learning_rate"]
            min_rate = rate.low / family.get_max_refinement_factor({"learning_rate": rate.low})
            ranges["learning_rate"] = replace(rate, low=min_rate)
        elif self.model == "random_forest":
            max_trees = round(100 * family.get_max_refinement_factor({"n_estimators": 100}))
            ranges["n_estimators"] = Int(100, max_trees, log=True, start=100)
        return as_space(ranges)

    def create_splits(self) -> Any:
        import numpy as np

        from jaxhpo_envs.preprocessing.splits import (
            choose_fold_count,
            compute_row_width,
            compute_strata,
            make_splits,
        )

        strata = compute_strata(self.y, len(self.y), self.task == "classification")
        width = compute_row_width(
            self.X.shape[1], len(set(self.y)) if self.task == "classification" else 0
        )
        cv = 5 if choose_fold_count(len(self.y), width) else "holdout"
        return make_splits(cv, strata, np.arange(len(self.y)), self.seed)

    def configure_pipeline(self, params: dict[str, Any], thread_count: int) -> Any:
        from jaxhpo_envs.evaluation.models import find_final_estimator

        pipeline = self.create_pipeline()
        find_final_estimator(pipeline)[1].set_params(
            **params, **{"n_jobs": thread_count} if self.model != "svc" else {}
        )
        return pipeline
