"""Reading the table of a study, as its settings describe it."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from jaxhpo.io.dataset import Dataset, Roles, load_dataset
from jaxhpo.io.labels import choose_positive_class
from jaxhpo.storage.database import Study
from jaxhpo.storage.identity import compute_digest, require_same_inputs
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.preprocessing.raw_table import ReadOptions
from jaxhpo_envs.scoring.metrics import get_metric_task, resolve_metric_name

Settings = Mapping[str, Any]


def prepare_dataset(study: Study) -> Dataset:
    """Read the table of `study`. A new study also stores its resolved settings and table digest."""
    if study.get_metadata("inputs") is not None:
        return read_dataset(study)
    settings = _resolve_settings(study.get_metadata("settings"))
    study.set_metadata(settings=settings)
    dataset = read_dataset(study)
    positive_index = choose_positive_class(dataset.y, dataset.label_texts, settings.get("positive"))
    study.set_metadata(positive=positive_index, scales_target=True)
    require_same_inputs(study, table=compute_table_digest(dataset))
    return dataset


def read_dataset(study: Study) -> Dataset:
    """Read the table of `study`, and raise `JaxhpoError` if it differs from the stored digest."""
    settings, has_started = study.get_metadata("settings"), study.get_metadata("inputs") is not None
    path = settings["data"] and Path(settings["data"])
    if not has_started:
        study.set_metadata(missing_by_value=True, normalizes_weights=True)
    try:
        dataset = load_dataset(path, build_from_settings(Roles, settings), _get_options(study))
        if has_started:
            require_same_inputs(study, table=compute_table_digest(dataset))
    except JaxhpoError as error:
        if "positive" in settings or not has_started or (path and not path.exists()):
            raise
        raise JaxhpoError(
            f"{error} If the file is as it was, the release that began this study misread it:"
            " start a new one. This one still opens for predict, trials and report."
        ) from None
    return dataset.normalize_weights() if study.get_metadata("normalizes_weights") else dataset


def read_columns(study: Study, dataset: Dataset, kinds: Mapping[str, str]) -> pd.DataFrame | None:
    """Read the rows of `dataset` again, with the columns in `kinds`, also those that it left out.

    Returns None if the table of `study` lacks one of them, or it cannot be read as that kind.
    """
    settings, schema, options = study.get_metadata("settings"), dataset.schema, _get_options(study)
    if not kinds.keys() <= set(schema.columns):
        return None
    drop = [name for name in schema.columns if name not in (*kinds, schema.target)]
    options = dataclasses.replace(options, kinds={**options.kinds, **kinds})
    path = settings["data"] and Path(settings["data"])
    try:
        X = load_dataset(path, Roles(schema.target, dataset.task, drop), options).X
    except JaxhpoError:
        return None
    return X if len(X) == len(dataset.X) and kinds.keys() <= set(X.columns) else None


def compute_table_digest(dataset: Dataset, row_count: int | None = None) -> str:
    """Return the digest of `dataset`, or of its first `row_count` rows."""
    return compute_digest(list(dataset.X.columns), dataset.hashes[:row_count])


def build_from_settings[T](dataclass: Callable[..., T], settings: Settings, **kwargs: Any) -> T:
    """Build `dataclass` from `kwargs` and the `settings` that are named like its fields."""
    names = {field.name for field in dataclasses.fields(dataclass)}  # type: ignore[arg-type]
    return dataclass(**{name: settings[name] for name in names & settings.keys()}, **kwargs)


def _resolve_settings(settings: Settings) -> Settings:
    """Return `settings` with the metric's full name, and the task that the metric implies."""
    metric = settings["metric"] and resolve_metric_name(settings["metric"])
    implied_task = metric and get_metric_task(metric)
    if implied_task and settings["task"] not in (None, implied_task):
        raise JaxhpoError(f"The metric {metric} is for {implied_task}, not {settings['task']}.")
    return {**settings, "metric": metric, "task": settings["task"] or implied_task}


def _get_options(study: Study) -> ReadOptions:
    settings, by_value = study.get_metadata("settings"), study.get_metadata("missing_by_value")
    return build_from_settings(ReadOptions, settings, missing_by_value=bool(by_value))
