"""Opening the study of a search, and recording the search's result in it."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxhpo.search.config import SearchConfig
from jaxhpo.search.run import SearchResult
from jaxhpo.storage.database import AGENT_FILE, DATABASE_FILE, Study
from jaxhpo.storage.identity import (
    compute_digest,
    require_same_inputs,
    to_json_params,
    to_json_value,
)
from jaxhpo.storage.resuming import reopen_study, require_creator
from jaxhpo.storage.search_identity import require_same_search
from jaxhpo.storage.store import StudyStore, get_or_store_splits
from jaxhpo.storage.warm_start import get_metric_name, store_warm_design
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.spaces import Space


def record_result(
    store: StudyStore | None, result: SearchResult, stored_outcome: Any = None, **metadata: Any
) -> None:
    """Store the best trial, stop reason and agent updates of `result`, and `metadata`.

    If `stored_outcome` is given, its best trial and members are retained. Does nothing if `store`
    is None.
    """
    if store is None:
        return
    study, best = store.study, result.best
    outcome: dict[str, Any] = {
        "winner": best.number if best.kind.is_counted else None,
        "winner_kind": best.kind,
        "members": list(map(to_json_params, result.members)),
        "stop_reason": result.stop_reason,
        **result.model_record,
    }
    if stored_outcome:
        outcome = stored_outcome | {"stop_reason": result.stop_reason}
    if result.n_fits:
        study.remove_reports()
        metadata["fit_device"] = result.fit_device
    study.set_metadata(
        ending=outcome, updates=result.updates or study.get_metadata("updates"), **metadata
    )
    if result.weights:
        result.weights.save(study.directory / AGENT_FILE)


def read_study_metadata(directory: Path | None, name: str) -> Any:
    """Return the metadata `name` of the study in `directory`, or None if there is no study."""
    if directory is None or not (directory / DATABASE_FILE).is_file():
        return None
    with Study.open(directory) as study:
        return study.get_metadata(name)


@contextlib.contextmanager
def open_study(
    directory: Path,
    problem: Problem,
    space: Space,
    config: SearchConfig,
    cv: Any,
    groups: Any,
    created_by: str = "SearchCV",
) -> Iterator[tuple[StudyStore, Problem, SearchConfig]]:
    """Yield the store for `directory`, with `problem` and `config` adjusted to resume its study.

    The yielded problem has the stored splits, which an unseeded `cv` would not reproduce.
    """
    names = "max_trials", "time_budget", "target_score", "early_stop", "trial_timeout"
    limits = {name: to_json_value(getattr(config, name)) for name in names}
    with Study.open_or_create(directory, maker=created_by, settings=limits)[0] as study:
        require_creator(study, created_by)
        require_same_inputs(
            study, data=compute_digest(problem.X, problem.y, problem.weights, groups)
        )
        require_same_search(study, problem, space, cv)
        is_unchanged = limits.items() <= study.get_metadata("settings").items()
        settings = reopen_study(study, {} if is_unchanged else limits)
        config = replace(
            config, **{name: settings.get(name, 0) for name in ("min_trials", "n_refined")}
        )
        problem = replace(problem, splits=get_or_store_splits(study, "splits", problem.splits))
        study.set_metadata(metric=get_metric_name(problem))
        if config.warm_design.points:
            store_warm_design(study, config.warm_design)
        yield StudyStore(study, space, config.started), problem, config
