"""Estimators that choose their models too, and blend them."""

import contextlib
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin, RegressorMixin, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxhpo.ensemble.blend import describe_plan_members
from jaxhpo.ensemble.blend_finalizer import BlendFinalizer
from jaxhpo.io.dataset import Dataset, Roles, build_dataset
from jaxhpo.io.labels import choose_positive_class, unwrap_nullable
from jaxhpo.policies import DEFAULT_AGENT
from jaxhpo.search.callbacks import Callback, Callbacks
from jaxhpo.search.config import SearchConfig, python_config
from jaxhpo.search.cv_results import build_cv_results
from jaxhpo.search.estimator import SearchEstimator
from jaxhpo.search.model_specs import (
    ModelSpec,
    attach_model_specs,
    choose_blend_cv,
    create_family_model_spec,
    load_blend_space,
    select_models_within_budget,
)
from jaxhpo.search.progress import Progress
from jaxhpo.search.run import run_search
from jaxhpo.storage.identity import to_json_params
from jaxhpo.storage.row_timer import RowTimer
from jaxhpo.storage.search_identity import read_searched_names
from jaxhpo.storage.stored_search import open_study, read_study_metadata, record_result
from jaxhpo.storage.table_model import TableModel
from jaxhpo.storage.used_rows import create_records, write_used_rows
from jaxhpo.storage.warm_start import get_model_name, resolve_warm_design
from jaxhpo.tables.target import describe_target, prepare_target
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.frames import build_member_pipeline
from jaxhpo_envs.evaluation.gpu import select_fit_device
from jaxhpo_envs.evaluation.model_set import join_spaces
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.evaluation.setup import make_problem, resolve_space
from jaxhpo_envs.families import (
    DEFAULT_ENSEMBLE_SIZE,
    get_auto_families,
)
from jaxhpo_envs.pools import start_workers
from jaxhpo_envs.preprocessing.column_matching import is_positional, select_columns
from jaxhpo_envs.preprocessing.column_table import ColumnTable
from jaxhpo_envs.preprocessing.raw_table import RawTable, ReadOptions, to_pandas, to_records
from jaxhpo_envs.preprocessing.splits import make_splits
from jaxhpo_envs.scoring.scorers import SINGLE_SCORE_KEY, Scoring
from jaxhpo_envs.spaces.space import ENCODER_PREFIX

_TARGET, _WEIGHT, _GROUP = "<target>", "<sample_weight>", "<groups>"


