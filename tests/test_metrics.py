"""The names of metrics, and their positive class."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer, get_scorer_names
from sklearn.svm import SVC

from jaxhpo import JaxhpoError
from jaxhpo_envs.scoring.metrics import get_metric_task, has_positive_class, resolve_metric_name
from jaxhpo_envs.scoring.scorers import Scoring


@pytest.mark.parametrize(
    ("text", "name", "task"),
    [
        ("RMSE", "neg_root_mean_squared_error", "regression"),
        ("neg_mae", "neg_mean_absolute_error", "regression"),
        ("mean_poisson_deviance", "neg_mean_poisson_deviance", "regression"),
        ("R2", "r2", "regression"),
        ("auc", "roc_auc", "classification"),
        ("LogLoss", "neg_log_loss", "classification"),
        ("log-loss", "neg_log_loss", "classification"),
        ("brier", "neg_brier_score", "classification"),
        ("f1_score", "f1", "classification"),
        ("mcc", "matthews_corrcoef", "classification"),
        ("rand_score", "rand_score", None),
    ],
)
def test_aliases_resolve_to_scorer_names(text, name, task):
    assert (resolve_metric_name(text), get_metric_task(text)) == (name, task)
    assert Scoring.parse(text).objective_name == name


def test_sklearn_names_are_unchanged_and_unknown_names_are_rejected():
    assert list(map(resolve_metric_name, get_scorer_names())) == get_scorer_names()
    with pytest.raises(JaxhpoError, match="Did you mean 'rmse'"):
        resolve_metric_name("rmsee")
    with pytest.raises(JaxhpoError, match="Unknown metric"):
        resolve_metric_name("neg_auc")


@pytest.mark.parametrize("model", [LogisticRegression(), SVC(kernel="linear", tol=1e-8)])
def test_class_0_as_positive_is_the_same_as_swapped_labels(model, binary):
    X, y = binary[0][:131], binary[1][:131]
    names = [name for name in get_scorer_names() if get_metric_task(name) == "classification"]
    excluded_words = ("samples", "top_k", "ovo", "ovr", "brier", "log_loss")
    names = [name for name in names if not any(word in name for word in excluded_words)]
    swapped = {name: get_scorer(name)(model.fit(X, 1 - y), X, 1 - y) for name in names}
    expected = {name: get_scorer(name)(model.fit(X, y), X, y) for name in names}
    assert Scoring.parse(names, positive=0)(model, X, y, None) == pytest.approx(swapped)
    assert Scoring.parse(names, positive=1)(model, X, y, np.ones(131)) == pytest.approx(expected)
    differing = [name for name in names if expected[name] != pytest.approx(swapped[name])]
    assert differing == list(filter(has_positive_class, names))
