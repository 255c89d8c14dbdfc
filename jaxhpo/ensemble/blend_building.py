"""Builds a blend from its plan, with cached models where there are any."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jaxhpo.ensemble.blend import Blend, Plan
from jaxhpo.ensemble.refits import check_refits
from jaxhpo.ensemble.validation import fit_constant
from jaxhpo_envs.evaluation.problem import SPLIT, Problem
from jaxhpo_envs.evaluation.refitting import refit_configurations
from jaxhpo_envs.spaces import Params

# Fitted models by trial number, then by split. The split None is a refit on all the rows.
ModelsByTrial = Mapping[int, Mapping[int | None, Any]]


def build_blend(
    problem: Problem,
    plan: Plan,
    cores: int,
    deadline: float = math.inf,
    cached: ModelsByTrial | None = None,
    stored: ModelsByTrial | None = None,
) -> Blend:
    """Return the blend of `plan`, whose members then list their `model_splits`.

    A member is its fold models, unless those leave rows unseen. It is then one fit on
    all the rows, if that ends by `deadline` or the member has no other model.

    Args:
        cached, stored: The models from this search and from an earlier run. Any other model is
            made by the same seeded fit.
    """
    members, stored = plan["members"], stored or {}
    available = {**(cached or {}), **stored}
    models = [dict(available.get(member["number"], {})) for member in members]

    def fit_missing(splits_by_member: Sequence[Sequence[int | None]], deadline: float) -> None:
        keys = [
            (index, split)
            for index, splits in enumerate(splits_by_member)
            for split in splits
            if split not in models[index]
        ]
        configurations = [
            members[index]["params"] | ({} if split is None else {SPLIT: split})
            for index, split in keys
        ]
        fitted = _fit_models(problem, configurations, cores, deadline)
        for (index, split), model in zip(keys, fitted, strict=True):
            models[index] |= {} if model is None else {split: model}

    all_splits = range(len(problem.splits))
    splits_by_member: list[Sequence[int | None]] = [
        member.get("model_splits") or member.get("splits", all_splits) for member in members
    ]
    if problem.has_unseen_rows:
        fit_missing([[None]] * len(members), deadline)
        splits_by_member = [
            list(by_split) if by_split and None not in by_split else [None] for by_split in models
        ]
    fit_missing(splits_by_member, math.inf)
    pairs = zip(models, splits_by_member, strict=True)
    return _assemble_blend(
        problem, plan, [{s: by_split[s] for s in splits} for by_split, splits in pairs], stored
    )


def refit_blend(problem: Problem, plan: Plan, cores: int, deadline: float) -> Blend | None:
    """Return `plan` with each member fitted once on all the rows, or None after `deadline`."""
    models = _fit_models(problem, [member["params"] for member in plan["members"]], cores, deadline)
    if any(model is None for model in models):
        return None
    if "centre" in plan:
        plan = plan | {"centre": fit_constant(problem, problem.refit_rows)}
    return _assemble_blend(problem, plan, [{None: model} for model in models])


def extract_member_models(blend: Blend, fitted_on: str) -> ModelsByTrial:
    """Return the models of the complete trials in a saved `blend`."""
    models = {}
    for member, member_models in zip(blend.plan["members"], blend.estimators, strict=True):
        # A member of model format 3 does not list its splits.
        default_splits = [None] if fitted_on == "all" else range(len(member_models))
        if "splits" not in member and fitted_on != "sample":
            splits = member.get("model_splits", default_splits)
            models[member["number"]] = dict(zip(splits, member_models, strict=True))
    return models


def _fit_models(
    problem: Problem, configurations: Sequence[Params], cores: int, deadline: float
) -> list[Any]:
    """Return a model for each of `configurations`, or None if it misses `deadline`."""
    fits = check_refits(refit_configurations(problem, configurations, cores, deadline))
    return [fit and fit.model for fit in fits]


def _assemble_blend(
    problem: Problem,
    plan: Plan,
    models: Sequence[Mapping[int | None, Any]],
    stored_trials: Collection[int] = (),
) -> Blend:
    """Return the blend of `models`. Those with the same split and encoding share one encoder."""
    encoders: dict[Any, Any] = {}
    members = []
    for member, by_split in zip(plan["members"], models, strict=True):
        members.append(member | {"model_splits": list(by_split)})
        for split, model in (
            by_split.items() if problem.models[member["model"]].estimator_prefix else ()
        ):
            # Other versions of the libraries may have fitted a stored model's encoder.
            key = split, str(model[0].get_params()), member["number"] in stored_trials
            model.steps[0] = encoders.setdefault(key, model.steps[0])
    return Blend([list(by_split.values()) for by_split in models], plan | {"members": members})