class _Auto(SearchEstimator):
    """Searches several families of models on a raw table, and blends their fold models.

    Parameters
    ----------
    models : list or None
        Names of families, or pairs of an estimator and its space. None is those of `--model auto`.
    scoring : str, callable or None
        One metric. None is log-loss, or the root mean squared error.
    cv : "auto", "holdout", int, splitter or iterable
        The validation splits. "auto" is five folds, or a holdout for a large table.
    time_budget : float or None
        Seconds for all of `fit`.
    max_trials : int or None
        The maximum number of trials, over all the models.
    ensemble : int or None
        The maximum member count; 1 gives the best single model. None is five.
    early_stop, agent, n_envs, n_jobs, random_state, storage, client, callbacks, verbose, warm_start
        As in `SearchCV`.
    fit_device : {"auto", "cpu", "gpu"}
        Where the trials of XGBoost and the network fit. "auto" is currently the CPU.
    max_predict_ms : float or None
        The milliseconds in which the blend must predict one row, as measured during `fit`. If no
        trial meets that, the quickest is the only member, and `fit` warns.

    Attributes
    ----------
    members_ : list of dicts
        Each member's `model`, `params` and `weight`, by descending weight.
    cv_results_, best_params_, best_score_
        Of the trials, as in `SearchCV`. The parameter `model` names each one's family.
    valid_score_ : float or None
        The blend's score on the rows that selected it, which is optimistic.
    stop_reason_ : str
        Why the search ended, as in `SearchCV`.
    fit_device_ : str
        "gpu" if any trial was fitted on a GPU, or else "cpu".
    """

    _task: ClassVar[str]
    _default_metric: ClassVar[str]
    classes_: np.ndarray
    _column_labels: Sequence[Any]

    def __init__(
        self,
        models: Sequence[Any] | None = None,
        scoring: Any = None,
        cv: Any = "auto",
        time_budget: float | None = None,
        max_trials: int | None = None,
        ensemble: int | None = None,
        early_stop: bool = True,
        agent: str = DEFAULT_AGENT,
        n_envs: int = 16,
        n_jobs: int | None = -1,
        random_state: Any = None,
        storage: str | Path | None = None,
        client: Any = None,
        callbacks: Sequence[Callback] | None = None,
        verbose: int = 0,
        warm_start: str | Path | None = None,
        fit_device: str = "auto",
        max_predict_ms: float | None = None,
    ) -> None:
        self.models, self.scoring, self.cv = models, scoring, cv
        self.time_budget, self.max_trials, self.ensemble = time_budget, max_trials, ensemble
        self.early_stop, self.agent, self.n_envs, self.n_jobs = early_stop, agent, n_envs, n_jobs
        self.random_state, self.storage, self.client = random_state, storage, client
        self.callbacks, self.verbose, self.warm_start = callbacks, verbose, warm_start
        self.fit_device, self.max_predict_ms = fit_device, max_predict_ms

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Search the models, and blend the best trials.

        After Ctrl-C, blend the finished trials and raise `KeyboardInterrupt`.

        Parameters
        ----------
        X : DataFrame or array of shape (n_samples, n_features)
            A frame may hold categories, dates, text and missing values.
        y : array of shape (n_samples,)
            The target.
        sample_weight : array of shape (n_samples,) or None
            Row weights, for fits and scores.
        groups : array of shape (n_samples,) or None
            Group labels. No split separates the rows of a group.

        Returns
        -------
        self
        """
        config, callbacks = self._create_config(), Callbacks(self.callbacks or ())
        start_workers(config.pool.size if self.client is None else 0, "xgboost")
        dataset = self._read_dataset(X, y, sample_weight, groups)
        study_directory = None if self.storage is None else Path(self.storage)
        excluded_models = read_study_metadata(study_directory, "left_out")
        # A study that started with unnormalized weights continues with them.
        if normalizes_weights := excluded_models is None or read_study_metadata(
            study_directory, "normalizes_weights"
        ):
            dataset = dataset.normalize_weights()
        problem = self._create_problem(dataset, config, groups)
        model_specs = self._create_model_specs(dataset, config, str(problem.scoring.objective_name))
        if excluded_models is None:
            excluded_models = sorted(
                model_specs.keys()
                - select_models_within_budget(problem, model_specs, config.time_budget)
            )
        model_specs = {
            name: model_specs[name] for name in model_specs if name not in excluded_models
        } or model_specs
        problem = attach_model_specs(problem, model_specs)
        space = join_spaces({name: spec.space for name, spec in model_specs.items()})
        warm_design = resolve_warm_design(self.warm_start, self.storage, problem, space, None)
        config = replace(config, warm_design=warm_design)

        with contextlib.ExitStack() as stack:
            progress = stack.enter_context(Progress(config)) if self.verbose else None
            store = None
            if study_directory is not None:
                study_context = open_study(
                    study_directory, problem, space, config, self.cv, groups, "Auto"
                )
                store, problem, config = stack.enter_context(study_context)
                store.study.set_metadata(
                    left_out=excluded_models, normalizes_weights=normalizes_weights
                )
                write_used_rows(store.study, create_records(dataset.X, dataset.schema.kinds))
                callbacks.skip_stored(store)
            study = store.study if store else None
            problem = prepare_target(problem, study)
            if problem.outlier_rows:
                warnings.warn(next(describe_target(problem)), stacklevel=2)
            problem, pool = select_fit_device(problem, config.pool, self.fit_device)
            config = replace(config, pool=pool, callbacks=[callbacks])
            limit = RowTimer(dataset.X, dataset.schema).create_limit(config.max_predict_ms)
            finalizer = BlendFinalizer(
                problem,
                config,
                is_cv_default=self.cv in ("auto", None),
                stored_plan=((study and study.get_metadata("ending")) or {}).get("plan"),
                to_stored_params=to_json_params,
                latency_limit=limit,
            )
            result = run_search(problem, space, config, finalizer, progress, store)
            callbacks.report_remaining_trials(result.trials)
            final = finalizer.build_model(result)
            record_result(store, final.result, is_finished=result.stop_reason != "interrupted")
        plan, best = final.refit.model.plan, final.result.best
        self.model_ = TableModel(final.refit.model, dataset.schema)
        self.members_, self.valid_score_ = describe_plan_members(plan), plan["score"]
        self.cv_results_ = build_cv_results(
            result.trials or [best], len(problem.splits), [SINGLE_SCORE_KEY], np.nan
        )
        self.best_params_, self.best_score_ = best.params, best.reward
        self.stop_reason_, self.fit_device_ = result.stop_reason, result.fit_device
        callbacks.warn_of_errors()
        if final.note:
            warnings.warn(final.note, stacklevel=2)
        if limit and (row_ms := limit.measure_ms(final.refit.model)) > limit.max_ms:
            warnings.warn(
                f"One row takes {row_ms:.1f} ms, which exceeds max_predict_ms={limit.max_ms:g}."
                " Where no trial meets the limit, the quickest is the only member.",
                stacklevel=2,
            )
        if result.stop_reason == "interrupted":
            raise KeyboardInterrupt
        return self

    def export_onnx(self, path: str | Path) -> float:
        """Write the blend to `path` as one verified ONNX graph, as a loaded model's method does.

        Returns the graph's maximum difference from this model. For an array `X`, the inputs are
        named x0, x1 and so on.
        """
        check_is_fitted(self, "model_")
        return self.model_.export_onnx(path)

    def _create_config(self) -> SearchConfig:
        return python_config(
            time.monotonic(),
            self.n_jobs,
            self.client,
            self.random_state,
            agent=self.agent,
            n_envs=self.n_envs,
            max_trials=self.max_trials,
            time_budget=self.time_budget,
            early_stop=self.early_stop,
            ensemble=DEFAULT_ENSEMBLE_SIZE if self.ensemble is None else self.ensemble,
            max_predict_ms=self.max_predict_ms,
            allows_constant=True,
        )

    def _to_frame(self, X: Any, reset: bool) -> pd.DataFrame:
        """Return `X` under the schema's names: `feature_names_in_`, or else x0, x1 and so on."""
        if hasattr(X, "columns"):
            X = to_pandas(X)
            labels = None if reset else getattr(self, "feature_names_in_", self._column_labels)
            if labels is not None and not is_positional(X.columns, labels):
                if hasattr(self, "feature_names_in_"):
                    return X
                X = select_columns(X, labels)
            validate_data(self, X, reset=reset, skip_check_array=True)
        else:
            X = pd.DataFrame(validate_data(self, X, reset=reset, ensure_all_finite="allow-nan"))
        if reset:
            self._column_labels = list(X.columns)
        names = getattr(self, "feature_names_in_", [f"x{index}" for index in range(X.shape[1])])
        return X.set_axis(names, axis=1)

    def _read_features(self, X: Any) -> ColumnTable:
        check_is_fitted(self, "model_")
        # The keys of records are matched by name, unless the columns in `fit` had no names.
        records = to_records(X)
        if records is None or not hasattr(self, "feature_names_in_"):
            X = self._to_frame(X if records is None else pd.DataFrame(records), reset=False)
        return self.model_.read(RawTable.from_rows(X), ReadOptions())

    def _read_dataset(self, X: Any, y: Any, weights: Any, groups: Any) -> Dataset:
        if y is None:
            raise JaxhpoError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        frame, y = self._to_frame(X, reset=True), column_or_1d(unwrap_nullable(y), warn=True)
        check_consistent_length(frame, y, weights, groups)
        if len(y) == 1:
            raise JaxhpoError("There is only 1 sample.")
        role_values = {_TARGET: self._encode_target(y), _WEIGHT: weights, _GROUP: groups}
        role_columns = {
            name: pd.Series(np.asarray(values))
            for name, values in role_values.items()
            if values is not None
        }
        table = RawTable.from_frame(frame.reset_index(drop=True))
        table = replace(table, columns={**table.columns, **role_columns})
        weight, group = (name if name in role_columns else None for name in (_WEIGHT, _GROUP))
        dataset = build_dataset(table, Roles(_TARGET, self._task, (), weight, group), ReadOptions())
        for name in dataset.target_leakage_columns:
            warnings.warn(f"The column {name!r} alone gives the target away.", stacklevel=3)
        return dataset

    def _encode_target(self, y: np.ndarray) -> np.ndarray:
        return check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")

    def _create_problem(self, dataset: Dataset, config: SearchConfig, groups: Any) -> Problem:
        """Return the problem of `dataset`, with `self` as a placeholder for its estimator."""
        X, y, cv, positive, times = dataset.X, dataset.y, self.cv, None, None
        if dataset.classes is not None:
            # The user's scorers and estimators may name labels. As objects they would be slow.
            labels = np.array(self.classes_.tolist())
            y, class_index = labels[y], choose_positive_class(y, list(map(str, labels)), None)
            # Where 1 is a label, it is the positive one, as in scikit-learn.
            positive = (
                None if class_index is None or 1 in labels.tolist() else labels[class_index].item()
            )
        spec = self._default_metric if self.scoring is None else self.scoring
        scoring = Scoring.parse(spec, positive=positive)
        if SINGLE_SCORE_KEY not in scoring.scorers:
            raise JaxhpoError("A blend is chosen for one metric, so scoring cannot be several.")
        if cv is None or cv in ("auto", "holdout") or isinstance(cv, int | np.integer):
            cv = (
                choose_blend_cv(dataset, len(y), config.time_budget, config.follows_clock)
                if cv in ("auto", None)
                else cv
            )
            splits = make_splits(cv, dataset.strata, dataset.groups, config.seed or 0)
        else:
            user_problem = make_problem(self, X, y, cv=cv, groups=groups)
            splits, times = list(user_problem.splits), user_problem.times
        return Problem(
            self,
            X,
            y,
            splits,
            scoring,
            dataset.weights,
            scales_target=True,
            tunes_decision=True,
            groups=dataset.groups,
            times=times,
        )

    def _create_model_specs(
        self, dataset: Dataset, config: SearchConfig, metric: str
    ) -> dict[str, ModelSpec]:
        models = get_auto_families(self._task) if self.models is None else self.models
        if isinstance(models, str) or not len(models):
            raise JaxhpoError(f"models must be a list of one model or more, got {models!r}.")
        seed, text, model_specs = (config.seed or 0) % 2**31, dataset.schema.text, {}
        stored_names = read_searched_names(self.storage) or set()
        for model in models:
            if isinstance(model, str):
                space = load_blend_space(model, dataset)
                # A study continues without the hyperparameters that it started without.
                new_names = (n for n in space.names if f"{model}__{n}" not in stored_names)
                space = space.fix_params(dict.fromkeys(new_names)) if stored_names else space
                spec = create_family_model_spec(model, self._task, seed, text, metric, space)
                # One that started without searched encodings has no n-grams either.
                if stored_names and f"{model}__{ENCODER_PREFIX}statistics" not in stored_names:
                    spec = create_family_model_spec(model, self._task, seed, (), metric, space)
                    spec.estimator[0].set_params(text=text)
                model_specs[model] = spec
                continue
            if not (
                isinstance(model, tuple | list) and len(model) == 2 and hasattr(model[0], "fit")
            ):
                raise JaxhpoError(
                    f"A model is a name, or an estimator and its space; got {model!r}."
                )
            estimator, space = model[0], resolve_space(model[0], model[1], dataset.X)
            if is_classifier(estimator) != is_classifier(self):
                raise JaxhpoError(f"{type(estimator).__name__} is not for {self._task}.")
            name = get_model_name(estimator)
            name += f"_{len(model_specs) + 1}" * (name in model_specs or name in models)
            if isinstance(estimator, Pipeline):
                model_specs[name] = ModelSpec(estimator, "", space)
            else:
                kinds = {
                    column: dataset.schema.kinds.get(column)
                    for column in dataset.schema.columns[: self.n_features_in_]
                }
                pipeline = build_member_pipeline(estimator, self._task, kinds, space.names)
                model_specs[name] = ModelSpec(pipeline, "model__", space)
        return model_specs

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


