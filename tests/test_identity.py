"""A study resumes only with the program that created it."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from sklearn.svm import SVC
from xgboost import XGBClassifier

from jaxhpo import Float, JaxhpoError, Tuner
from jaxhpo.storage.database import Study
from jaxhpo.storage.fingerprints import compute_fingerprint, find_change
from jaxhpo.storage.identity import require_same_space
from jaxhpo_envs.spaces import load_space

STORED = Path(__file__).with_name("stored")
PROGRAM = """
import functools, logging, re
import numpy as np
from scipy.stats import uniform
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import make_scorer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from jaxhpo import Float, SearchCV

POWER, WORDS, LOG = 2, {"a", "b", "c", "d"}, logging.getLogger("user")
PATTERN, RNG = re.compile("a+"), np.random.default_rng()
X, y = np.arange(20.0)[:, None], np.arange(20.0)

class Model(RegressorMixin, BaseEstimator):
    def __init__(self, link=None, table=None, a=0.0, b=0.0):
        self.link, self.table, self.a, self.b = link, table, a, b
    def fit(self, X, y, hook=None):
        self.mean_ = y.mean()
        return self
    def predict(self, X):
        return np.full(len(X), self.mean_)

class Halves:
    def __init__(self, cut):
        self.cut = cut
    def split(self, X, y=None, groups=None):
        yield np.arange(self.cut), np.arange(self.cut, len(X))
    def get_n_splits(self, *_):
        return 1

@np.vectorize
def offset(_):
    return 7

def loss(y, predicted, weight):
    LOG.debug(PATTERN.pattern, WORDS, RNG)
    for name in ["x", "y"]:
        if name in {"x", "q", "r"}:
            continue
    return weight * np.mean(abs(y - predicted) ** POWER) + offset(0)

def make_offset_scorer(bonus):
    return lambda model, X, y: model.score(X, y) + bonus

