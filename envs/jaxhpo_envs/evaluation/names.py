"""Checks that a space names only hyperparameters of its estimator."""

import difflib
import inspect
from typing import Any

from jaxhpo_envs.errors import create_unknown_name_error
from jaxhpo_envs.families import get_estimator_family
from jaxhpo_envs.preprocessing.encoding import TableEncoder
from jaxhpo_envs.spaces.space import ENCODER_PREFIX, Space

# A name that is this similar to a valid one is taken for a misspelling.
_MIN_SIMILARITY = 0.9


def check_model_names(estimator: Any, space: Space) -> None:
    """Like `check_names`, for the `space` of an `estimator` that gets an encoder before it."""
    model_names = space.remove_encoder_params().names
    check_names(estimator, model_names)
    encoder_names = [name for name in space.names if name not in model_names]
    check_names(TableEncoder(), [name.removeprefix(ENCODER_PREFIX) for name in encoder_names])


def check_names(estimator: Any, names: list[str]) -> None:
    """Raise `JaxhpoError` if one of `names` is misspelt, which XGBoost would silently ignore."""
    parts = {"": estimator} | {f"{name}__": value for name, value in estimator.get_params().items()}
    valid_names, open_prefixes = set(), set()
    for prefix, part in parts.items():
        if hasattr(part, "get_params") and not isinstance(part, type):
            # CatBoost's `get_params` lists only what was set.
            arguments = inspect.signature(type(part)).parameters.values()
            declared = {arg.name for arg in arguments if arg.kind is not arg.VAR_KEYWORD}
            family = get_estimator_family(part)
            valid_names |= {
                prefix + name for name in (*declared, *part.get_params(), *family.keyword_params)
            }
            if len(declared) < len(arguments) and not family.name:
                open_prefixes.add(prefix)
    for name in names:
        # Under a step that is itself searched, the valid names depend on the trial.
        if name in valid_names or any(name.startswith(f"{parent}__") for parent in names):
            continue
        # A class that takes any keyword may well know a name that is unlike those it lists.
        last = name.rpartition("__")[2]
        prefix = name.removesuffix(last)
        siblings = [other.removeprefix(prefix) for other in valid_names if other.startswith(prefix)]
        if prefix not in open_prefixes or difflib.get_close_matches(
            last, siblings, cutoff=_MIN_SIMILARITY
        ):
            raise create_unknown_name_error(
                f"hyperparameter of {type(estimator).__name__}", name, valid_names
            )
