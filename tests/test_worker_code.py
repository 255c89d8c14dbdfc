"""Workers run the code that the caller has, whatever is on the disk."""

import importlib
import os
import sys

import pytest

from jaxhpo import SearchCV
from jaxhpo_envs.pools import LocalPool, modules
from test_pools import acquire_workers, call_worker, get_pid
from toys import ROWS

MODEL = """
import threading
from sklearn.base import BaseEstimator
import own_helper
from own_helper import COPIED

LOCK = threading.Lock()

class Model(BaseEstimator):
    def __init__(self, x=0):
        self.x = x
    def fit(self, X, y):
        return self
    def score(self, X, y):
        with LOCK:
            return {model_value} + own_helper.value() + COPIED
"""


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def write_module(name, source):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)
        importlib.invalidate_caches()

    write_module("own_model.py", MODEL.format(model_value=1))
    write_module(
        "own_helper.py", "from functools import cache\nCOPIED = 100\n@cache\ndef value(): return 10"
    )
    yield write_module
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


@pytest.fixture(params=["local", "dask"])
def pool(request):
    from jaxhpo_envs.pools.dask import DaskPool

    return LocalPool(2) if request.param == "local" else DaskPool(request.getfixturevalue("client"))


def run_in_workers(pool, function, kills_worker=False):
    """Return the result of `function` in all workers of `pool`, and their process IDs."""
    with acquire_workers(pool, function) as workers:
        if kills_worker:
            with pytest.raises(Exception, match="crashed"):
                call_worker(workers[0], lambda *_: os._exit(1))
        (result,) = {
            call_worker(worker, lambda job, control: job(None, None)) for worker in workers
        }
        return result, set(map(get_pid, workers))


@pytest.mark.slow
def test_workers_follow_reloads_and_ignore_file_edits(write_module, pool):
    model = importlib.import_module("own_model")
    write_module(
        "own_helper.py", "from functools import cache\nCOPIED = 200\n@cache\ndef value(): return 20"
    )
    first = run_in_workers(pool, model.Model().score)
    assert first[0] == 111
    write_module("own_model.py", "half an edit (")
    assert run_in_workers(pool, model.Model().score) == first
    assert run_in_workers(pool, model.Model().score, kills_worker=True)[0] == 111
    importlib.reload(model.own_helper)
    assert run_in_workers(pool, model.Model().score)[0] == model.Model().score(None, None) == 121
    write_module("own_model.py", MODEL.format(model_value=2))
    assert run_in_workers(pool, importlib.reload(model).Model().score)[0] == 222


def test_module_older_than_the_process_is_sent_as_first_read(write_module, monkeypatch):
    monkeypatch.setattr(modules, "_has_changed_since_start", lambda file: False)
    score = importlib.import_module("own_model").Model().score
    assert run_in_workers(LocalPool(2), score)[0] == 111
    write_module("own_model.py", MODEL.format(model_value=2))
    assert run_in_workers(LocalPool(2), score, kills_worker=True)[0] == 111


def test_search_after_reload_uses_the_new_class(write_module):
    model = importlib.import_module("own_model")
    for model_value in (1, 2):
        write_module("own_model.py", MODEL.format(model_value=model_value))
        search = SearchCV(importlib.reload(model).Model(), {"x": [0]}, cv=2, n_jobs=1).fit(*ROWS)
        assert search.best_score_ == 110 + model_value
        assert type(search.best_estimator_) is model.Model


def test_package_of_the_same_name_is_loaded_from_a_new_path(write_module, tmp_path, monkeypatch):
    for number in (1, 2):
        (tmp_path / str(number)).mkdir()
        write_module(f"{number}/own_package/__init__.py", "from .part import read")
        write_module(f"{number}/own_package/part.py", f"def read(*_): return {number}")
        monkeypatch.syspath_prepend(tmp_path / str(number))
        assert (
            run_in_workers(LocalPool(2), importlib.import_module("own_package").read)[0] == number
        )
        del sys.modules["own_package"], sys.modules["own_package.part"]


def test_module_imported_only_in_workers_is_reloaded(write_module):
    for number in (1, 22):
        write_module("own_late.py", f"VALUE = {number}")
        assert run_in_workers(LocalPool(2), lambda *_: __import__("own_late").VALUE)[0] == number


def test_reused_workers_get_the_callers_environment(monkeypatch):
    def read_environment(*_):
        return os.environ.get("OWN_SETTING"), os.environ["OMP_NUM_THREADS"]

    monkeypatch.setenv("OWN_SETTING", "on")
    first = run_in_workers(LocalPool(2), read_environment)
    monkeypatch.delenv("OWN_SETTING")
    assert (first[0], run_in_workers(LocalPool(2), read_environment)) == (
        ("on", "1"),
        ((None, "1"), first[1]),
    )
