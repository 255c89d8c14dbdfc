"""Reads an earlier study's best configurations, as the start of a new search."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from jaxhpo.search.warm_design import WarmDesign
from jaxhpo.storage.database import DATABASE_FILE, Study
from jaxhpo.storage.param_matching import ParamMatcher, StoredConfiguration
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.problem import MODEL, Problem
from jaxhpo_envs.families import get_estimator_family
from jaxhpo_envs.spaces import Params, Space
from jaxhpo_envs.spaces.space import get_params_key, remove_param_prefix

# The best trials fill the design up to this many points. A blend's members may be more.
_MIN_POINT_COUNT = 4


def get_model_name(estimator: Any) -> str:
    """Return the name that a study gives `estimator`: its family's, or else its class's."""
    return get_estimator_family(estimator).name or type(estimator).__name__.lower()


def get_metric_name(problem: Problem) -> str:
    """Return the name that a study gives the objective of `problem`."""
    return problem.scoring.objective_name or "score"


def load_warm_design(study: Study) -> WarmDesign | None:
    """Return the design that `study` started from, or None if it had no warm start."""
    fields = study.get_metadata("warm_design")
    return fields and WarmDesign(**fields)


def store_warm_design(study: Study, design: WarmDesign) -> None:
    """Store `design`, so that `study` resumes without the earlier study."""
    study.set_metadata(warm_design=dataclasses.asdict(design))


def resolve_warm_design(
    warm_start: Any,
    storage: str | Path | None,
    problem: Problem,
    space: Space,
    model_name: str | None,
) -> WarmDesign:
    """Return the design for an estimator's `warm_start`, or that of its study in `storage`.

    `model_name` is as in `ParamMatcher`.
    """
    # scikit-learn's checks set any parameter of this name to False.
    is_cold = warm_start is None or warm_start is False
    if not (is_cold or isinstance(warm_start, str | os.PathLike)):
        raise JaxhpoError(f"warm_start must be the directory of a study, got {warm_start!r}.")
    if not is_cold and storage and Path(storage).resolve() == Path(warm_start).resolve():
        raise JaxhpoError(f"warm_start and storage are both {storage}: choose a new storage.")
    if storage is not None and (Path(storage) / DATABASE_FILE).is_file():
        with Study.open(Path(storage)) as study:
            if design := load_warm_design(study):
                return design
            if not is_cold and study.count_trials():
                raise JaxhpoError(
                    f"The study in {storage} began without warm_start: choose a new storage."
                )
    if is_cold:
        return WarmDesign()
    with Study.open(Path(warm_start), is_copy=True) as earlier:
        return create_warm_design(earlier, space, model_name, get_metric_name(problem))


def create_warm_design(
    earlier: Study, space: Space, model_name: str | None, metric: str
) -> WarmDesign:
    """Return the points of `space` nearest to the members and the best trials of `earlier`.

    Args:
        model_name: As in `ParamMatcher`.
        metric: The new search's. Earlier trials count towards its stop rule only under the same.

    Raises:
        JaxhpoError: If `earlier` has no result, or none with a model and a name in `space`.
    """
    matcher, reader = ParamMatcher(space, model_name), _ConfigurationReader(earlier)
    members, refined_members = reader.read_members()
    configurations = [*members, *reader.read_complete_trials()]
    if not configurations:
        raise JaxhpoError(f"The study in {earlier.directory} has no complete trial to start from.")
    matches = [
        match
        for match in map(matcher.find_match, refined_members)
        if match and match.equal_count == match.matched_count
    ]
    points = {get_params_key(space.decode(match.point)): match.point for match in matches}
    for index, configuration in enumerate(configurations):
        if index >= len(members) and len(points) >= _MIN_POINT_COUNT:
            break
        if match := matcher.find_match(configuration):
            points.setdefault(get_params_key(space.decode(match.point)), match.point)
    if not points:
        raise _create_mismatch_error(earlier, configurations, matcher)

    trials = reader.read_ended_points()
    is_same_search = earlier.get_metadata("metric") == metric and all(
        matcher.is_same_point(*trial) for trial in trials
    )
    inherited_count = (load_warm_design(earlier) or WarmDesign()).trial_count
    return WarmDesign(
        [point.tolist() for point in points.values()],
        len(trials) + inherited_count if is_same_search else 0,
        bool(refined_members),
    )


class _ConfigurationReader:
    """Reads the configurations in a study of any front end and format."""

    def __init__(self, study: Study) -> None:
        self._study, self._outcome = study, study.get_metadata("ending") or {}
        created_by, self._model_name = study.get_metadata("maker"), study.get_metadata("model_name")
        if created_by == "run":
            self._model_name = study.get_metadata("settings")["model"]
        self._is_blend = created_by == "Auto" or study.get_metadata("models") is not None

    def read_members(self) -> tuple[list[StoredConfiguration], list[StoredConfiguration]]:
        """Return the final model's members as they were searched, and any refined winner.

        Refinement leaves the space, and the new search refines its own winner.
        """
        if plan := self._outcome.get("plan"):
            members = sorted(plan["members"], key=lambda member: -member["weight"])
            return [self._parse_params(member["params"]) for member in members], []
        # The defaults, or a fit on a sample, can win without a number.
        if self._outcome.get("winner") is None:
            return list(map(self._parse_params, self._outcome.get("members", ()))), []
        query = """SELECT winner.params, parent.params FROM trials AS winner
            LEFT JOIN trials AS parent ON parent.number = winner.parent WHERE winner.number = ?"""
        rows = self._study.fetch_rows(query, [self._outcome["winner"]])
        chain = [self._parse_params(json.loads(params)) for row in rows for params in row if params]
        return chain[-1:], chain[:-1]

    def read_complete_trials(self) -> list[StoredConfiguration]:
        """Return the complete trials of the search, best first."""
        sign = 1 if self._study.get_metadata("direction") == "minimize" else -1
        query = """SELECT params FROM trials WHERE kind = 'search' AND state = 'complete'
            ORDER BY ? * score, number"""
        rows = self._study.fetch_rows(query, [sign])
        return [self._parse_params(json.loads(params)) for (params,) in rows]

    def read_ended_points(self) -> list[tuple[StoredConfiguration, list[float]]]:
        """Return the configuration and the point of each complete or pruned trial of the search."""
        query = """SELECT params, point FROM trials
            WHERE kind = 'search' AND state IN ('complete', 'pruned') AND point IS NOT NULL"""
        return [
            (self._parse_params(json.loads(params)), json.loads(point))
            for params, point in self._study.fetch_rows(query)
        ]

    def _parse_params(self, params: Params) -> StoredConfiguration:
        if not (self._is_blend and MODEL in params):
            return StoredConfiguration(self._model_name, params)
        values = {name: value for name, value in params.items() if name != MODEL}
        return StoredConfiguration(params[MODEL], remove_param_prefix(values, f"{params[MODEL]}__"))


def _create_mismatch_error(
    earlier: Study, configurations: list[StoredConfiguration], matcher: ParamMatcher
) -> JaxhpoError:
    models = {configuration.model for configuration in configurations}
    if None in models or not models.isdisjoint(matcher.model_names):
        names = {name for configuration in configurations for name in configuration.params}
        cause = f"the space has no range for its values of {', '.join(sorted(names))}"
    else:
        earlier_names = ", ".join(sorted(map(str, models)))
        cause = f"it tuned {earlier_names}, and this search tunes {', '.join(matcher.model_names)}"
    return JaxhpoError(f"Cannot start from the study in {earlier.directory}: {cause}.")
