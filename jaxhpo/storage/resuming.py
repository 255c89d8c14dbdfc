"""Updating the limits of a study when it is resumed."""

from collections.abc import Mapping
from typing import Any

from jaxhpo.storage.database import Study
from jaxhpo_envs.errors import JaxhpoError

_LIMITS = ("max_trials", "time_budget", "target_score")
# An extended search makes at least this many more trials before it can count as converged again.
_MIN_EXTENSION_TRIALS = 40
_CREATOR_HINTS = {
    "run": "`jaxhpo run`; go on with `jaxhpo resume`",
    "SearchCV": "SearchCV; go on by calling its fit again",
    "Auto": "an AutoClassifier or AutoRegressor; go on by calling its fit again",
    "Tuner": "a Tuner; go on by giving it to a Tuner again",
}


def require_creator(study: Study, created_by: str) -> None:
    """Raise `JaxhpoError` unless `study` was created by the front end `created_by`."""
    if (actual := study.get_metadata("maker")) != created_by:
        raise JaxhpoError(f"The study in {study.directory} was made by {_CREATOR_HINTS[actual]}.")


def reopen_study(study: Study, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Mark `study` as running, and return its settings updated with `changes`.

    A new limit for a finished study replaces all the previous limits, which it may have reached. A
    new `trial_timeout` makes the trials that timed out run again.
    """
    settings = study.get_metadata("settings")
    n_trials = study.count_trials()
    if (changes.get("max_trials") or n_trials) < n_trials:
        raise JaxhpoError(
            f"The trial limit is a total, and the study in {study.directory}"
            f" already has {n_trials}."
        )
    if study.get_metadata("is_finished") and changes.keys() & {*_LIMITS, "early_stop"}:
        settings |= dict.fromkeys(_LIMITS) | {"min_trials": n_trials + _MIN_EXTENSION_TRIALS}
    if changes.keys() & set(_LIMITS):
        settings["n_refined"] = study.fetch_rows("SELECT count(parent) FROM trials")[0][0]
    if changes.get("trial_timeout", settings["trial_timeout"]) != settings["trial_timeout"]:
        with study.open_transaction() as connection:
            connection.execute("DELETE FROM fits WHERE json_extract(details, '$.timed_out')")
            connection.execute(
                "UPDATE trials SET state = 'running', error = NULL, ended = NULL, details = '{}'"
                " WHERE state = 'timed_out' AND parent IS NULL"
            )
    settings |= changes
    study.set_metadata(settings=settings, is_finished=False)
    return settings
