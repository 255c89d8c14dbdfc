"""The actor-critic with a network, an environment and a `scan` of your own, and a checkpoint.

Run it again, and it resumes from `agent.msgpack`.
"""

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import serialization

from jaxhpo import agent

N_ENVS, N_ARMS, N_UPDATES, UPDATES_PER_CHECKPOINT = 32, 4, 300, 100
KEY = jax.random.key(0)


class Network(nn.Module):
    """Any Linen module with these two methods."""

    def setup(self):
        self.body, self.actor, self.critic = nn.Dense(32), nn.Dense(N_ARMS), nn.Dense(1)

    def logits(self, obs):
        return self.actor(nn.relu(self.body(obs)))

    def value(self, obs):
        return self.critic(nn.relu(self.body(obs)))[:, 0]


def step(state, update_index):
    """One episode of one step in each environment: a cue shows which arm pays."""
    # The keys follow from the update's index, so the checkpoint needs none.
    cue_key, action_key = jax.random.split(jax.random.fold_in(KEY, update_index))
    cue = jax.random.randint(cue_key, N_ENVS, 0, N_ARMS)
    obs = jax.nn.one_hot(cue, N_ARMS)
    action = agent.act(action_key, state, obs)
    terminated = jnp.ones(N_ENVS, bool)
    row = agent.Rollout(obs, action, jnp.float32(action == cue), obs, terminated, ~terminated)
    return agent.update(state, jax.tree.map(lambda array: array[None], row))


@jax.jit
def run_updates(state, first_index):
    return jax.lax.scan(step, state, first_index + jnp.arange(UPDATES_PER_CHECKPOINT))


def train(checkpoint, n_updates):
    state = agent.init(KEY, Network(), jnp.zeros((N_ENVS, N_ARMS)), agent.A2CConfig(1e-2))
    update_count = 0
    if checkpoint.exists():
        state, update_count = serialization.from_bytes(
            (state, update_count), checkpoint.read_bytes()
        )
    while update_count < n_updates:
        state, metrics = run_updates(state, update_count)
        update_count += UPDATES_PER_CHECKPOINT
        temporary_path = checkpoint.with_suffix(".partial")
        temporary_path.write_bytes(serialization.to_bytes((state, update_count)))
        temporary_path.replace(checkpoint)
        print(f"after {update_count} updates: mean reward {metrics.mean_reward[-1]:.2f}")
    return state


if __name__ == "__main__":
    train(Path("agent.msgpack"), N_UPDATES)
