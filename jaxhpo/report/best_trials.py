"""A study's best trials, the selected one, and the reason if that does not have the best score."""

from typing import Any

import pandas as pd

from jaxhpo.ensemble.blend import get_model_params
from jaxhpo.storage.database import Study
from jaxhpo_envs.evaluation.problem import MODEL
from jaxhpo_envs.spaces import Params
from jaxhpo_envs.spaces.space import remove_param_prefix

_BEST_TRIAL_COUNT = 10


def get_selected_number(outcome: dict[str, Any] | None, ranked: pd.DataFrame) -> int | None:
    """Return the trial number that `outcome` selects, or else the first in `ranked`, or None.

    `ranked` has the complete trials, best first.
    """
    if outcome and (outcome["winner"] is None or outcome["winner"] in ranked.index or ranked.empty):
        return outcome["winner"]
    return None if ranked.empty else int(ranked.index[0])


def describe_best_trials(
    study: Study, ranked: pd.DataFrame, selected_number: int | None
) -> list[dict[str, Any]]:
    """Return table rows for the first trials of `ranked`, and for trial `selected_number`."""
    prefix = study.get_metadata("prefix") or ""
    numbers = [
        number
        for rank, number in enumerate(ranked.index)
        if rank < _BEST_TRIAL_COUNT or number == selected_number
    ]
    return [
        {
            "number": number,
            "score": ranked["score"][number],
            "seconds": ranked["fit_seconds"].fillna(0)[number],
            **_split_model_params(params, prefix),
        }
        for number, params in zip(numbers, map(study.get_trial_params, numbers), strict=True)
    ]


def _split_model_params(params: Params, prefix: str) -> dict[str, Any]:
    """Return the `model` by whose name all other `params` are prefixed, if any, and the rest."""
    model = params.get(MODEL)
    if isinstance(model, str) and all(
        name == MODEL or name.startswith(f"{model}__") for name in params
    ):
        return {"model": model, "params": get_model_params(params)}
    return {"model": None, "params": remove_param_prefix(params, prefix)}


def explain_selection(study: Study, ranked: pd.DataFrame, selected_number: int | None) -> str:
    """Return why trial `selected_number` was selected, or "" if it has the best score."""
    outcome, result = study.get_metadata("ending") or {}, study.get_metadata("result") or {}
    if outcome.get("winner_kind") == "defaults":
        return "They scored better than every trial, or were the only one with a model in time."
    if (
        selected_number not in ranked.index
        or ranked["score"][selected_number] == ranked["score"].iloc[0]
    ):
        return ""
    top_number, parent = ranked.index[0], ranked["parent"][selected_number]
    if result.get("fitted_on") in ("splits", "sample"):
        return f"Trial {top_number} scored better, but had no model when the time ran out."
    if not study.get_metadata("is_finished") and outcome["stop_reason"] != "interrupted":
        return f"Trial {top_number} scored better, and the search has not yet chosen again."
    if pd.notna(parent):
        return (
            f"Trial {top_number} scored better, but by less than noise. The best of many scores"
            f" is optimistic, and the selected trial is trial {parent} with more trees or a lower"
            " learning rate, which nearly always helps on new rows."
        )
    return (
        f"Trial {top_number} scored better, but by less than noise, and this search chose among"
        " such near ties by more than the score."
    )
