"""The `TableEncoder` steps of a pipeline, and the row metadata that their `fit` takes."""

import itertools
from typing import Any

from sklearn.pipeline import Pipeline

from jaxhpo_envs.preprocessing.encoding import TableEncoder
from jaxhpo_envs.scoring.routing import is_routing
from jaxhpo_envs.spaces import Params


def find_encoders(model: Any) -> dict[str, TableEncoder]:
    """Return the encoders in `model` that get its rows unchanged in number, by parameter prefix."""
    if type(model) is TableEncoder:
        return {"": model}
    steps = model.steps if isinstance(model, Pipeline) else []
    return {
        f"{name}__{prefix}": encoder
        for name, step in itertools.takewhile(lambda s: not hasattr(s[1], "fit_resample"), steps)
        for prefix, encoder in find_encoders(step).items()
    }


def route_to_encoders(model: Any, **metadata: Any) -> Params:
    """Return the keywords of `model.fit` that give its encoders each of `metadata` but None."""
    return {
        name if is_routing() else prefix + name: value
        for prefix in find_encoders(model)
        for name, value in metadata.items()
        if value is not None
    }
