"""What `SearchCV` has after its search: the refit, its attributes and its prediction methods."""

import copy
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any

from sklearn.base import MetaEstimatorMixin
from sklearn.utils import Tags, get_tags
from sklearn.utils.validation import check_is_fitted

from jaxhpo.ensemble.final_model import FinalModel
from jaxhpo.ensemble.refit_finalizer import RefitFinalizer
from jaxhpo.io.labels import unwrap_nullable
from jaxhpo.search.config import SearchConfig
from jaxhpo.search.cv_results import build_cv_results
from jaxhpo.search.estimator import (
    SearchEstimator,
    delegate_attribute,
    delegate_method,
    require_refit,
)
from jaxhpo.search.run import SearchResult
from jaxhpo_envs.errors import JaxhpoError, create_unknown_name_error
from jaxhpo_envs.evaluation.models import find_final_estimator, migrate_removed_params
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.evaluation.records import Trial
from jaxhpo_envs.evaluation.setup import (
    is_built_in,
)
from jaxhpo_envs.scoring.routing import is_routing, route_params
from jaxhpo_envs.scoring.scorers import SINGLE_SCORE_KEY, Scoring
from jaxhpo_envs.spaces import Params
from jaxhpo_envs.spaces.space import remove_param_prefix


class FittedSearch(MetaEstimatorMixin, SearchEstimator):
    """The base class of `SearchCV`, whose constructor sets the annotated parameters."""

    estimator: Any
    param_distributions: Any
    scoring: Any
    refit: bool | str | Callable[[dict[str, Any]], int]
    error_score: float | str
    best_index_: int

    def score(self, X: Any, y: Any = None, sample_weight: Any = None, **params: Any) -> float:
        """Score `best_estimator_` with the objective of the search.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame
            The rows to score.
        y : array-like or None
            The target of each row.
        sample_weight : array-like or None
            The weight of each row.
        **params
            Metadata for the scorers. Requires metadata routing.

        Returns
        -------
        score : float
            Greater is better, so a loss is negated.
        """
        require_refit(self, "score")
        check_is_fitted(self, "best_estimator_")
        scoring, routed, y = self._parse_scoring(), None, unwrap_nullable(y)
        if is_routing():
            params |= {} if sample_weight is None else {"sample_weight": sample_weight}
            routed, sample_weight = route_params(self, "score", scoring, params).score, None
        elif params:
            raise JaxhpoError(f"score takes {sorted(params)} only with metadata routing enabled.")
        return scoring.get_objective_score(
            scoring(self.best_estimator_, X, y, sample_weight, routed=routed)
        )

    predict = delegate_method("predict")
    predict_proba = delegate_method("predict_proba")
    predict_log_proba = delegate_method("predict_log_proba")
    decision_function = delegate_method("decision_function")
    score_samples = delegate_method("score_samples")
    transform = delegate_method("transform")
    inverse_transform = delegate_method("inverse_transform")
    classes_ = delegate_attribute("classes_")
    n_features_in_ = delegate_attribute("n_features_in_")
    feature_names_in_ = delegate_attribute("feature_names_in_")

    def __sklearn_tags__(self) -> Tags:
        tags, estimator_tags = super().__sklearn_tags__(), get_tags(self.estimator)
        tags.estimator_type = estimator_tags.estimator_type
        tags.classifier_tags = copy.deepcopy(estimator_tags.classifier_tags)
        tags.regressor_tags = copy.deepcopy(estimator_tags.regressor_tags)
        tags.input_tags.pairwise = estimator_tags.input_tags.pairwise
        tags.input_tags.sparse = estimator_tags.input_tags.sparse
        tags.input_tags.allow_nan = estimator_tags.input_tags.allow_nan
        return tags

    def _get_display_params(self, params: Params, prefix: str) -> Params:
        return migrate_removed_params(self.estimator, remove_param_prefix(params, prefix))

    def _parse_scoring(self) -> Scoring:
        return Scoring.parse(self.scoring, self.refit if isinstance(self.refit, str) else None)

    def _check_refit(self, metrics: list[str]) -> None:
        if self.refit is True:
            raise JaxhpoError(f"With several metrics, set refit to one of {metrics} or to False.")
        if isinstance(self.refit, str) and self.refit not in metrics:
            raise create_unknown_name_error("metric to refit on", self.refit, metrics)

    def _refit_best_trial(
        self, problem: Problem, result: SearchResult, config: SearchConfig
    ) -> FinalModel:
        if callable(self.refit):
            selected_trial = _list_result_trials(result)[self.best_index_]
            retained = [
                artifacts for artifacts in result.retained if artifacts.trial is selected_trial
            ]
            result = replace(
                result, best=selected_trial, members=[selected_trial.params], retained=retained
            )
            # Without a retained model of the chosen trial, the refit must run to completion.
            config = config if retained else replace(config, time_budget=None)
        started = time.monotonic()
        final = RefitFinalizer(problem, config).build_model(result)
        self.best_estimator_, self.refit_time_ = final.refit.model, time.monotonic() - started
        self.fitted_on_ = final.fitted_on
        if final.result.best is not result.best:
            self._set_result_attributes(final.result, problem)
        # The caller can do nothing about a deprecated name that a built-in space chose.
        builtin_names = result.best.params if is_built_in(self.param_distributions) else ()
        quoted_names = tuple(repr(name.rpartition("__")[2]) for name in builtin_names)
        for warning, file, line in final.refit.warnings:
            if not (isinstance(warning, FutureWarning) and str(warning).startswith(quoted_names)):
                warnings.warn_explicit(warning, type(warning), file, line)
        return final

    def _set_result_attributes(self, result: SearchResult, problem: Problem) -> None:
        metrics = list((result.best.sample or result.best.splits[0]).valid)
        self.multimetric_ = metrics != [SINGLE_SCORE_KEY]
        if self.multimetric_:
            self._check_refit(metrics)
        error_score = math.nan if isinstance(self.error_score, str) else self.error_score
        self.splits_, self.n_splits_ = list(problem.splits), len(problem.splits)
        user_prefix = find_final_estimator(self.estimator)[0]
        prefix = find_final_estimator(problem.estimator)[0].removesuffix(user_prefix)
        trials = [
            replace(trial, params=self._get_display_params(trial.params, prefix))
            for trial in _list_result_trials(result)
        ]
        self.cv_results_ = build_cv_results(trials, self.n_splits_, metrics, error_score)
        self.stop_reason_, self.n_fits_ = result.stop_reason, result.n_fits
        self.fit_device_ = result.fit_device
        scorers = {
            name: scorer.to_sklearn_scorer(self.estimator)
            for name, scorer in problem.scoring.scorers.items()
        }
        self.scorer_ = scorers.get(SINGLE_SCORE_KEY, scorers)

        if callable(self.refit):
            index = self.refit(self.cv_results_)
            if not isinstance(index, Integral):
                raise TypeError(f"refit must return an integer index, got {index!r}.")
            if int(index) not in range(len(trials)):
                raise IndexError(f"refit returned {index}, but cv_results_ has {len(trials)} rows.")
            self.best_index_ = int(index)
        else:
            self.best_index_ = _list_result_trials(result).index(result.best)
            self.best_score_ = result.best.reward
        self.best_params_ = trials[self.best_index_].params


def _list_result_trials(result: SearchResult) -> list[Trial]:
    """Return the trials of `cv_results_`, with `result.best` appended if it did not finish."""
    return result.trials + [result.best] * (result.best not in result.trials)
