"""The programs that wrote the studies in stored/searches. It also runs on older releases.

`python stored_searches.py DIRECTORY NAME...` writes the named studies.
"""

import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier

import jaxhpo

TRIAL_COUNT = 3


@dataclass
class ErrorCost:
    weight: float = 2.0

    def __call__(self, model, X, y):
        return -self.weight * np.mean(model.predict(X) != y)


def build_pipeline(model):
    return Pipeline([("scale", StandardScaler()), ("model", model)])


def build_search(name):
    if name == "auto":
        return jaxhpo.AutoClassifier(["xgboost", "logistic_regression"])
    if name == "xgboost":
        return jaxhpo.SearchCV(XGBClassifier(max_depth=2, eta=0.2, n_estimators=3))
    if name == "encoded":
        return jaxhpo.SearchCV(XGBClassifier(n_estimators=3), {"max_depth": [1, 2, 3, 4]})
    if name == "logistic":
        # `C=1.0` is the default in scikit-learn 1.9 only.
        return jaxhpo.SearchCV(build_pipeline(LogisticRegression(C=1.0, tol=0.01)))
    if name == "choices":
        models = [LogisticRegression(solver="lbfgs", max_iter=count) for count in (20, 30, 40, 50)]
        return jaxhpo.SearchCV(build_pipeline(LogisticRegression()), {"model": models})
    assert name == "neighbors"
    space = {"model__n_neighbors": [1, 3, 5, 7]}
    return jaxhpo.SearchCV(build_pipeline(KNeighborsClassifier(p=1)), space, scoring=ErrorCost())


def fit_search(name, storage, **overrides):
    index = np.arange(60)
    X = pd.DataFrame({"a": index * 7 % 13 / 4, "b": index * 5 % 11 / 4})
    if name in ("auto", "encoded"):
        X["city"] = np.array(["Oslo", "Rome", "Lima"])[index % 3]
    y = (index * 7 % 13 + index % 5 > 7).astype(int)
    settings = {"cv": 2, "agent": "random", "n_jobs": 1, "random_state": 0, "storage": storage}
    settings |= {"max_trials": TRIAL_COUNT} | overrides
    return build_search(name).set_params(**settings).fit(X, y)


if __name__ == "__main__":
    import stored_searches

    for name in sys.argv[2:]:
        stored_searches.fit_search(name, f"{sys.argv[1]}/{name}")
