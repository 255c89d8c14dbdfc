"""A drop-in for scikit-learn's `RandomizedSearchCV`."""

import contextlib
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.exceptions import FitFailedWarning

from jaxhpo.ensemble.refit_finalizer import RefitFinalizer
from jaxhpo.io.labels import unwrap_nullable
from jaxhpo.policies import DEFAULT_AGENT
from jaxhpo.search.callbacks import Callback, Callbacks
from jaxhpo.search.config import SearchConfig, python_config
from jaxhpo.search.progress import Progress
from jaxhpo.search.run import run_search
from jaxhpo.search_results import FittedSearch
from jaxhpo.storage.search_identity import read_searched_names
from jaxhpo.storage.stored_search import open_study, record_result
from jaxhpo.storage.warm_start import get_model_name, resolve_warm_design
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.frames import add_encoder_if_needed
from jaxhpo_envs.evaluation.gpu import select_fit_device
from jaxhpo_envs.evaluation.models import find_final_estimator
from jaxhpo_envs.evaluation.names import check_names
from jaxhpo_envs.evaluation.setup import (
    builtin_space,
    make_problem,
    needs_rescaling,
    resolve_space,
)
from jaxhpo_envs.families import get_estimator_family
from jaxhpo_envs.pools import count_workers, start_workers, stop_workers
from jaxhpo_envs.preprocessing.splits import choose_fold_count
from jaxhpo_envs.scoring.routing import is_routing, make_router, route_params
from jaxhpo_envs.scoring.scorers import SINGLE_SCORE_KEY
from jaxhpo_envs.spaces import Params, Space
from jaxhpo_envs.spaces.space import remove_param_prefix

__all__ = ["SearchCV", "builtin_space", "stop_workers"]


