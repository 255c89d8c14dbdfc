"""The contestants of race.py that tune one family. Imports are timed, and so are inside them."""

import time
from typing import Any

from race_entry import CORE_COUNT, Entry

# Peers stop searching with this fraction of their time left, for the refit.
_REFIT_FRACTION = 0.1
_PROBE_FRACTION = 0.2


def fit_optuna(entry: Entry) -> Any:
    """TPE with a trial on each core, median pruning by fold, and XGBoost's early stopping.

    It gets jaxhpo's ranges and start values, and an encoder fitted on each fold's rows and labels.
    """
    import numpy as np
    import optuna
    from sklearn.metrics import get_scorer

    y, scorer, space = entry.y, get_scorer(entry.metric), entry.create_wide_space()
    folds = []
    for train, valid in entry.create_splits():
        encoder = entry.create_pipeline()[0]
        rows = encoder.fit_transform(entry.X.iloc[train], y[train])
        folds.append((rows, y[train], encoder.transform(entry.X.iloc[valid]), y[valid]))
    deadline = time.time() + (1 - _REFIT_FRACTION) * entry.seconds_left

    def evaluate_trial(trial: Any) -> float:
        params: dict[str, Any] = {}
        for axis in space.axes:
            if axis.is_active(params):
                params[axis.name] = _suggest_value(trial, axis.name, axis.dimension)
        scores, rounds = [], []
        for X_train, y_train, X_valid, y_valid in folds:
            model = entry.configure_pipeline(params, 1)[-1]
            if entry.model == "xgboost":
                model.set_params(
                    n_estimators=4000,
                    early_stopping_rounds=30,
                    callbacks=[_create_deadline_callback(deadline)],
                )
                model.fit(X_train, y_train, eval_set=[(X_valid, y_valid)], verbose=False)
                rounds.append(model.best_iteration + 1)
            else:
                model.fit(X_train, y_train)
            scores.append(scorer(model, X_valid, y_valid))
            trial.report(np.mean(scores), len(scores))
            is_late = time.time() > deadline and trial.number >= CORE_COUNT
            if len(scores) < len(folds) and (trial.should_prune() or is_late):
                raise optuna.TrialPruned
        trial.set_user_attr(
            "iterations", {"n_estimators": round(np.mean(rounds))} if rounds else {}
        )
        return float(np.mean(scores))

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=entry.seed),
        pruner=optuna.pruners.MedianPruner(),
    )
    study.enqueue_trial(space.decode(space.start()))
    study.optimize(evaluate_trial, timeout=deadline - time.time(), n_jobs=CORE_COUNT)
    best_params = study.best_params | study.best_trial.user_attrs["iterations"]
    return entry.configure_pipeline(best_params, CORE_COUNT).fit(entry.X, entry.y)


def fit_flaml(entry: Entry) -> Any:
    """AutoML on the one family, from its data-driven starting points."""
    from flaml import AutoML

    automl = AutoML()
    automl.fit(
        entry.X,
        entry.y,
        task=entry.task,
        metric="rmse" if entry.task == "regression" else "log_loss",
        estimator_list=["xgboost", "xgb_limitdepth"] if entry.model == "xgboost" else ["rf"],
        starting_points="data",
        time_budget=entry.seconds_left,
        n_jobs=CORE_COUNT,
        seed=entry.seed,
        verbose=0,
    )
    return automl


def fit_sklearn_search(entry: Entry, halving: bool) -> Any:
    """Run random search in batches until the deadline, as it has no time budget parameter.

    With `halving`, such batches only set `n_candidates`, and do not count against the budget.
    """
    from scipy import stats
    from sklearn.experimental import enable_halving_search_cv  # noqa: F401
    from sklearn.model_selection import HalvingRandomSearchCV, RandomizedSearchCV

    from jaxhpo_envs.evaluation.models import find_final_estimator

    def create_distribution(spec: Any) -> Any:
        if isinstance(spec, list):
            return spec
        low, high, log = spec
        if isinstance(low, int):
            return sorted({round(low * (high / low) ** (n / 20)) for n in range(21)})
        return stats.loguniform(low, high) if log else stats.uniform(low, high - low)

    pipeline = entry.configure_pipeline({}, 1)
    rounds = {"n_estimators": (50, 1000, True)} if entry.model == "xgboost" else {}
    prefix = find_final_estimator(pipeline)[0]
    space = {
        prefix + name: create_distribution(spec) for name, spec in (entry.space | rounds).items()
    }
    options = {"scoring": entry.metric, "n_jobs": CORE_COUNT, "random_state": entry.seed}
    seconds, start_time = (1 - _REFIT_FRACTION) * entry.seconds_left, time.time()
    batch = RandomizedSearchCV(
        pipeline, space, n_iter=2 * CORE_COUNT, cv=entry.create_splits(), refit=False, **options
    )
    batch_results: list[tuple[float, dict[str, Any]]] = []
    while (
        time.time() < start_time + seconds * (_PROBE_FRACTION if halving else 1)
        or not batch_results
    ):
        batch.set_params(random_state=1000 * entry.seed + len(batch_results)).fit(entry.X, entry.y)
        batch_results.append((batch.best_score_, batch.best_params_))
    if not halving:
        best_params = max(batch_results, key=lambda result: result[0])[1]
        return (
            entry.configure_pipeline({}, CORE_COUNT).set_params(**best_params).fit(entry.X, entry.y)
        )
    n_full_trials = int(len(batch_results) * batch.n_iter * seconds / (time.time() - start_time))
    candidate_count = 2 * max(n_full_trials, batch.n_iter)
    search = HalvingRandomSearchCV(
        pipeline, space, n_candidates=candidate_count, min_resources="exhaust", **options
    )
    return search.fit(entry.X, entry.y)


def _suggest_value(trial: Any, name: str, dimension: Any) -> Any:
    if hasattr(dimension, "choices"):
        return trial.suggest_categorical(name, dimension.choices)
    suggest = trial.suggest_int if type(dimension).__name__ == "Int" else trial.suggest_float
    return suggest(name, dimension.low, dimension.high, log=dimension.log)


def _create_deadline_callback(deadline: float) -> Any:
    from xgboost.callback import TrainingCallback

    class Deadline(TrainingCallback):
        def after_iteration(self, model: Any, epoch: int, evals_log: Any) -> bool:
            return epoch > 0 and time.time() > deadline

    return Deadline()
