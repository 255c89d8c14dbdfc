"""Logs each trial of a search as a child run in MLflow, in a local SQLite file.

It needs `mlflow`, or the lighter `mlflow-skinny` with `sqlalchemy` and `alembic`.
"""

import os

# MLflow reads this as it is imported.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import mlflow
from sklearn.datasets import load_wine
from xgboost import XGBClassifier

from jaxhpo import SearchCV


def log_trial(trial):
    with mlflow.start_run(run_name=f"trial {trial.number}", nested=True):
        mlflow.log_params(trial.params)
        mlflow.set_tag("state", trial.state.value)
        if trial.state == "complete":
            mlflow.log_metric("score", trial.reward)


mlflow.set_tracking_uri("sqlite:///mlflow.db")
with mlflow.start_run(run_name="search") as parent:
    search = SearchCV(XGBClassifier(), cv=2, max_trials=4, random_state=0, callbacks=[log_trial])
    search.fit(*load_wine(return_X_y=True))
    mlflow.log_params(search.best_params_)
    mlflow.log_metric("best_score", search.best_score_)

runs = mlflow.search_runs(filter_string=f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
print(runs[["tags.mlflow.runName", "tags.state", "metrics.score", "params.max_depth"]])
