"""Runs the rounds of an actor-critic's training, resumably."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from jaxhpo import agent
from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.files import write_atomically

logger = logging.getLogger(__name__)

_CHECKPOINT_INTERVAL_SECONDS = 20

# Maps a round's number, from 1, and the state before it to the new state and a mean reward.
type Round = Callable[[int, agent.A2CState], tuple[agent.A2CState, jax.Array]]


def run_rounds(
    run_round: Round, state: agent.A2CState, n_rounds: int, checkpoint_path: Path, fingerprint: str
) -> agent.A2CState:
    """Return `state` after `n_rounds`. A checkpoint is valid only for the same `fingerprint`."""
    completed_rounds = 0
    if checkpoint_path.exists():
        state, completed_rounds = _load_checkpoint(checkpoint_path, fingerprint, state)
    rewards, checkpoint_time = [], time.monotonic()
    for number in range(completed_rounds + 1, n_rounds + 1):
        state, reward = run_round(number, state)
        rewards.append(float(reward))
        if time.monotonic() - checkpoint_time > _CHECKPOINT_INTERVAL_SECONDS or number == n_rounds:
            with (
                write_atomically(checkpoint_path) as temporary_path,
                temporary_path.open("wb") as file,
            ):
                np.savez(file, *jax.tree.leaves(state), job=fingerprint, n_done=number)
            logger.info("Round %d of %d: mean reward %.4f", number, n_rounds, np.mean(rewards))
            rewards, checkpoint_time = [], time.monotonic()
    return state


def _load_checkpoint(
    path: Path, fingerprint: str, template: agent.A2CState
) -> tuple[agent.A2CState, int]:
    """Return the state in `path`, with the structure of `template`, and its completed rounds."""
    leaves, structure = jax.tree.flatten(template)
    with np.load(path) as arrays:
        if arrays["job"] != fingerprint:
            raise JaxhpoError(f"{path} is for other input or other options: delete it.")
        leaves = [arrays[f"arr_{index}"] for index in range(len(leaves))]
        return jax.tree.unflatten(structure, leaves), int(arrays["n_done"])
