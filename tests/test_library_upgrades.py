"""A study resumes after its libraries are upgraded, and a change by the user is still refused."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from xgboost import XGBClassifier

from jaxhpo import JaxhpoError, load_trials
from stored_searches import TRIAL_COUNT, ErrorCost, build_pipeline, fit_search

pytestmark = pytest.mark.filterwarnings("ignore")

SEARCHES = Path(__file__).with_name("stored") / "searches"
SAMPLES = sorted(path.relative_to(SEARCHES).as_posix() for path in SEARCHES.glob("*/*"))


def prepare_study(sample, tmp_path):
    """Return the program's name and its study. One under "current" is written now."""
    writer, name = sample.split("/")
    if writer == "current":
        fit_search(name, tmp_path / name)
    else:
        shutil.copytree(SEARCHES / sample, tmp_path / name)
    return name, tmp_path / name


@pytest.mark.parametrize("sample", SAMPLES)
def test_stored_study_resumes_with_its_trials(sample, tmp_path):
    name, storage = prepare_study(sample, tmp_path)
    stored_scores = load_trials(storage)["score"].tolist()
    search = fit_search(name, storage, max_trials=TRIAL_COUNT + 1)
    assert len(search.cv_results_["params"]) == TRIAL_COUNT + 1
    assert load_trials(storage)["score"].tolist()[:TRIAL_COUNT] == stored_scores


@pytest.mark.parametrize("sample", ["fingerprints/neighbors", "current/neighbors"])
def test_study_resumes_after_a_library_default_changes(sample, tmp_path, monkeypatch):
    name, storage = prepare_study(sample, tmp_path)
    monkeypatch.setitem(KNeighborsClassifier.__init__.__kwdefaults__, "leaf_size", 40)
    search = fit_search(name, storage)
    assert (search.n_fits_, search.best_estimator_[-1].leaf_size) == (0, 40)
    with pytest.raises(JaxhpoError, match="leaf_size"):
        fit_search(name, storage, estimator__model__leaf_size=50)


@pytest.mark.parametrize(
    ("sample", "overrides", "expected_name"),
    [
        ("descriptions/xgboost", {"estimator__max_depth": None}, "max_depth"),
        ("descriptions/xgboost", {"estimator__subsample": 0.5}, "subsample"),
        ("descriptions/xgboost", {"estimator__alpha": 2}, "alpha"),
        ("descriptions/xgboost", {"estimator": XGBClassifier(max_depth=2, n_estimators=3)}, "eta"),
        ("descriptions/logistic", {"estimator__model__tol": 1e-4}, "model > tol"),
        ("descriptions/logistic", {"estimator__model__alpha": 2.0}, "model > alpha"),
        ("descriptions/logistic", {"estimator__model__solver": "saga"}, "model > solver"),
        ("descriptions/logistic", {"scoring": "f1"}, "scoring"),
        (
            "descriptions/choices",
            {
                "param_distributions": {
                    "model": [LogisticRegression(max_iter=count) for count in (20, 30, 40, 60)]
                }
            },
            "space",
        ),
        ("fingerprints/encoded", {"estimator__n_estimators": None}, "n_estimators"),
        ("fingerprints/neighbors", {"estimator": build_pipeline(KNeighborsClassifier())}, "> p"),
        ("fingerprints/neighbors", {"scoring": ErrorCost(3.0)}, "weight"),
        ("fingerprints/auto", {"models": ["xgboost", "svc"]}, "estimator"),
        ("current/xgboost", {"estimator__max_depth": None}, "max_depth"),
        ("current/xgboost", {"estimator": XGBClassifier(max_depth=2, n_estimators=3)}, "eta"),
    ],
)
def test_change_by_the_user_is_rejected_by_name(sample, overrides, expected_name, tmp_path):
    name, storage = prepare_study(sample, tmp_path)
    with pytest.raises(JaxhpoError, match=f"{expected_name}.* since the study"):
        fit_search(name, storage, **overrides)


def test_study_of_xgboost_with_a_random_generator_resumes(tmp_path):
    generator = np.random.RandomState(0)
    fit_search("xgboost", tmp_path, estimator__random_state=generator)
    assert fit_search("xgboost", tmp_path, estimator__random_state=generator).n_fits_ == 0


def test_code_is_compared_again_after_resuming_on_another_python(tmp_path, monkeypatch):
    name, storage = prepare_study("fingerprints/neighbors", tmp_path)
    fit_search(name, storage)
    monkeypatch.setattr(ErrorCost.__call__, "__code__", (lambda self, model, X, y: 0.0).__code__)
    with pytest.raises(JaxhpoError, match="The scoring has changed"):
        fit_search(name, storage)
