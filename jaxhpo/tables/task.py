"""The pipeline, space, metric and splits that a study's settings define for its table."""

import contextlib
import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from jaxhpo.io.dataset import Dataset
from jaxhpo.search.warm_design import WarmDesign
from jaxhpo.storage.database import Study
from jaxhpo.storage.identity import require_same_space
from jaxhpo.storage.resuming import require_creator
from jaxhpo.storage.row_timer import RowTimer
from jaxhpo.storage.store import get_or_store_splits
from jaxhpo.storage.used_rows import RowUse, create_records, write_used_rows
from jaxhpo.storage.warm_start import create_warm_design, load_warm_design, store_warm_design
from jaxhpo.tables.row_history import RowHistory, load_row_history
from jaxhpo.tables.spaces import ensure_study_space
from jaxhpo.tables.study_table import Settings, read_dataset
from jaxhpo.tables.target import prepare_target
from jaxhpo.tables.target_probes import find_outlier_rows
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.names import check_model_names
from jaxhpo_envs.evaluation.problem import MODEL, Problem
from jaxhpo_envs.evaluation.records import Trial
from jaxhpo_envs.families import get_family
from jaxhpo_envs.families.pipeline import build_pipeline
from jaxhpo_envs.preprocessing.encoding import has_categories
from jaxhpo_envs.preprocessing.splits import (
    Split,
    make_holdout_split,
    make_splits,
    make_time_holdout_split,
    make_time_splits,
)
from jaxhpo_envs.scoring.scorers import Scoring
from jaxhpo_envs.scoring.thresholds import DEFAULT_THRESHOLD
from jaxhpo_envs.spaces import Params, Space, load_space
from jaxhpo_envs.spaces.space import remove_param_prefix

if TYPE_CHECKING:
    from jaxhpo.ensemble.blend_building import ModelsByTrial
    from jaxhpo.ensemble.final_model import Finalizer
    from jaxhpo.search.config import SearchConfig
    from jaxhpo.tables.stored_model import StoredModel

TEST_FRACTION = 0.2
_MULTICLASS_SUFFIXES = {"roc_auc": "_ovr"} | dict.fromkeys(["f1", "precision", "recall"], "_macro")


