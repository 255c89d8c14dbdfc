"""The stages of an XGBoost estimator, from the batched trainer that its fold's fits share."""

import functools
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from jaxhpo_envs.boosting import BatchedTrainer, build_table
from jaxhpo_envs.boosting.rounds import Trees
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.families.predictions import wrap_predictions
from jaxhpo_envs.families.stages import Request, Stage

# They do not change the trees.
_IGNORED_PARAMS = "device", "n_jobs", "verbosity", "validate_parameters", "eval_metric"
# The values that the trainer implements of the hyperparameters that it does not take.
_FIXED_PARAMS: dict[str, tuple[Any, ...]] = {
    "booster": ("gbtree",),
    "tree_method": ("auto", "hist"),
    "grow_policy": ("depthwise",),
    "multi_strategy": ("one_output_per_tree",),
    "max_leaves": (0,),
    "gamma": (0,),
}
_INVERSE_LINKS: dict[str, Any] = {
    "binary:logistic": expit,
    "multi:softprob": functools.partial(softmax, axis=0),
    "count:poisson": np.exp,
}


def run_batched_boosting(model: Any, request: Request, is_classifier: bool) -> Iterator[Stage]:
    """Yield a stage of `model` for each of `request.sizes`.

    Raises:
        JaxhpoError: If the trainer does not support the settings of `model`, or `request.fold`.
    """
    fold = request.fold
    if not math.isnan(model.missing) or model.feature_types is not None:
        raise JaxhpoError("The batched trainer supports neither missing= nor feature_types=.")
    if not model.enable_categorical and "category" in map(str, getattr(fold.X, "dtypes", ())):
        raise JaxhpoError("Columns of dtype category need enable_categorical=True.")
    params = {
        name: value
        for name, value in model.get_xgb_params().items()
        if name not in _IGNORED_PARAMS and value not in _FIXED_PARAMS.get(name, ())
    }
    objective, seed = params.pop("objective"), params.pop("random_state") or 0
    classes = np.unique(fold.y) if is_classifier else None
    if classes is not None and len(classes) > 2:
        objective = "multi:softprob"

    def create_trainer() -> tuple[BatchedTrainer, int]:
        table = build_table(
            fold.X,
            fold.y if classes is None else np.searchsorted(classes, fold.y),
            fold.weights,
            fold.inputs,
            objective,
            thread_count=request.control.threads,
        )
        return BatchedTrainer(table), fold.n_bytes

    trainer = request.cache.get_or_create((fold.key, "batched", objective), create_trainer)
    fit = trainer.start_fit(params, seed)
    trees: list[Trees] = []

    def build_model() -> tuple[Any, bytes] | None:
        return (model, bytes(trainer.export_model(fit, trees).save_raw("ubj"))) if trees else None

    chunk_rounds, row_stops = trainer.chunk_rounds, np.cumsum([len(X) for X in fold.inputs])
    chunk_count = math.ceil(request.sizes[-1] / chunk_rounds)
    chunks = trainer.batcher.iterate_results(fit, chunk_count, request.control)
    for index, chunk in enumerate(chunks):
        if index == 0:
            # Later fits are planned from this one's time, which must not include compiling.
            start_time = time.perf_counter()
        if request.model_bytes:
            trees.append(fit.copy_trees(chunk))
        for size in (size for size in request.sizes if (size - 1) // chunk_rounds == index):
            margins = np.asarray(chunk.margins)[(size - 1) % chunk_rounds]
            output = _INVERSE_LINKS.get(objective, np.array)(margins)
            output = output[0] if len(output) == 1 else np.ascontiguousarray(output.T)
            models = [wrap_predictions(part, classes) for part in np.split(output, row_stops)[:-1]]
            yield Stage(size, models, fold.inputs, time.perf_counter() - start_time, build_model)
