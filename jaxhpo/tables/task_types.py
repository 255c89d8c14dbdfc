"""The two types of `TableTask`, and the only code that chooses between them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxhpo.ensemble.blend import get_model_params
from jaxhpo.ensemble.blend_building import ModelsByTrial, extract_member_models
from jaxhpo.ensemble.blend_finalizer import BlendFinalizer
from jaxhpo.ensemble.refit_finalizer import RefitFinalizer
from jaxhpo.search.config import SearchConfig
from jaxhpo.search.model_specs import (
    ModelSpec,
    attach_model_specs,
    choose_blend_cv,
    create_family_model_spec,
    select_models_within_budget,
)
from jaxhpo.storage.database import Study
from jaxhpo.storage.identity import to_json_params
from jaxhpo.tables.spaces import render_family_space, render_space_tables
from jaxhpo.tables.stored_model import StoredModel
from jaxhpo.tables.study_table import prepare_dataset
from jaxhpo.tables.summary import describe_blend, format_defaults_row, summarize_result
from jaxhpo.tables.task import TableTask
from jaxhpo_envs.evaluation.model_set import join_spaces
from jaxhpo_envs.evaluation.models import find_final_estimator
from jaxhpo_envs.evaluation.problem import MODEL, Problem
from jaxhpo_envs.evaluation.records import Trial
from jaxhpo_envs.families import DEFAULT_ENSEMBLE_SIZE, FAMILY_NAMES, get_family, parse_family_names
from jaxhpo_envs.spaces import Space


def get_task_type(model: str) -> type[TableTask]:
    """Return the type of task for `model`, the values of `--model` joined by "+"."""
    return SingleFamilyTask if model in FAMILY_NAMES else BlendTask


def load_task(study: Study) -> TableTask:
    """Read the table of `study`, and return the task that its settings describe."""
    settings = study.get_metadata("settings")
    task_type = get_task_type(settings["model"])
    if settings["ensemble"] is None:
        study.set_metadata(settings=settings | {"ensemble": task_type.default_member_count})
    dataset = prepare_dataset(study)
    return task_type(study, dataset, parse_family_names(settings["model"], dataset.task))


class SingleFamilyTask(TableTask):
    """Tunes one family, and refits its best trials."""

    default_member_count = 1

    @staticmethod
    def render_space(family_names: Sequence[str], space: str) -> str:
        (name,) = family_names
        return render_family_space(name, space)

    @staticmethod
    def summarize(report: dict[str, Any]) -> str:
        return summarize_result(report, score_rows=[format_defaults_row(report)])

    def create_finalizer(
        self, problem: Problem, config: SearchConfig, stored: StoredModel | None
    ) -> RefitFinalizer:
        return RefitFinalizer(
            problem,
            config,
            averages_folds=True,
            scores_defaults=True,
            defaults_can_win=self.settings["space"] == "wide",
            # The defaults are the same in every run of a study, so they are refitted once.
            refits_defaults=not self._study.read_arrays("default"),
            latency_limit=self.row_timer.create_limit(config.max_predict_ms),
        )

    def _select_models(self, spaces: Mapping[str, Space]) -> None:
        (space,) = spaces.values()
        self.estimators = {self.settings["model"]: self.pipeline}
        self.prefix = find_final_estimator(self.pipeline)[0]
        self.space = space.add_prefix(self.prefix)


class BlendTask(TableTask):
    """Tunes several families in one search, and blends their fold models."""

    default_member_count = DEFAULT_ENSEMBLE_SIZE
    _model_specs: dict[str, ModelSpec]

    @staticmethod
    def render_space(family_names: Sequence[str], space: str) -> str:
        return render_space_tables(family_names, space)

    @staticmethod
    def summarize(report: dict[str, Any]) -> str:
        return summarize_result(report, member_lines=describe_blend(report))

    def create_finalizer(
        self, problem: Problem, config: SearchConfig, stored: StoredModel | None
    ) -> BlendFinalizer:
        is_cv_default = self.settings["cv"] == "auto" and not self.settings["time"]
        plan, models = (stored.search_outcome.get("plan"), stored.models) if stored else (None, {})
        limit = self.row_timer.create_limit(config.max_predict_ms)
        return BlendFinalizer(problem, config, is_cv_default, plan, models, to_json_params, limit)

    def create_problem(self, rows: np.ndarray) -> Problem:
        return attach_model_specs(super().create_problem(rows), self._model_specs)

    def extract_reusable_models(self, estimator: Any, fitted_on: str) -> ModelsByTrial:
        # After --refit-all the saved models have been fitted on the test rows.
        return {} if self.settings["refit_all"] else extract_member_models(estimator, fitted_on)

    def describe_best_by_model(self, trials: Sequence[Trial]) -> dict[str, dict[str, Any]]:
        best: dict[str, dict[str, Any]] = {}
        for trial in sorted(
            (t for t in trials if t.splits), key=lambda t: (-len(t.splits), -t.reward)
        ):
            params = get_model_params(trial.params)
            entry = {"number": trial.number, "score": trial.reward, "params": params}
            best.setdefault(trial.params[MODEL], entry)
        return best

    def _predicts_probabilities(self) -> bool:
        return True

    def _get_space_table_name(self, family_name: str) -> str:
        return family_name

    def _choose_default_cv(self, row_count: int) -> int | float:
        seconds, settings = self.settings["time_budget"], self.settings
        # The folds of --time leave rows unseen, so they cannot be deferred.
        follows_clock = bool(seconds) and not (settings["max_trials"] or settings["time"])
        return choose_blend_cv(self.dataset, row_count, seconds, follows_clock)

    def _select_models(self, spaces: Mapping[str, Space]) -> None:
        settings, dataset = self.settings, self.dataset
        specs = {
            name: create_family_model_spec(
                name, dataset.task, settings["seed"], dataset.schema.text, self.metric, space
            )
            for name, space in spaces.items()
        }
        names = self._study.get_metadata("models") or select_models_within_budget(
            super().create_problem(self.tuning_rows), specs, settings["time_budget"]
        )
        self._study.set_metadata(models=names)
        self._model_specs = {name: specs[name] for name in names}
        self.estimators = {name: specs[name].estimator for name in names}
        self.excluded_families = [name for name in spaces if name not in names]
        self.family, self.pipeline = get_family(names[0]), specs[names[0]].estimator
        self.prefix, self.space = "", join_spaces({name: spaces[name] for name in names})