class AutoClassifier(ClassifierMixin, _Auto):
    __doc__ = _Auto.__doc__
    _task, _default_metric = "classification", "neg_log_loss"

    def predict(self, X: Any) -> np.ndarray:
        """Return a label from `classes_` for each row of `X`, which has the columns of `fit`.

        `X` may also be a list with a dict for each row, or one such dict.
        """
        features = self._read_features(X)
        return self.model_.estimator.predict(features).astype(self.classes_.dtype)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the `(n_samples, n_classes)` probabilities for `X`, in `classes_` order."""
        features = self._read_features(X)
        return self.model_.estimator.predict_proba(features)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy of `predict(X)` for the labels `y`, weighted by `sample_weight`."""
        return super().score(X, unwrap_nullable(y), sample_weight)

    def _encode_target(self, y: np.ndarray) -> np.ndarray:
        if pd.isna(y).any():
            raise JaxhpoError("Input y contains NaN or another missing label.")
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        return codes


class AutoRegressor(RegressorMixin, _Auto):
    __doc__ = _Auto.__doc__
    _task, _default_metric = "regression", "neg_root_mean_squared_error"

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted value for each row of `X`, which has the columns of `fit`.

        `X` may also be a list with a dict for each row, or one such dict.
        """
        features = self._read_features(X)
        return self.model_.estimator.predict(features)