class TableTask(ABC):
    """The tuning task of a study. `task_types.load_task` creates one.

    Attributes:
        default_member_count: The default of `--ensemble`.
        tuning_rows, test_rows: Row indices in `dataset`.
        splits: The validation splits, as indices into `tuning_rows`.
        space: The search space, with `prefix` on its names.
        positive_index: The index of the positive class, if there are two classes.
        estimators: The pipelines to tune, by name. `family` and `pipeline` are the first one's.
        excluded_families: The requested families that exceed the time or memory budget.
        warm_design: The points of `--warm-start`; none without it.
        warm_start: The `warm_start` key of a run's result.
    """

    default_member_count: ClassVar[int]
    estimators: dict[str, Any]
    excluded_families: Sequence[str] = ()
    prefix: str
    space: Space

    def __init__(self, study: Study, dataset: Dataset, family_names: Sequence[str]) -> None:
        self._study, self.dataset = study, dataset
        self.settings = settings = study.get_metadata("settings")
        # A study without these keys has the last label as positive, and an unscaled target.
        self.positive_index = study.get_metadata("positive")
        self._scales_target = bool(study.get_metadata("scales_target"))
        if self.positive_index is None and len(dataset.label_texts) == 2:
            self.positive_index = 1
        self.family, seed = get_family(family_names[0]), settings["seed"]
        self.pipeline = build_pipeline(self.family, dataset.task, seed, dataset.schema.text)
        self.metric = settings["metric"] or self._choose_default_metric()
        if len(dataset.label_texts) > 2 and self.metric in _MULTICLASS_SUFFIXES:
            multiclass_metric = self.metric + _MULTICLASS_SUFFIXES[self.metric]
            raise JaxhpoError(
                f"{self.metric} is for two classes. For more, use {multiclass_metric}."
            )
        self._scoring = dataclasses.replace(
            Scoring.parse(self.metric, positive=self.positive_index),
            threshold=_get_fixed_threshold(settings, self.positive_index),
        )
        if dataset.weights is not None:
            self._scoring.warn_if_unweighted(self.pipeline)

        path = ensure_study_space(
            study.directory, lambda: self.render_space(family_names, settings["space"])
        )
        spaces = {}
        for name in family_names:
            table_name = self._get_space_table_name(name)
            spaces[name] = load_space(
                path, dataset.task, has_categories(dataset.X), table_name, dataset.n_classes
            )
            check_model_names(get_family(name).create_estimator(dataset.task, seed), spaces[name])
        with self._open_earlier_study() as earlier:
            history = load_row_history(earlier, study, dataset) if earlier else None
            self.tuning_rows, self.test_rows, self.splits = self._split_rows(history)
            self._select_models(spaces)
            require_same_space(study, self.space)
            self._store_used_rows(history)
            if earlier and history:
                self._store_warm_start(earlier, history)
        self.warm_design = load_warm_design(study) or WarmDesign()
        self.warm_start: dict[str, Any] | None = study.get_metadata("warm_start")
        study.set_metadata(metric=self.metric, prefix=self.prefix)

    @property
    def test_features(self) -> pd.DataFrame:
        return self.dataset.X.iloc[self.test_rows]

    @functools.cached_property
    def row_timer(self) -> RowTimer:
        return RowTimer(self.dataset.X, self.dataset.schema)

    @staticmethod
    @abstractmethod
    def render_space(family_names: Sequence[str], space: str) -> str:
        """Return as TOML the `--space` called `space`, for `family_names`."""

    @staticmethod
    @abstractmethod
    def summarize(report: dict[str, Any]) -> str:
        """Return the terminal text for the `report` of a run."""

    @abstractmethod
    def create_finalizer(
        self, problem: Problem, config: SearchConfig, stored: StoredModel | None
    ) -> Finalizer:
        """Return the finalizer of a search on `problem`. `stored` is the study's saved model."""

    def create_search_problem(self) -> Problem:
        """Return the problem of `tuning_rows`, and store its target preparation in the study."""
        problem = self.create_problem(self.tuning_rows)
        return prepare_target(problem, self._study, self.settings["time"])

    def create_refit_all_problem(self, search_problem: Problem) -> Problem:
        """Return the problem of every row, with the target transform of `search_problem`."""
        problem = dataclasses.replace(
            self.create_problem(self.dataset.duplicates.order),
            estimator=search_problem.estimator,
            named_estimators=search_problem.named_estimators,
        )
        if search_problem.target_params is None:
            return problem
        outlier_rows = find_outlier_rows(problem.X, problem.y)
        return dataclasses.replace(
            problem, target_params=search_problem.target_params, outlier_rows=outlier_rows
        )

    def create_problem(self, rows: np.ndarray) -> Problem:
        dataset = self.dataset
        return Problem(
            self.pipeline,
            dataset.X.iloc[rows],
            dataset.y[rows],
            self.splits,
            self._scoring,
            None if dataset.weights is None else dataset.weights[rows],
            scales_target=self._scales_target,
            tunes_decision=True,
            groups=dataset.groups[rows],
            times=None if dataset.times is None else dataset.times[rows],
        )

    def extract_reusable_models(self, estimator: Any, fitted_on: str) -> ModelsByTrial:
        """Return the models in the saved `estimator` that a resumed search need not fit again."""
        return {}

    def describe_params(self, params: Params) -> tuple[str, Params]:
        """Return the name of the model that `params` configure, and their unprefixed form."""
        model_name = params.get(MODEL, self.settings["model"])
        values = {name: value for name, value in params.items() if name != MODEL}
        return model_name, remove_param_prefix(values, self.prefix or f"{model_name}__")

    def describe_best_by_model(self, trials: Sequence[Trial]) -> dict[str, dict[str, Any]] | None:
        """Return the `best_by_model` key of a run's result."""
        return None

    @abstractmethod
    def _select_models(self, spaces: Mapping[str, Space]) -> None:
        """Set `estimators`, `prefix` and `space` from the `spaces` of the requested families."""

    def _predicts_probabilities(self) -> bool:
        return hasattr(self.pipeline, "predict_proba")

    def _get_space_table_name(self, family_name: str) -> str | None:
        """Return the TOML table that holds the space of `family_name`. None is the top level."""
        return None

    def _choose_default_cv(self, row_count: int) -> str | int | float:
        return "auto"

    def _choose_default_metric(self) -> str:
        if self.dataset.classes is None:
            return "neg_root_mean_squared_error"
        if self.settings["space"] == "paper":
            return "accuracy"
        return "neg_log_loss" if self._predicts_probabilities() else "balanced_accuracy"

    def _open_earlier_study(self) -> contextlib.AbstractContextManager[Study | None]:
        """Open the study of `--warm-start`, unless this one has stored all that it needs of it."""
        directory = self.settings.get("warm_start")
        if directory is None or load_warm_design(self._study):
            return contextlib.nullcontext()
        return Study.open(Path(directory), is_copy=True)

    def _store_used_rows(self, history: RowHistory | None) -> None:
        if self._study.get_metadata("used_rows") is not None:
            return
        dataset, rows = self.dataset, self.tuning_rows
        if history:
            rows = np.union1d(rows, np.flatnonzero(history.uses == RowUse.TUNING))
        refit_rows = slice(None) if self.settings["refit_all"] else None
        records = create_records(dataset.X, dataset.schema.kinds, rows, refit_rows)
        write_used_rows(self._study, [*records, *(history.records if history else ())])

    def _store_warm_start(self, earlier: Study, history: RowHistory) -> None:
        model_name = None if self._get_space_table_name(self.family.name) else self.family.name
        design = create_warm_design(earlier, self.space, model_name, self.metric)
        is_used = history.uses == RowUse.TUNING
        counts = {"n_used_rows": is_used.sum(), "n_used_test_rows": is_used[self.test_rows].sum()}
        description = {"study": str(earlier.directory), "n_configurations": len(design.points)}
        description |= {name: int(n) if history.is_known else None for name, n in counts.items()}
        self._study.set_metadata(warm_start=description)
        store_warm_design(self._study, design)

    def _split_rows(self, history: RowHistory | None) -> tuple[np.ndarray, np.ndarray, list[Split]]:
        """Return the tuning rows, the test rows, and the validation splits of the tuning rows."""
        study, dataset, settings = self._study, self.dataset, self.settings
        seed, times, row_uses = settings["seed"], dataset.times, history.uses if history else None
        cv = int(settings["cv"]) if settings["cv"].isdecimal() else settings["cv"]
        test_split = (
            make_holdout_split(dataset.strata, dataset.groups, TEST_FRACTION, seed, row_uses)
            if times is None
            else make_time_holdout_split(times, TEST_FRACTION)
        )
        shuffled_split = tuple(map(dataset.shuffle_rows, test_split))
        ((rows, test_rows),) = get_or_store_splits(study, "test_split", [shuffled_split])
        if cv == "auto":
            cv = self._choose_default_cv(len(rows))
        splits = (
            make_splits(cv, dataset.strata[rows], dataset.groups[rows], seed, dataset.width)
            if times is None
            else make_time_splits(cv, times[rows], dataset.width)
        )
        return rows, test_rows, get_or_store_splits(study, "splits", splits)


