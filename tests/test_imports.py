"""What may load what."""

import ast
import graphlib
import sys
from pathlib import Path

import pytest

from jaxhpo_envs.families import FAMILY_NAMES

ROOT = Path(__file__).parent.parent
ENV_LAYERS = """errors files imports caching spaces pools preprocessing network boosting families
    scoring replay curves evaluation jax_support moves fit_step point_env fit_env function_env
    move_wrapper replay_env curve_env"""
PRODUCT_LAYERS = """agent policies io search ensemble storage tables report pretraining
    search_results search_cv auto tuner minimizer training_minimizer optuna optuna_pruner cli
    __main__"""
LAYERS = [
    *(f"jaxhpo_envs.{name}" for name in ENV_LAYERS.split()),
    *(f"jaxhpo.{name}" for name in PRODUCT_LAYERS.split()),
]


def find_imported_names(module_path):
    names = set()
    for path in (
        module_path.rglob("*.py") if module_path.is_dir() else [module_path.with_suffix(".py")]
    ):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names |= {prefix + alias.name for alias in node.names}
    return names


@pytest.mark.parametrize("layer", LAYERS)
def test_each_layer_imports_only_from_those_before_it(layer):
    directory = ROOT / "envs" if layer.startswith("jaxhpo_envs") else ROOT
    ours = [
        name
        for name in find_imported_names(directory / layer.replace(".", "/"))
        if "jaxhpo" in name
    ]
    used = {".".join(name.split(".")[:2]) for name in ours}
    assert used <= set(LAYERS[: LAYERS.index(layer) + 1])


def test_modules_have_no_import_cycle():
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts): path
        for root, package in [(ROOT, "jaxhpo"), (ROOT / "envs", "jaxhpo_envs")]
        for path in (root / package).rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        names = find_imported_names(path)
        graph[module] = (names | {name.rpartition(".")[0] for name in names}) & paths.keys()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(paths)


def test_every_module_is_in_a_layer():
    paths = [*(ROOT / "jaxhpo").iterdir(), *(ROOT / "envs/jaxhpo_envs").iterdir()]
    modules = [path for path in paths if path.suffix == ".py" or (path / "__init__.py").exists()]
    names = {f"{path.parent.name}.{path.stem}" for path in modules if path.stem != "__init__"}
    assert names == set(LAYERS)


def test_the_agent_imports_only_array_libraries():
    names = {
        name
        for name in find_imported_names(ROOT / "jaxhpo/agent")
        if not name.startswith("jaxhpo.agent")
    }
    assert {name.split(".")[0] for name in names} - sys.stdlib_module_names == {
        "jax",
        "flax",
        "optax",
        "numpy",
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "banned"),
    [
        ("jaxhpo.cli", {"jax", "numpy", "sklearn", "joblib"}),
        ("jaxhpo.agent", {"sklearn", "gymnax"}),
        ("jaxhpo.optuna_pruner", {"jax", "sklearn"}),
        ("jaxhpo.training_minimizer, jaxhpo.tuner", {"sklearn", "gymnax", "optuna"}),
        ("jaxhpo_envs.evaluation.fitter, jaxhpo.tables.run", {"jax", "loky"}),
        (", ".join(f"jaxhpo_envs.families.{name}" for name in FAMILY_NAMES), {"jax", "jaxhpo"}),
        ("jaxhpo_envs.pools.hosting", {"jax", "sklearn", "jaxhpo"}),
        ("jaxhpo_envs; from jaxhpo_envs import *", {"jaxhpo"}),
    ],
)
def test_an_import_loads_only_what_it_needs(script, module, banned):
    loaded = script(f"import sys, {module}; print(*sys.modules)").split()
    assert banned & set(loaded) == set()
