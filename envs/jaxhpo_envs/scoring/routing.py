"""scikit-learn's metadata routing of the keywords of `fit` and `score`."""

from typing import Any, NamedTuple

import sklearn
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import (
    MetadataRouter,
    MethodMapping,
    get_routing_for_object,
    process_routing,
)

from jaxhpo_envs.scoring.scorers import Scoring
from jaxhpo_envs.spaces import Params
from jaxhpo_envs.spaces.space import remove_param_prefix


class Routed(NamedTuple):
    """The keywords for the estimator's `fit`, the splitter's `split`, and each scorer by name."""

    fit: Params
    split: Params
    score: dict[str, Params]


def is_routing() -> bool:
    return sklearn.get_config()["enable_metadata_routing"]


def make_router(owner: Any, estimator: Any, scoring: Scoring, cv: Any) -> MetadataRouter:
    """Return the router from `owner` to `estimator`, the scorers of `scoring` and `cv`."""

    def make_mapping(**callees: str) -> MethodMapping:
        methods = MethodMapping()
        for caller, callee in callees.items():
            methods.add(caller=caller, callee=callee)
        return methods

    scorers = {
        f"scorer_{name}": scorer.to_sklearn_scorer(estimator)
        for name, scorer in scoring.scorers.items()
    }
    # The splits that a string denotes accept groups, as a group splitter does.
    splitter = GroupKFold() if isinstance(cv, str) else cv
    return (
        MetadataRouter(owner=owner)
        .add(method_mapping=make_mapping(fit="fit"), estimator=estimator)
        .add(method_mapping=make_mapping(fit="score", score="score"), **scorers)
        .add(method_mapping=make_mapping(fit="split"), splitter=splitter)
    )


def route_params(owner: Any, method: str, scoring: Scoring, params: Params) -> Routed:
    """Route the `params` of `owner`'s `method`. Raise for a keyword that no consumer requests."""
    routed = process_routing(owner, method, **params)
    score = {name: dict(routed[f"scorer_{name}"]["score"]) for name in scoring.scorers}
    if method == "score":
        return Routed({}, {}, score)
    return Routed(dict(routed["estimator"]["fit"]), dict(routed["splitter"]["split"]), score)


def split_fit_params(pipeline: Pipeline, params: Params) -> tuple[Params, Params]:
    """Split the `params` of `pipeline.fit` into those of the earlier steps and of the final one."""
    name = pipeline.steps[-1][0]
    if params and is_routing():
        final_params = dict(process_routing(pipeline, "fit", **params)[name]["fit"])
        consumed_keys = get_routing_for_object(pipeline[:-1]).consumes("fit_transform", params)
        return {key: params[key] for key in consumed_keys}, final_params
    final_params = {key: value for key, value in params.items() if key.startswith(f"{name}__")}
    preprocessor_params = {key: value for key, value in params.items() if key not in final_params}
    return preprocessor_params, remove_param_prefix(final_params, f"{name}__")