class SearchCV(FittedSearch):
    """Tunes an estimator's hyperparameters by cross-validation.

    Parameters
    ----------
    estimator : estimator or Pipeline
        One of a built-in family gets a `TableEncoder` if it cannot take a DataFrame as it is.
    param_distributions : dict, list of dicts, str, path or None
        Maps names to `Float`, `Int`, `Categorical`, lists or scipy distributions. None or "wide"
        is the family's built-in space, less whatever is set on the estimator; "paper" is the
        paper's, and a path is a TOML file.
    scoring : str, callable, list, dict or None
        As in scikit-learn. With several, `refit` names the objective, or else it is the first.
    cv : int, splitter, iterable, "auto", "holdout" or None
        None is five folds, or with no space a holdout on a large table.
        "auto" takes more folds on small tables and a holdout on large ones.
    n_envs : int
        The number of trials in progress at once.
    n_jobs : int or None
        The number of worker processes; -1 is all cores.
    max_trials, n_iter : int or None
        Two names for the limit on proposed configurations.
    time_budget : float or None
        Seconds for all of `fit`, refit included.
    trial_timeout : float or None
        Seconds for each fit of a trial. None adapts to the table and to the other fits.
    early_stop : bool
        Stop once the score no longer improves, also when there is a limit.
    agent : str
        The search policy: "pretrained", "paper", "random", "grid", or the path of weights.
    refit : bool, str or callable
        As in scikit-learn.
    random_state : int, RandomState or None
        With a seed, and one on the estimator, the result does not depend on `n_jobs`.
    storage : path or None
        A study directory. `fit` resumes the study that it holds, if any.
    client : distributed.Client or None
        Fit on this Dask cluster. The refit stays on this machine.
    error_score : float or "raise"
        The score reported for a failed trial, which is never selected.
    return_train_score : bool
        Add the scores on the training rows to `cv_results_`.
    pre_dispatch : int or str
        Has no effect. Workers share one copy of the data, and each gets one fit at a time.
    verbose : int
        Above 0, shows progress on standard error.
    target_score : float or None
        Stop once a trial reaches this.
    racing : bool or None
        Prune unpromising trials. None does so whenever `early_stop` is on, except on a grid
        or with a callable `refit`.
    ensemble : int
        Above 1, `best_estimator_` averages that many of the best configurations.
    callbacks : list of callables or None
        Each gets every trial as it ends, and stops the search by returning True.
    warm_start : path or None
        The directory of an earlier study, whose best configurations are tried first.
    fit_device : {"cpu", "gpu", "auto"}
        "gpu" fits the trials of XGBoost or the network together on a GPU. With row or column
        sampling, their scores then differ from a plain fit's as if it had another seed.

    Attributes
    ----------
    cv_results_, best_estimator_, best_params_, best_score_, best_index_, scorer_, n_splits_, \
refit_time_, multimetric_
        As in scikit-learn. `cv_results_` also has each trial's `state` and `error`.
    splits_ : list of pairs of arrays
        The training and validation row indices of each split.
    stop_reason_ : str
        Why the search stopped, such as "converged", "max_trials" or "time_budget".
    fitted_on_ : str
        The rows of `best_estimator_`: "all", or if time ran out "splits" or "sample".
    n_fits_ : int
        The fits that were started, not counting the refit.
    fit_device_ : str
        "gpu" if any trial was fitted on a GPU, or else "cpu".
    """

    def __init__(
        self,
        estimator: Any,
        param_distributions: Any = None,
        scoring: Any = None,
        cv: Any = None,
        n_envs: int = 16,
        n_jobs: int | None = -1,
        max_trials: int | None = None,
        time_budget: float | None = None,
        trial_timeout: float | None = None,
        early_stop: bool = True,
        agent: str = DEFAULT_AGENT,
        refit: bool | str | Callable[[dict[str, Any]], int] = True,
        random_state: Any = None,
        storage: str | Path | None = None,
        client: Any = None,
        *,
        n_iter: int | None = None,
        error_score: float | str = np.nan,
        return_train_score: bool = False,
        pre_dispatch: int | str = "2*n_jobs",
        verbose: int = 0,
        target_score: float | None = None,
        racing: bool | None = None,
        ensemble: int = 1,
        callbacks: Sequence[Callback] | None = None,
        warm_start: str | Path | None = None,
        fit_device: str = "cpu",
    ) -> None:
        self.estimator = estimator
        self.param_distributions = param_distributions
        self.scoring = scoring
        self.cv = cv
        self.n_envs = n_envs
        self.n_jobs = n_jobs
        self.max_trials = max_trials
        self.time_budget = time_budget
        self.trial_timeout = trial_timeout
        self.early_stop = early_stop
        self.agent = agent
        self.refit = refit
        self.random_state = random_state
        self.storage = storage
        self.client = client
        self.n_iter = n_iter
        self.error_score = error_score
        self.return_train_score = return_train_score
        self.pre_dispatch = pre_dispatch
        self.verbose = verbose
        self.target_score = target_score
        self.racing = racing
        self.ensemble = ensemble
        self.callbacks = callbacks
        self.warm_start = warm_start
        self.fit_device = fit_device

    def fit(self, X: Any, y: Any = None, *, groups: Any = None, **fit_params: Any) -> SearchCV:
        """Run the search, then refit the best configuration on all rows.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame
            The training rows.
        y : array-like or None
            The target of each row; None for unsupervised learning.
        groups : array-like or None
            The group of each row. No split has a group on both sides.
        **fit_params
            `sample_weight` goes to the last step's `fit` and the scorers, and other keywords to
            the estimator's `fit`. With metadata routing, each goes to the objects that request it.

        Returns
        -------
        self : SearchCV

        Raises
        ------
        JaxhpoError
            If a parameter is invalid, or no trial has a result.
        KeyboardInterrupt
            After Ctrl-C, with the results so far recorded and no refit.
        """
        config, y = self._create_config(time.monotonic()), unwrap_nullable(y)
        local_worker_count = config.pool.size if self.client is None else int(bool(self.refit))
        start_workers(
            local_worker_count,
            get_estimator_family(find_final_estimator(self.estimator)[1]).library,
        )
        estimator, prefix, space = self._prepare_estimator(X, y, fit_params)
        callbacks = Callbacks(
            self.callbacks or (), lambda params: self._get_display_params(params, prefix)
        )
        if is_routing():
            keywords = fit_params | ({} if groups is None else {"groups": groups})
            router = make_router(self, estimator, self._parse_scoring(), self.cv)
            metadata: Params = {
                "routed": route_params(router, "fit", self._parse_scoring(), keywords)
            }
        else:
            weights = fit_params.pop("sample_weight", None)
            fit_params = {prefix + name: value for name, value in fit_params.items()}
            metadata = {"groups": groups, "weights": weights, "fit_params": fit_params}
        problem = make_problem(
            estimator,
            X,
            y,
            scoring=self.scoring,
            objective=self._parse_scoring().objective,
            cv=self._resolve_cv(X),
            **metadata,
            score_training_rows=self.return_train_score,
            scales_target=needs_rescaling(self.estimator, self.param_distributions, y),
            random_state=config.seed,
        )
        if SINGLE_SCORE_KEY not in problem.scoring.scorers:
            self._check_refit(list(problem.scoring.scorers))
        model_name = get_model_name(find_final_estimator(self.estimator)[1])
        warm_design = resolve_warm_design(self.warm_start, self.storage, problem, space, model_name)
        config = replace(config, warm_design=warm_design)
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)

        with contextlib.ExitStack() as stack:
            progress = stack.enter_context(Progress(config)) if self.verbose else None
            store = None
            if self.storage is not None:
                # Metadata that is routed only to scorers and splitters must also be unchanged.
                row_metadata = (
                    [groups, *fit_params.values()] if is_routing() and fit_params else groups
                )
                study_context = open_study(
                    Path(self.storage), problem, space, config, self.cv, row_metadata
                )
                store, problem, config = stack.enter_context(study_context)
                # A study resumes in the unit of the target that its trials were fitted in.
                if not store.trials():
                    store.study.set_metadata(scales_target=problem.scales_target, prefix=prefix)
                store.study.set_metadata(model_name=model_name)
                problem = replace(
                    problem, scales_target=bool(store.study.get_metadata("scales_target"))
                )
                callbacks.skip_stored(store)
            problem, pool = select_fit_device(problem, config.pool, self.fit_device)
            config = replace(config, pool=pool, callbacks=[callbacks])
            finalizer = RefitFinalizer(problem, config)
            result = run_search(problem, space, config, finalizer, progress, store)
            callbacks.report_remaining_trials(result.trials)
            record_result(store, result, is_finished=result.stop_reason != "interrupted")
            self._set_result_attributes(result, problem)
            if failures := [trial for trial in result.trials if trial.has_failed]:
                message = f"{len(failures)} of {len(result.trials)} trials failed. The first, with"
                message += (
                    f" {remove_param_prefix(failures[0].params, prefix)}: {failures[0].error}"
                )
                warnings.warn(message, FitFailedWarning, stacklevel=2)
            if result.stop_reason == "interrupted":
                raise KeyboardInterrupt
            if self.refit and (final := self._refit_best_trial(problem, result, config)).note:
                record_result(store, final.result)
                warnings.warn(final.note, stacklevel=2)
        callbacks.warn_of_errors()
        return self

    def get_metadata_routing(self) -> Any:
        """Return the `MetadataRouter` of the estimator, the scorers and the splitter."""
        return make_router(self, self.estimator, self._parse_scoring(), self.cv)

    def _create_config(self, started: float) -> SearchConfig:
        if None not in (self.n_iter, self.max_trials) and self.n_iter != self.max_trials:
            raise JaxhpoError("n_iter and max_trials are the same setting: give only one.")
        if self.error_score != "raise" and not isinstance(self.error_score, Real):
            raise JaxhpoError(f"error_score must be a number or 'raise', got {self.error_score!r}.")
        return python_config(
            started,
            self.n_jobs,
            self.client,
            self.random_state,
            agent=self.agent,
            n_envs=self.n_envs,
            max_trials=self.max_trials if self.n_iter is None else self.n_iter,
            time_budget=self.time_budget,
            trial_timeout=self.trial_timeout,
            target_score=self.target_score,
            early_stop=self.early_stop,
            racing=False if self.racing is None and callable(self.refit) else self.racing,
            ensemble=self.ensemble,
            refit_cores=count_workers(self.n_jobs) if self.refit else 0,
            reports_partial_means=True,
            stop_on_error=self.error_score == "raise",
        )

    def _prepare_estimator(self, X: Any, y: Any, fit_params: Params) -> tuple[Any, str, Space]:
        """Return the estimator to fit on `X`, the prefix of the user's in it, and its space."""
        searched_names = read_searched_names(self.storage)
        space = resolve_space(self.estimator, self.param_distributions, X, searched_names, y)
        estimator = add_encoder_if_needed(self.estimator, X, space.axes, fit_params)
        if estimator is self.estimator:
            return estimator, "", space
        check_names(self.estimator, space.names)
        if estimator[0].encoding != "categories":
            space = resolve_space(self.estimator, self.param_distributions, None, searched_names, y)
        prefix = find_final_estimator(estimator)[0]
        return estimator, prefix, space.add_prefix(prefix)

    def _resolve_cv(self, X: Any) -> Any:
        """Return `cv`, or "auto" if `X` is large and neither `cv` nor a space was specified."""
        uses_defaults = self.cv is None and self.param_distributions is None
        shape = getattr(X, "shape", ())
        return (
            "auto"
            if uses_defaults and len(shape) == 2 and not choose_fold_count(*shape)
            else self.cv
        )
