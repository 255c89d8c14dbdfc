"""Checks that a study is resumed with the estimator, space, scoring and cv that it began with."""

import contextlib
from numbers import Integral
from pathlib import Path
from typing import Any

from jaxhpo.storage.database import Study
from jaxhpo.storage.identity import (
    compute_digest,
    describe_estimator,
    describe_space,
    get_space_fields,
    require_same_objects,
    to_json_value,
)
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.spaces import Space


def read_searched_names(storage: str | Path | None) -> set[str] | None:
    """Return the hyperparameter names in the study at `storage`, or None if it has no space."""
    if storage is None:
        return None
    # `open` raises if there is no study yet. `open_study` reports any other cause.
    with contextlib.suppress(JaxhpoError), Study.open(Path(storage)) as study:
        if fingerprints := study.get_metadata("fingerprints"):
            return set(fingerprints["space"]) - {"<class>", "<names>", "names_in_order"}
        if description := (study.get_metadata("inputs") or {}).get("space"):
            return {name for name, *_ in description}
    return None


def require_same_search(study: Study, problem: Problem, space: Space, cv: Any) -> None:
    """Record the inputs of a new `study`, or raise `JaxhpoError` if one of them has changed."""
    if not (cv is None or isinstance(cv, str | Integral) or hasattr(cv, "split")):
        cv = compute_digest(*(rows for split in problem.splits for rows in split))
    scorers = [[name, scorer.spec] for name, scorer in problem.scoring.scorers.items()]
    settings = [problem.scoring.objective, problem.score_training_rows]
    fit_params, fit_name = problem.fit_params, "list of fit parameters"
    objects = {
        "estimator": dict(problem.named_estimators) or problem.estimator,
        "space": get_space_fields(space),
        "scoring": [scorers, settings],
        "cv": cv,
        fit_name: dict(fit_params),
    }
    require_same_objects(
        study,
        objects,
        lambda: {
            "estimator": describe_estimator(problem.estimator),
            "space": describe_space(space),
            "scoring": [*([name, to_json_value(spec)] for name, spec in scorers), *settings],
            "cv": to_json_value(cv),
            fit_name: compute_digest(list(fit_params), *fit_params.values()),
        },
    )