table = np.zeros(5000)
table[2500] = 1
frozen = FrozenEstimator(StandardScaler().fit(X[:9]))
search = SearchCV(
    make_pipeline(frozen, FunctionTransformer(lambda X: X + 3), Model(table=table)),
    {"model__link": [lambda v: v * 4, np.log1p], "model__a": Float(0, 1, start=0.5),
     "model__b": uniform(0, 1)},
    scoring={"custom": make_scorer(functools.partial(loss, weight=5)),
             "offset": make_offset_scorer(6)},
    cv=Halves(10), refit=False, max_trials=1, n_jobs=1, storage=STORAGE,
)
fit = lambda: search.fit(X, y, model__hook=lambda: 8)
"""


def run_program(source, study_directory):
    exec(source, namespace := {"__name__": "__main__", "STORAGE": study_directory})
    return namespace["fit"]()


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    run_program(PROGRAM, study_directory := tmp_path_factory.mktemp("study"))
    return study_directory


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_name"),
    [
        ("+ bonus", "- bonus", "scoring"),
        ("make_offset_scorer(6)", "make_offset_scorer(7)", "scoring.*bonus"),
        ("weight=5", "weight=6", "scoring.*weight"),
        ("= 2, {", "= 1, {", "scoring.*POWER"),
        ("return 7", "return 8", "scoring.*offset"),
        ('"d"}', '"e"}', "scoring.*WORDS"),
        ("X + 3", "X + 4", "estimator.*func"),
        ("table[2500]", "table[2501]", "estimator.*table"),
        ("X[:9]", "X[:8]", "estimator"),
        ("y.mean()", "y.max()", "estimator.*Model > fit"),
        ("    def predict", "    def score(self, X, y): return 0\n    def predict", "estimator"),
        ("v * 4", "v * 5", "space.*model__link"),
        ("np.log1p", "np.expm1", "space.*model__link"),
        ("start=0.5", "start=0.6", "space.*model__a > start"),
        ("uniform(0, 1)", "uniform(0, 2)", "space.*model__b"),
        ("Halves(10)", "Halves(11)", "cv.*cut"),
        ("np.arange(self.cut),", "np.arange(1, self.cut),", "cv.*split"),
        ("lambda X: X + 3", "functools.partial(np.add, 3)", "estimator.*func"),
        ("lambda: 8", "lambda: 9", "list of fit parameters.*hook"),
    ],
)
def test_change_is_rejected_by_name(study_directory, old_text, new_text, expected_name):
    assert PROGRAM.count(old_text) == 1
    with pytest.raises(JaxhpoError, match=f"^The {expected_name}.* since the study"):
        run_program(PROGRAM.replace(old_text, new_text), study_directory)


@pytest.mark.slow
def test_same_program_resumes_in_a_new_process_with_other_comments(study_directory, script):
    source = PROGRAM.replace(
        "\ndef loss(y, predicted, weight):",
        '\n\n# New.\ndef loss(y, predicted, weight):\n    """New."""\n',
    )
    assert script(f"STORAGE = {str(study_directory)!r}{source}print(fit().n_fits_)") == "0"


@pytest.mark.skipif(sys.version_info < (3, 15), reason="`lazy from` needs Python 3.15")
def test_scorer_may_use_lazy_imports_that_nothing_has_loaded_yet(tmp_path, script):
    output = script(f"""
        lazy from statistics import fmean
        from sklearn.dummy import DummyRegressor
        from jaxhpo import SearchCV

        def score(model, X, y):
            return fmean(model.predict(X))

        for _ in range(2):
            search = SearchCV(DummyRegressor(strategy="constant"), {{"constant": [1, 2]}}, score)
            search.set_params(cv=2, agent="grid", n_jobs=1, storage={str(tmp_path / "study")!r})
            print(search.fit([[0]] * 4, [0] * 4).best_score_, search.n_fits_, fmean([0]))
    """)
    assert output.splitlines() == ["2.0 4 0.0", "2.0 0 0.0"]


def test_fingerprint_depends_on_class_and_keywords_but_not_on_fitted_state_or_n_jobs(binary):
    def has_changed(stored, current):
        return find_change(compute_fingerprint(stored), compute_fingerprint(current)) is not None

    assert has_changed(XGBClassifier(), XGBClassifier(eta=0.1))
    assert has_changed(type("A", (), {})(), type("B", (), {})())
    assert not has_changed(XGBClassifier(), XGBClassifier(n_jobs=3))
    assert not has_changed(SVC(), SVC().fit(*binary))


def test_tuner_detects_a_changed_function_in_its_space(tmp_path):
    Tuner({"f": [lambda x: x], "x": Float(0, 1)}, storage=tmp_path).close()
    Tuner({"f": [lambda x: x], "x": Float(0.0, 1.0)}, storage=tmp_path).close()
    with pytest.raises(JaxhpoError, match=r"The space has changed \(in f > choices\)"):
        Tuner({"f": [lambda x: -x], "x": Float(0, 1)}, storage=tmp_path)


SPACE = """
kernel = ["a", "b"]
gamma = { type = "float", low = 0, high = 1, start = 0.5, when = { kernel = ["a"] } }
n = { type = "int", low = 1, high = 9, auto_size = true }
"""


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_name"),
    [("0.5", "0.6", "start"), ('["a"]', '["b"]', "when"), ("true", "false", "auto_size")],
)
def test_edited_space_file_is_rejected(tmp_path, old_text, new_text, expected_name):
    def check_space(text):
        (tmp_path / "custom.toml").write_text(text)
        require_same_space(study, load_space(tmp_path / "custom.toml"))

    with Study.open_or_create(tmp_path)[0] as study:
        check_space(SPACE)
        check_space(f"# A comment.{SPACE}")
        with pytest.raises(JaxhpoError, match=expected_name):
            check_space(SPACE.replace(old_text, new_text))


@pytest.mark.parametrize(
    "name", sorted(path.parent.name for path in STORED.glob("format[12]*/space.toml"))
)
def test_space_of_a_legacy_study_is_checked_against_its_trials(tmp_path, name):
    study_directory = shutil.copytree(STORED / name, tmp_path / name)
    with Study.open(study_directory, writable=True) as study:
        space = load_space(study_directory / "space.toml").add_prefix("model__")
        first_axis = space.axes[0]
        for changed_space in (
            space.fix_params({first_axis.name: None}),
            replace(space, axes=(replace(first_axis, dimension=Float(70, 80)), *space.axes[1:])),
        ):
            with pytest.raises(JaxhpoError, match="The space has changed"):
                require_same_space(study, changed_space)
        require_same_space(study, space)
