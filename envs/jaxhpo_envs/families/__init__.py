"""Model families. Each is a module with a `FAMILY`, beside a TOML file of the same name.

A family's module imports its library only when it is used, so optional ones can be absent.
"""

import functools
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxhpo_envs.errors import create_unknown_name_error

if TYPE_CHECKING:
    from jaxhpo_envs.families.base import Family

FAMILY_DIRECTORY = Path(__file__).parent
FAMILY_NAMES = sorted({path.name.partition(".")[0] for path in FAMILY_DIRECTORY.glob("*.toml")})
AUTO, DEFAULT_ENSEMBLE_SIZE = "auto", 5


def get_auto_families(task: str) -> list[str]:
    """Return the families of `--model auto` for `task`, in the order of their first trials."""
    linear = "ridge" if task == "regression" else "logistic_regression"
    return ["xgboost", "mlp", linear, "extra_trees", "svc", "random_forest"]


def parse_family_names(model: str, task: str) -> list[str]:
    """Return the family names in `model`: names joined by "+", of which one may be "auto"."""
    groups = [get_auto_families(task) if name == AUTO else [name] for name in model.split("+")]
    return list(dict.fromkeys(name for group in groups for name in group))


def get_family(name: str) -> Family:
    """Return the family called `name`, or raise `JaxhpoError`."""
    if name not in FAMILY_NAMES:
        raise create_unknown_name_error("model", name, FAMILY_NAMES)
    return importlib.import_module(f"{__name__}.{name}").FAMILY


def get_estimator_family(estimator: Any) -> Family:
    """Return the family of `estimator`'s exact class, or else the generic `Family`.

    A subclass may fit differently, so it gets the generic one.
    """
    return _get_family_by_class(type(estimator).__module__, type(estimator).__name__)


@functools.cache
def _get_family_by_class(module: str, name: str) -> Family:
    from jaxhpo_envs.families.base import Family

    for family in map(get_family, FAMILY_NAMES):
        if family.has_class(module, name):
            return family
    return Family()
