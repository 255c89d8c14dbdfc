"""`run` and `resume`."""

import contextlib
import json
import logging
import re
import secrets
import sys
import time
from pathlib import Path
from typing import Any

import click

from jaxhpo.cli import common
from jaxhpo.cli.common import COUNT, PATH, SECONDS
from jaxhpo.policies import AGENTS, DEFAULT_AGENT
from jaxhpo.storage.database import MODEL_FILE, Study
from jaxhpo.storage.resuming import reopen_study, require_creator
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.families import get_family, parse_family_names

_KINDS = ("number", "boolean", "category", "date", "text")
_STUDIES_DIRECTORY = Path("jaxhpo-studies")
# These options are not stored in the study, which may be resumed on another machine.
_MACHINE_OPTION_NAMES = (
    "workers",
    "device",
    "fit_device",
    "scheduler",
    "tls_ca_file",
    "tls_cert",
    "tls_key",
)

_logger = logging.getLogger(__name__)

_limit_options = common.combine_options(
    click.option("--time-budget", type=SECONDS, metavar="S", help="Seconds for the whole command."),
    click.option("--max-trials", type=COUNT, help="Trials in the whole study at most."),
    click.option("--trial-timeout", type=SECONDS, metavar="S", help="Seconds for one fit."),
)
_machine_options = common.combine_options(
    common.workers_option,
    common.device_option,
    click.option(
        "--fit-device",
        type=click.Choice(["auto", "cpu", "gpu"]),
        default="auto",
        help="Where XGBoost and mlp fit.",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Fit on this Dask cluster."),
    *(
        click.option(f"--tls-{name}", type=click.Path(exists=True), help="For a tls:// scheduler.")
        for name in ("ca-file", "cert", "key")
    ),
    common.json_option,
)


def _parse_kinds(context: Any, option: Any, entries: tuple[str, ...]) -> dict[str, str]:
    kinds = dict(entry.rpartition("=")[::2] for entry in entries)
    if not set(kinds.values()) <= set(_KINDS) or "" in kinds:
        raise click.BadParameter(f"Write COLUMN=KIND, with one of: {', '.join(_KINDS)}.")
    return kinds


def _parse_threshold(context: Any, option: Any, text: str) -> str | float:
    return text if text == "auto" else common.FRACTION.convert(text, option, context)


@click.command()
@click.argument("data", required=False, type=PATH)
@click.option("--target", metavar="COLUMN", help="The column to predict.  [default: the last]")
@click.option(
    "--task",
    type=click.Choice(["classification", "regression"]),
    help="[default: from the metric, or the target's values]",
)
@click.option("--positive", metavar="LABEL", help="Of two classes.  [default: yes, or the rarer]")
@click.option(
    "--threshold",
    metavar="auto|X",
    default="auto",
    callback=_parse_threshold,
    help="The probability from which to predict the positive class.",
)
@common.models_option
@click.option("--space", metavar="wide|paper|FILE.toml", default="wide")
@click.option("--agent", metavar="|".join([*AGENTS, "FILE.npz"]), default=DEFAULT_AGENT)
@click.option("--metric", metavar="NAME", help="A scikit-learn scorer, or rmse, mae, auc...")
@click.option("--cv", metavar="auto|holdout|K", default="auto", help="How to validate.")
@click.option("--n-envs", type=COUNT, default=16, help="Trials in progress at once.")
@_limit_options
@click.option("--target-score", type=float, help="Stop at this validation score.")
@click.option(
    "--early-stop/--no-early-stop", default=True, help="Stop once the score stops improving."
)
@click.option(
    "--racing/--no-racing",
    default=None,
    help="Prune trials that cannot win.  [default: with early stop, except on a grid]",
)
@click.option(
    "--ensemble", type=COUNT, help="Maximum models to average.  [default: 1; 5 in a blend]"
)
@click.option(
    "--max-predict-ms", type=SECONDS, metavar="X", help="Milliseconds to predict one row at most."
)
@click.option("--refit-all", is_flag=True, help="After the test, refit on the test rows too.")
@common.seed_option
@click.option(
    "--out", type=PATH, metavar="DIR", help="The study's directory.  [default: a new one]"
)
@click.option(
    "--warm-start", type=PATH, metavar="DIR", help="Start from this study's best configurations."
)
@click.option("--drop", metavar="COLUMN", multiple=True, help="Leave this column out.")
@click.option("--weight", metavar="COLUMN", help="Each row's weight.")
@click.option("--group", metavar="COLUMN", help="Keep each group on one side of a split.")
@click.option("--time", metavar="COLUMN", help="Validate and test on later rows.")
@click.option(
    "--kind",
    "kinds",
    metavar="COLUMN=KIND",
    multiple=True,
    callback=_parse_kinds,
    help=f"One of: {', '.join(_KINDS)}.",
)
@common.reading_options
@_machine_options
def run(out: Path | None, as_json: bool, **settings: Any) -> None:
    """Tune a model on the table in the file DATA, or on a bundled one."""
    start_time, machine_options = (
        time.monotonic(),
        {name: settings.pop(name) for name in _MACHINE_OPTION_NAMES},
    )
    data = settings["data"]
    with common.command_context():
        # As absolute paths, for a resume from any directory.
        settings["data"] = data and str(data.absolute())
        settings["warm_start"] = settings["warm_start"] and str(settings["warm_start"].absolute())
        if settings["space"] not in ("wide", "paper"):
            settings["space"] = str(Path(settings["space"]).absolute())
        if settings["agent"].endswith(".npz"):
            settings["agent"] = str(Path(settings["agent"]).absolute())
        settings["model"] = "+".join(dict.fromkeys(settings["model"]))
        if settings["racing"] is None:
            settings["racing"] = settings["early_stop"] and settings["agent"] != "grid"
        study, is_new = Study.open_or_create(
            out or _generate_study_path(data), maker="run", settings=settings
        )
        with study:
            if not is_new:
                raise JaxhpoError(
                    f"{out} already holds a study. Use `jaxhpo resume`, or another --out."
                )
            try:
                report = _start_pool_and_run(study, start_time, **machine_options)
            except JaxhpoError, OSError:
                study.discard_if_empty()
                raise
    _print_report(report, as_json)


@click.command()
@click.argument("study_directory", metavar="DIR", type=PATH)
@_limit_options
@click.option("--early-stop/--no-early-stop", default=None, help="[default: as before]")
@click.option("--data", type=PATH, help="Where the table is now, if it has moved.")
@_machine_options
def resume(study_directory: Path, as_json: bool, **overrides: Any) -> None:
    """Continue the study in DIR, or extend a finished one with a new limit."""
    start_time, machine_options = (
        time.monotonic(),
        {name: overrides.pop(name) for name in _MACHINE_OPTION_NAMES},
    )
    overrides["data"] = overrides["data"] and str(overrides["data"].absolute())
    changes = {name: value for name, value in overrides.items() if value is not None}
    with common.command_context(), Study.open(study_directory, writable=True) as study:
        require_creator(study, "run")
        previous_metadata = {name: study.get_metadata(name) for name in ("settings", "is_finished")}
        stays_finished = previous_metadata["is_finished"] and changes.keys() <= {"data"}
        if stays_finished:
            _logger.info("The study has finished. Give --max-trials or --time-budget to extend it.")
            study.set_metadata(settings=previous_metadata["settings"] | changes)
        else:
            reopen_study(study, changes)
        n_trials = study.count_trials()
        try:
            if stays_finished and (study_directory / MODEL_FILE).exists():
                report = study.get_metadata("result") | {"n_fits": 0, "study": str(study_directory)}
            else:
                report = _start_pool_and_run(study, start_time, **machine_options)
        except JaxhpoError, OSError:
            if study.count_trials() == n_trials:
                with contextlib.suppress(JaxhpoError):
                    study.set_metadata(**previous_metadata)
            raise
    _print_report(report, as_json)


def _generate_study_path(data: Path | None) -> Path:
    name = re.sub(r"\W+", "_", data.name.partition(".")[0])[:40] if data else "example"
    return _STUDIES_DIRECTORY / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def _start_pool_and_run(
    study: Study,
    start_time: float,
    workers: int | None,
    device: str,
    fit_device: str,
    scheduler: str | None,
    **tls: Any,
) -> dict[str, Any]:
    from jaxhpo.cli.devices import select_device
    from jaxhpo_envs.pools import LocalPool, Pool, count_workers, start_workers

    cores = count_workers(workers or -1)
    with contextlib.ExitStack() as stack:
        # With a cluster, one local worker is for the refit.
        first_family = parse_family_names(
            study.get_metadata("settings")["model"], "classification"
        )[0]
        start_workers(1 if scheduler else cores, get_family(first_family).library)
        pool: Pool = LocalPool(cores)
        if scheduler:
            from jaxhpo_envs.pools.dask import connect

            pool = stack.enter_context(connect(scheduler, **tls))
        # On a cluster, the local refit of the network needs the GPU too.
        select_device(device, is_large=bool(scheduler) and fit_device == "gpu")
        common.preload_with_skops("jaxhpo.tables.run")
        from jaxhpo.tables.run import run_study

        return run_study(study, pool, cores, fit_device, start_time)


def _print_report(report: dict[str, Any], as_json: bool) -> None:
    from jaxhpo.tables.task_types import get_task_type

    summarize = get_task_type(report["model"]).summarize
    click.echo(
        json.dumps(report) if as_json else common.escape_control_characters(summarize(report))
    )
    if report["stop_reason"] == "interrupted":
        sys.exit(common.INTERRUPTED_EXIT_CODE)
