"""Run the contestant that job.json names on the split in the working directory, for race.py.

Each `fit_` function returns a fitted model. Imports are inside the functions, as they are timed.
"""

import functools
import json
import math
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

from race_automl import (
    AutoGluon,
    fit_default_catboost,
    fit_flaml_automl,
    fit_lightgbm_script,
    fit_tfidf,
)
from race_entry import CORE_COUNT, Entry
from race_tuners import fit_flaml, fit_optuna, fit_sklearn_search


def fit_defaults(entry: Entry) -> Any:
    return entry.configure_pipeline({}, CORE_COUNT).fit(entry.X, entry.y)


def fit_search_cv(entry: Entry, **options: Any) -> Any:
    """Use only public names, so that this also runs on earlier releases."""
    from jaxhpo import SearchCV

    search = SearchCV(
        create_estimator(entry), scoring=entry.metric, cv="auto", random_state=entry.seed
    )
    return search.set_params(time_budget=entry.seconds_left, **options).fit(entry.X, entry.y)


def create_estimator(entry: Entry) -> Any:
    """Return the bare estimator of `entry.model`; only an SVC needs a pipeline, for scaling."""
    is_regression = entry.task == "regression"
    if entry.model == "xgboost":
        from xgboost import XGBClassifier, XGBRegressor

        return (XGBRegressor if is_regression else XGBClassifier)(random_state=entry.seed)
    if entry.model == "random_forest":
        from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

        forest_class = RandomForestRegressor if is_regression else RandomForestClassifier
        return forest_class(random_state=entry.seed)
    from sklearn.compose import TransformedTargetRegressor
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC, SVR

    from jaxhpo import TableEncoder

    regressor = TransformedTargetRegressor(SVR(), transformer=StandardScaler())
    return make_pipeline(TableEncoder("scaled", entry.task), regressor if is_regression else SVC())


def fit_auto(entry: Entry, **options: Any) -> Any:
    import jaxhpo

    model_class = jaxhpo.AutoRegressor if entry.task == "regression" else jaxhpo.AutoClassifier
    model = model_class(time_budget=entry.seconds_left, random_state=entry.seed, **options)
    return model.fit(entry.X, entry.y)


# These import nothing of jaxhpo, so that they can run in a virtualenv of their own.
AUTOML_PEERS: dict[str, Callable[[Entry], Any]] = {
    "autogluon": AutoGluon,
    "autogluon-bagged": lambda entry: AutoGluon(entry, num_bag_folds=5),
    "flaml-all": fit_flaml_automl,
}
BASELINES: dict[str, Callable[[Entry], Any]] = {
    "baseline": fit_search_cv,
    "baseline_auto": fit_auto,
}
CONTESTANTS: dict[str, Callable[[Entry], Any]] = {
    "jaxhpo": fit_search_cv,
    "jaxhpo-ensemble": lambda entry: fit_search_cv(entry, ensemble=4),
    "jaxhpo-paper": lambda entry: fit_search_cv(entry, agent="paper"),
    "jaxhpo-no-racing": lambda entry: fit_search_cv(entry, racing=False),
    "auto": fit_auto,
    "xgboost-blend": lambda entry: fit_auto(entry, models=["xgboost"]),
    "optuna": fit_optuna,
    "flaml": fit_flaml,
    "random-search": lambda entry: fit_sklearn_search(entry, halving=False),
    "halving-search": lambda entry: fit_sklearn_search(entry, halving=True),
    "defaults": fit_defaults,
    "lightgbm-script": fit_lightgbm_script,
    "catboost": fit_default_catboost,
    "tfidf": fit_tfidf,
    **BASELINES,
    **AUTOML_PEERS,
}


def main() -> None:
    job = json.loads(Path("job.json").read_text())
    import pandas as pd

    X = pd.read_parquet("train.parquet")
    y = X.pop(job["target"]).to_numpy()
    entry = Entry(job["model"], job["task"], X, y, job["start_time"] + job["budget"], job["seed"])
    model = CONTESTANTS[job["contestant"]](entry)
    seconds = time.time() - job["start_time"]

    from sklearn import metrics

    X = pd.read_parquet("test.parquet")
    y = X.pop(job["target"]).to_numpy()
    if entry.metric == "neg_log_loss":
        loss = metrics.log_loss(y, model.predict_proba(X), labels=sorted(set(entry.y)))
    elif entry.metric == "accuracy":
        loss = 1 - metrics.accuracy_score(y, model.predict(X))
    else:
        loss = math.sqrt(metrics.mean_squared_error(y, model.predict(X)))
    details: dict[str, Any] = {
        "n_trials": len(getattr(model, "cv_results_", {}).get("params", ())),
        "fitted_on": getattr(model, "fitted_on_", None),
        "params": getattr(model, "best_params_", None),
    }
    members = getattr(model, "members_", ())
    details["members"] = [(member["model"], round(member["weight"], 2)) for member in members]
    for n_rows, n_repeats in ((1, 5), (100_000, 1)) if job["times_predictions"] else ():
        rows, predict = (
            X.sample(n_rows, replace=True, random_state=0, ignore_index=True),
            model.predict,
        )
        times = timeit.repeat(functools.partial(predict, rows), number=1, repeat=n_repeats)
        details[f"seconds_for_{n_rows}"] = min(times)
    result = {"loss": float(loss), "seconds": seconds, **details}
    Path("result.json").write_text(json.dumps(result, default=str))


if __name__ == "__main__":
    main()
