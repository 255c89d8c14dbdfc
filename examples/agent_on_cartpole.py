"""Trains jaxhpo's actor-critic on gymnax's CartPole."""

import gymnax
import jax

from jaxhpo import agent

env, env_params = gymnax.make("CartPole-v1")
reset_key, init_key, train_key, test_key = jax.random.split(jax.random.key(0), 4)

envs = agent.reset_envs(reset_key, env, env_params, n_envs=32)
untrained = agent.init(init_key, agent.ActorCritic(env.num_actions), envs.obs)
trained, _, metrics = agent.train(
    train_key, untrained, env, env_params, envs, n_updates=600, n_steps=16
)


def measure_episode_length(state):
    _, rollout = agent.collect_rollout(test_key, state, env, env_params, envs, n_steps=1000)
    return rollout.reward.size / (rollout.terminated | rollout.truncated).sum()


before, after = measure_episode_length(untrained), measure_episode_length(trained)
print(f"steps per episode: {before:.0f} before training, {after:.0f} after")