def load_rows(folder: str | Path) -> tuple[pd.DataFrame, np.ndarray, np.ndarray | None]:
    """Read from a study's table the rows that its model was fitted on.

    Args:
        folder: The directory of a study that `jaxhpo run` created.

    Returns:
        The features `X`, the target `y` with classes as indices, and the sample weights or None.

    Raises:
        JaxhpoError: If the study has no test split yet, or its table is missing or has changed.
    """
    with Study.open(Path(folder)) as study:
        require_creator(study, "run")
        if not (split := study.read_arrays("test_split")):
            raise JaxhpoError(f"The study in {folder} has not begun.")
        dataset = read_dataset(study)
        rows = (
            dataset.duplicates.order if study.get_metadata("settings")["refit_all"] else split["0"]
        )
        rows = study.read_arrays("fitted_rows").get("indices", rows)
    weights = None if dataset.weights is None else dataset.weights[rows]
    return dataset.X.iloc[rows], dataset.y[rows], weights


def _get_fixed_threshold(settings: Settings, positive_index: int | None) -> float | None:
    """Return the threshold in `settings`, None for "auto", or the default if the key is absent."""
    if positive_index is None and settings.get("threshold", "auto") != "auto":
        raise JaxhpoError("--threshold is for a target with two classes.")
    threshold = settings.get("threshold", DEFAULT_THRESHOLD)
    return None if positive_index is None or threshold == "auto" else threshold
