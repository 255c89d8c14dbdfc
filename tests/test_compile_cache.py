"""What searches compile, import and leave in the cache directory."""

import os

import platformdirs
import pytest

from jaxhpo import Float, Tuner
from jaxhpo.search.compile_cache import prune_cache

pytestmark = pytest.mark.slow


def run_tuner(n_dims, n_envs):
    space = {f"x{index}": Float(-5, 5) for index in range(n_dims)}
    tuner = Tuner(space, seed=0, n_envs=n_envs)
    return tuner.optimize(lambda params: params["x0"] ** 2, n_envs + 8).value


def test_small_spaces_share_one_compiled_policy(compilations):
    run_tuner(n_dims=2, n_envs=8)
    compilations.clear()
    assert max(run_tuner(n_dims=1, n_envs=3), run_tuner(n_dims=7, n_envs=16)) < 1
    assert compilations == []


def test_search_imports_no_gymnax_and_another_host_adds_no_cache_file(script, tmp_path):
    def run_search(host_name):
        output = script(f"""
            import os, platform, sys
            os.environ["JAX_COMPILATION_CACHE_DIR"] = {str(tmp_path / "cache")!r}
            platform.node = lambda: {host_name!r}
            import jax
            from sklearn.dummy import DummyRegressor
            from jaxhpo import Float, SearchCV

            model, space = DummyRegressor(strategy="quantile"), {{"quantile": Float(0, 1)}}
            search = SearchCV(model, space, agent="random", cv=2, max_trials=4, n_jobs=1)
            search.fit([[0]] * 8, list(range(8)))
            print(*sys.modules)
        """)
        assert not {"gymnax", "gymnasium", "matplotlib", "seaborn"} & set(output.split())
        return sorted(path.name for path in (tmp_path / "cache").iterdir())

    file_names = run_search("first")
    assert sum(name.endswith(".jaxhpo-program") for name in file_names) == 3
    assert run_search("second") == file_names


@pytest.mark.parametrize("is_default_directory", [True, False])
def test_pruning_deletes_the_oldest_files_that_jaxhpo_owns(
    tmp_path, monkeypatch, is_default_directory
):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    if is_default_directory:
        monkeypatch.setattr(platformdirs, "user_cache_dir", lambda name: str(tmp_path))
    names = ["notes.txt", "jit_old-cache", "old.jaxhpo-program", "new.jaxhpo-program"]
    for timestamp, name in enumerate(names):
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, 200 << 20)
        os.utime(tmp_path / name, (timestamp, timestamp))
    prune_cache()
    expected = {"notes.txt", "new.jaxhpo-program"}
    expected |= set() if is_default_directory else {"jit_old-cache"}
    assert {path.name for path in tmp_path.iterdir()} == expected
