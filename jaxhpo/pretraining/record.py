"""Records the fit times and predictions of a family's portfolio choices on a table."""

import itertools
import json
import math

import numpy as np

from jaxhpo.ensemble.blend import get_model_params
from jaxhpo.ensemble.blend_building import build_blend
from jaxhpo.ensemble.blend_retention import BlendRetention
from jaxhpo.ensemble.members import describe_member
from jaxhpo.ensemble.selection import select_constant
from jaxhpo.ensemble.validation import ValidationSet
from jaxhpo.io.dataset import Dataset
from jaxhpo.policies.spec import PolicySpec
from jaxhpo.pretraining.trial_runner import run_trials
from jaxhpo.search.model_design import ModelDesign
from jaxhpo.search.model_specs import (
    MIN_SPLIT_COUNT,
    attach_model_specs,
    choose_blend_cv,
    create_family_model_spec,
    load_blend_space,
)
from jaxhpo_envs.evaluation.cost_model import CostModel
from jaxhpo_envs.evaluation.model_set import ModelSet, join_spaces
from jaxhpo_envs.evaluation.problem import Problem
from jaxhpo_envs.evaluation.records import Store
from jaxhpo_envs.pools import LocalPool
from jaxhpo_envs.preprocessing.splits import make_holdout_split, make_splits, make_stratified_order
from jaxhpo_envs.replay.recordings import Recording
from jaxhpo_envs.replay.status import Choice
from jaxhpo_envs.replay.tables import N_ROWS
from jaxhpo_envs.scoring.scorers import Scoring

# By family and `Choice.effort`, the number of ranks to record.
_RANK_COUNTS = {
    "xgboost": {1.0: 6, 2.5: 6, 6.0: 4},
    "mlp": {1.0: 8, 3.0: 6, 8.0: 2},
    "svc": {1.0: 5},
    "logistic_regression": {1.0: 2},
    "ridge": {1.0: 2},
}
_DEFAULT_RANK_COUNTS = {1.0: 3}
_MAX_ROWS, _TEST_FRACTION, _MAX_TEST_ROWS = 48_000, 1 / 3, 4000


def record_trials(
    dataset: Dataset, family: str, seconds: float, n_workers: int
) -> Recording | None:
    """Fit the choices of `family`, cheapest first, until they have used `seconds` of CPU time.

    Returns None if every trial fails.
    """
    train_indices, test_indices = _split_rows(dataset)
    models = _create_model_set(dataset, family, train_indices)
    problem, X_test = models.problem, dataset.X.iloc[test_indices]
    rank_counts = _RANK_COUNTS.get(family, _DEFAULT_RANK_COUNTS).items()
    choices = [Choice(family, rank, effort) for effort, n in rank_counts for rank in range(n)]
    costs, policy_spec = CostModel(problem, LocalPool(n_workers)), PolicySpec.load("pretrained")
    factory = models.factories[family]
    design = ModelDesign(policy_spec, factory, costs, math.inf)

    def get_point(choice: Choice) -> np.ndarray:
        return models.embed_point(family, design.get_point(choice.rank, choice.effort))

    # The family's best guess is always recorded.
    choices[1:] = sorted(
        choices[1:], key=lambda c: models.create_spec(models.space.decode(get_point(c))).work
    )
    points = map(get_point, itertools.takewhile(lambda _: seconds > 0, choices))
    validation, retention = ValidationSet(problem), BlendRetention(costs, Store(), 1)
    ensemble_spec = select_constant(validation).plan
    records: list[tuple] = []
    # The cache holds the models of one trial, so trials run sequentially.
    for open_trial, trial in run_trials(models, retention, points, max_open_trials=1):
        if not retention.cache.top_trials:
            continue
        artifacts = retention.cache.top_trials.pop()
        member, valid_outputs = describe_member(validation, trial, artifacts.predictions)
        ensemble_spec |= {"members": [member | {"weight": 1.0}]}
        cached = {trial.number: artifacts.load_models()}
        model = build_blend(problem, ensemble_spec, n_workers, cached=cached)
        test_outputs = model.predict_proba(X_test) if problem.n_classes else model.predict(X_test)
        fit_seconds = [fit.cpu_seconds for fit in artifacts.fits]
        seconds -= sum(fit_seconds)
        choice, params = choices[trial.number], json.dumps(get_model_params(trial.params))
        outputs = _compress_outputs(valid_outputs), _compress_outputs(test_outputs)
        records.append((choice.rank, choice.effort, params, fit_seconds, open_trial.work, *outputs))
    if not records:
        return None
    valid_y = problem.y[np.concatenate([valid for _, valid in problem.splits])]
    targets = [valid_y, dataset.y[test_indices]]
    if problem.classes is not None:
        targets = [np.searchsorted(problem.classes, y) for y in targets]
    shape = len(train_indices), dataset.X.shape[1], problem.n_classes
    return Recording(*map(np.array, (*zip(*records, strict=True), *targets, shape)))


def _split_rows(dataset: Dataset) -> list[np.ndarray]:
    """Return the indices of the training rows and of the test rows."""
    indices = np.sort(make_stratified_order(dataset.strata)[:_MAX_ROWS])
    test_fraction = min(_TEST_FRACTION, _MAX_TEST_ROWS / len(indices))
    split = make_holdout_split(dataset.strata[indices], dataset.groups[indices], test_fraction, 0)
    return [indices[subset] for subset in split]


def _create_model_set(dataset: Dataset, family: str, row_indices: np.ndarray) -> ModelSet:
    """Return `family` with the space, metric and splits of a blend's search on `row_indices`."""
    metric = "neg_root_mean_squared_error" if dataset.classes is None else "neg_log_loss"
    space = load_blend_space(family, dataset)
    model_spec = create_family_model_spec(
        family, dataset.task, 0, dataset.schema.text, metric, space
    )
    groups = dataset.groups[row_indices]
    cv = choose_blend_cv(dataset, len(row_indices), None)
    splits = make_splits(cv, dataset.strata[row_indices], groups, 0)
    # A replay reads no more validation rows than these splits have.
    splits = splits[: max(MIN_SPLIT_COUNT, math.ceil(N_ROWS / len(splits[0][1])))]
    X, y = dataset.X.iloc[row_indices], dataset.y[row_indices]
    problem = Problem(
        model_spec.estimator, X, y, splits, Scoring.parse(metric), scales_target=True, groups=groups
    )
    return ModelSet(attach_model_specs(problem, {family: model_spec}), join_spaces({family: space}))


def _compress_outputs(outputs: np.ndarray) -> np.ndarray:
    """Return predicted values as one float32 column, and probabilities as float16 logarithms."""
    if outputs.ndim == 1:
        return outputs[:, None].astype(np.float32)
    return np.log(np.maximum(outputs, 1e-9)).astype(np.float16)
