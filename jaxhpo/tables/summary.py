"""Terminal text for a run: the description of its task, and the summary of its result."""

import shlex
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from jaxhpo.tables.task import TableTask

_MAX_NAMES = 100
STOP_REASON_DESCRIPTIONS = {
    "target": "the target score was reached",
    "converged": "the score stopped improving",
    "callback": "a callback stopped it",
    "exhausted": "the whole space was tried",
    "max_trials": "the trial limit was reached",
    "time_budget": "the time budget ran out",
    "interrupted": "it was interrupted",
}


def describe_task(task: TableTask) -> Iterator[str]:
    dataset, settings, n_splits, n_test = (
        task.dataset,
        task.settings,
        len(task.splits),
        len(task.test_rows),
    )
    source = (
        Path(settings["data"]).name if settings["data"] else "scikit-learn's breast cancer table"
    )
    yield f"Read {source}: {len(dataset.y):,} rows, {dataset.n_features} features."
    yield from dataset.notes
    roles = {settings[role]: role for role in ("weight", "group") if settings[role]}
    unused = dict.fromkeys(settings["drop"], "dropped") | dict(dataset.ignored)
    kinds = {**dataset.schema.kinds, **roles} | {
        name: f"{reason}, left out" for name, reason in unused.items()
    }
    for kind, count in Counter(kinds.values()).items():
        names = [name for name in kinds if kinds[name] == kind][:_MAX_NAMES]
        suffix = f" and {count - len(names):,} more" if count > len(names) else ""
        line = f"{kind} ({count}): {', '.join(names)}{suffix}"
        yield textwrap.fill(
            line, 100, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
        )
    target = repr(dataset.schema.target) + ("" if settings["target"] else " (the last column)")
    classes = "" if dataset.classes is None else f", {len(dataset.classes)} classes"
    yield f"Target {target}: {dataset.task}{classes}."
    if task.positive_index is not None:
        hint = "" if settings.get("positive") else "; --positive names the other"
        yield f"The positive class is {dataset.label_texts[task.positive_index]!r}{hint}."
    if dataset.target_leakage_columns:
        yield _format_leakage_warning(dataset.target_leakage_columns)
    if dataset.unlabelled_count:
        yield f"Left out {dataset.unlabelled_count:,} rows with no target."
    if dataset.duplicates.duplicate_count:
        yield _describe_duplicates(task)
    if dataset.classes is not None:
        counts = Counter(dataset.y.tolist())
        if rare_labels := [dataset.label_texts[code] for code in counts if counts[code] < n_splits]:
            names = list(map(repr, rare_labels[:5]))
            yield f"Warning: too few rows to be in every fold, in the classes {', '.join(names)}."
    validation = "one holdout" if n_splits == 1 else f"{n_splits} folds"
    test_description = (
        f"{'the latest ' if settings['time'] else ''}{n_test:,} test rows are held back"
    )
    if task.excluded_families:
        excluded = " and ".join(task.excluded_families)
        yield f"Left out {excluded}, as too slow or too large for this table."
    models = ", ".join(task.estimators)
    yield f"Tuning {models} for {task.metric} on {validation}; {test_description}."
    if task.warm_start:
        yield from _describe_warm_start(**task.warm_start)


def _describe_warm_start(
    study: str, n_configurations: int, n_used_rows: int | None, n_used_test_rows: int | None
) -> Iterator[str]:
    yield f"Starting from {Path(study).name}, with {n_configurations} of its configurations."
    if n_used_rows is None:
        yield (
            "Warning: its rows cannot be identified in this table, so the test rows may include"
            " some that it tuned on, and the test score may be optimistic."
        )
    elif n_used_test_rows:
        yield (
            f"Warning: earlier studies tuned on {n_used_test_rows:,} of the test rows, for lack of"
            " others, so the test score may be optimistic."
        )
    else:
        yield f"Earlier studies tuned on {n_used_rows:,} of the rows. None is a test row."


def _describe_duplicates(task: TableTask) -> str:
    """Describe the duplicate rows, which a split by time or by group can separate."""
    dataset, groups = task.dataset, task.dataset.duplicates.groups
    prefix = f"{dataset.duplicates.duplicate_count:,} rows have the features of another"
    tuning_groups = groups[task.tuning_rows]
    test_count = np.isin(groups[task.test_rows], tuning_groups).sum()
    validation_count = sum(
        np.isin(tuning_groups[valid], tuning_groups[train]).sum() for train, valid in task.splits
    )
    if not (test_count or validation_count):
        return f"{prefix}; no split separates copies."
    option = "--time" if task.settings["time"] else "--group"
    return (
        f"{prefix}. The splits follow {option}, so {test_count:,} test rows and"
        f" {validation_count:,} validation rows have a copy among their training rows."
    )


