"""Preparing a regression target before a search: its outliers, and its transform."""

from collections.abc import Iterator
from dataclasses import replace

from jaxhpo.storage.database import Study
from jaxhpo.tables.target_probes import choose_target_transform, find_outlier_rows
from jaxhpo_envs.evaluation.problem import Problem


def prepare_target(
    problem: Problem, study: Study | None, time_column: str | None = None
) -> Problem:
    """Return `problem` with its `outlier_rows` and `target_params`, if it is a regression.

    If `study` has trials, the choices stored with its first trial are used.
    """
    if problem.classes is not None:
        return problem
    if study and study.count_trials():
        choices = study.get_metadata("target") or {"outlier_rows": [], "params": {}}
    else:
        rows = find_outlier_rows(problem.X, problem.y)
        params = choose_target_transform(problem.exclude_outliers(rows), time_column)
        choices = {"outlier_rows": rows, "params": params}
    if study and not study.get_metadata("target"):
        study.set_metadata(target=choices)
    problem = problem.exclude_outliers(choices["outlier_rows"])
    return replace(problem, target_params=choices["params"])


def describe_target(problem: Problem) -> Iterator[str]:
    """Yield a sentence for each choice that `prepare_target` made."""
    params = problem.target_params or {}
    if values := [f"{value:g}" for value in problem.y[list(problem.outlier_rows)]]:
        yield (
            f"The fits leave out the rows whose target is {', '.join(values)}, as it is far from"
            " all others and no feature predicts it."
        )
    if "log_scale" in params:
        yield "The fits learn the logarithm of the target, which validates better."
    if "trend_column" in params:
        yield f"The fits extrapolate a trend over {params['trend_column']!r}, as later rows show."