def _format_leakage_warning(names: list[str]) -> str:
    return (
        f"Warning: {', '.join(map(repr, names[:5]))} alone gives the target away. If it will not be"
        " known when you predict, --drop it."
    )


def describe_blend(report: dict[str, Any]) -> Iterator[str]:
    yield ""
    yield f"  {'':<22}{'best trial':>12}{'members':>9}{'weight':>8}"
    for name, best in report["best_by_model"].items():
        weights = [member["weight"] for member in report["members"] if member["model"] == name]
        yield f"  {name:<22}{best['score']:>12.5g}{len(weights):>9}{sum(weights):>8.2f}"
    yield ""
    yield "The blend was chosen on the validation rows, so its score there is optimistic."


def _describe_costs(report: dict[str, Any]) -> Iterator[str]:
    # The reports of earlier releases lack some of these keys.
    row_ms, max_ms = report.get("predict_ms"), report.get("max_predict_ms")
    if "model_bytes" not in report:
        return
    yield ""
    yield (
        f"The model takes {report['model_bytes'] / 1e6:.1f} MB, and"
        f" {report['predict_seconds'] * 1000:.2g} s to predict 1,000 rows."
        + ("" if row_ms is None else f" One row alone takes {row_ms:.1f} ms.")
    )
    if max_ms and row_ms and row_ms > max_ms:
        yield (
            f"Warning: that exceeds --max-predict-ms {max_ms:g}. Where no trial meets the limit,"
            " the quickest is saved."
        )


def _describe_decision(report: dict[str, Any]) -> Iterator[str]:
    if report.get("threshold") not in (None, 0.5):
        yield ""
        yield f"The threshold for {report['positive']!r} is {report['threshold']}."
    if any(member["model"] == "constant" for member in report.get("members", ())):
        yield ""
        yield "The model predicts a constant."
    if report.get("shrinkage"):
        yield ""
        yield f"Predictions are mixed with a constant of weight {report['shrinkage']}."
    if report.get("interval_coverage") is not None:
        yield ""
        yield f"The 90% intervals hold {report['interval_coverage']:.0%} of the test rows."


def _format_score_row(label: str, *scores: float | None) -> str:
    cells = ("-" if score is None else f"{score:.5g}" for score in scores)
    return f"  {label:<10}" + "".join(f"{cell:>12}" for cell in cells)


def format_defaults_row(report: dict[str, Any]) -> str:
    scores = report["default_valid_score"], report["default_test_score"]
    return _format_score_row("defaults", *scores)


def summarize_result(
    report: dict[str, Any], score_rows: Iterable[str] = (), member_lines: Iterable[str] = ()
) -> str:
    """Return the terminal text for `report`.

    Args:
        score_rows: These follow the tuned model's row in the table of scores.
        member_lines: These follow the best hyperparameters.
    """
    values = [f"  {name} = {value!r}" for name, value in report["best_params"].items()]
    lines = [
        "",
        f"{report['n_trials']} trials ({report['n_pruned']} pruned, {report['n_failed']} failed)"
        f" in {report['seconds']:.1f} s; {STOP_REASON_DESCRIPTIONS[report['stop_reason']]}.",
        *(
            [f"The fits ran on the {device.upper()}."]
            if (device := report.get("fit_device"))
            else []
        ),
        "",
        f"{report['metric']} (greater is better)",
        f"  {'':<10}{'validation':>12}{'test':>12}",
        _format_score_row(
            "tuned",
            report.get("threshold_valid_score") or report["valid_score"],
            report["test_score"],
        ),
        *score_rows,
        *_describe_decision(report),
        "",
        f"Best hyperparameters for {report.get('best_model', report['model'])}",
        *(["  The library's defaults, which no trial beat."] if report["defaults_won"] else values),
        *member_lines,
    ]
    if report["ensemble"]:
        lines += [
            "",
            f"The saved model and its test score average {len(report['ensemble'])} models.",
        ]
    lines += _describe_costs(report)
    default = report["default_valid_score"]
    if default is not None and default > report["valid_score"]:
        lines += ["", "The library's defaults beat every trial on the validation rows."]
    if report.get("giveaways"):
        lines += ["", _format_leakage_warning(report["giveaways"])]
    study_directory = shlex.quote(report["study"])
    commands = [f"jaxhpo report {study_directory}", f"jaxhpo predict {study_directory} NEW_DATA"]
    commands += (
        [f"jaxhpo resume {study_directory}"] if report["stop_reason"] == "interrupted" else []
    )
    return "\n".join([*lines, "", "Next", *(f"  {command}" for command in commands)])
