"""The peers of hot_path.py, each set up for its best speed.

They have the hidden layers of `PrunerNetwork`, but their actors take all of the critic's inputs.
"""

from typing import Any, NamedTuple

from timing import measure_median_seconds, time_call

# As in jaxhpo.pretraining.pruner.
N_STEPS, _CRITIC_HIDDEN = 8, (32, 32)
_EPISODE_STEPS = 20


class Timing(NamedTuple):
    """One update called from Python; environment steps a second with updates included."""

    update_seconds: float
    steps_per_second: float
    compile_seconds: float = 0.0


def time_sb3(n_envs: int, duration: float, cores: int, device: str) -> Timing:
    """Time A2C on fixed observations, so that its environment costs far less than `CurveEnv`."""
    import numpy as np
    import torch
    from gymnasium import spaces
    from stable_baselines3 import A2C
    from stable_baselines3.common.vec_env import VecEnv

    from jaxhpo.pretraining.pruner import PrunerNetwork
    from jaxhpo_envs.curve_env import FEATURE_COUNT, HINDSIGHT_COUNT

    obs = np.random.default_rng(0).random((n_envs, FEATURE_COUNT + HINDSIGHT_COUNT), np.float32)

    class FixedEnv(VecEnv):
        def reset(self) -> Any:
            self.time = 0
            return obs

        def step_async(self, actions: Any) -> None:
            self.rewards = actions * (obs[:, 0] - 0.5)

        def step_wait(self) -> Any:
            self.time += 1
            done = np.full(n_envs, self.time % _EPISODE_STEPS == 0)
            return obs, self.rewards, done, [{}] * n_envs

        def get_attr(self, *args: Any, **kwargs: Any) -> Any:
            return [None] * n_envs

        close = set_attr = env_method = env_is_wrapped = get_attr

    torch.set_num_threads(cores)
    env = FixedEnv(n_envs, spaces.Box(0, 1, obs.shape[1:]), spaces.Discrete(2))
    widths = {"pi": list(PrunerNetwork.hidden), "vf": list(_CRITIC_HIDDEN)}
    model = A2C(
        "MlpPolicy",
        env,
        n_steps=N_STEPS,
        gae_lambda=0.95,
        ent_coef=0.01,
        policy_kwargs={"net_arch": widths},
        device="cuda" if device == "gpu" else "cpu",
    )
    n_steps = 20 * N_STEPS * n_envs
    model.learn(n_steps)
    learn_seconds = measure_median_seconds(
        lambda: model.learn(n_steps, reset_num_timesteps=False), duration
    )
    return Timing(measure_median_seconds(model.train, duration), n_steps / learn_seconds)


def time_rejax(env: Any, n_envs: int, duration: float) -> Timing:
    """Time PPO with one epoch of one minibatch, which is an A2C step, in the `CurveEnv` `env`."""
    import flax.linen as nn
    import jax
    import jax.numpy as jnp
    from gymnax.environments import spaces
    from rejax import PPO
    from rejax.algos.ppo import AdvantageMinibatch
    from rejax.networks import VNetwork

    from jaxhpo.pretraining.pruner import PrunerNetwork
    from jaxhpo_envs.curve_env import FEATURE_COUNT, HINDSIGHT_COUNT

    class FlatEnv:
        """rejax expects one array as an observation, and the `step` of gymnax before 1.0."""

        def __getattr__(self, name: str) -> Any:
            return getattr(env, name)

        def __deepcopy__(self, memo: Any) -> Any:
            return self

        def observation_space(self, params: Any) -> Any:
            return spaces.Box(-jnp.inf, jnp.inf, (FEATURE_COUNT + HINDSIGHT_COUNT,))

        def reset(self, *args: Any) -> Any:
            obs, state = env.reset(*args)
            return jnp.hstack([*obs.values()]), state

        def step(self, *args: Any) -> Any:
            obs, state, reward, terminated, truncated, info = env.step(*args)
            return jnp.hstack([*obs.values()]), state, reward, terminated | truncated, info

    ppo = PPO.create(
        env=FlatEnv(),
        num_envs=n_envs,
        num_steps=N_STEPS,
        num_epochs=1,
        num_minibatches=1,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": PrunerNetwork.hidden},
    ).replace(critic=VNetwork(_CRITIC_HIDDEN, nn.tanh))
    state = ppo.init_state(jax.random.PRNGKey(0))
    rollout = ppo.collect_trajectories(state)[1]
    n_updates = max(2, 20_000 // (n_envs * N_STEPS))

    @jax.jit
    def update(state: Any, rollout: Any) -> Any:
        last_value = ppo.critic.apply(state.critic_ts.params, state.last_obs)
        batch = AdvantageMinibatch(rollout, *ppo.calculate_gae(rollout, last_value))
        return ppo.update(state, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch))

    @jax.jit
    def train(state: Any) -> Any:
        return jax.lax.fori_loop(0, n_updates, lambda _, state: ppo.train_iteration(state), state)

    actions = (
        lambda: update(state, rollout).rng.block_until_ready(),
        lambda: train(state).rng.block_until_ready(),
    )
    first_call_seconds = sum(map(time_call, actions))
    update_seconds, train_seconds = (measure_median_seconds(action, duration) for action in actions)
    steps_per_second = n_updates * N_STEPS * n_envs / train_seconds
    return Timing(
        update_seconds, steps_per_second, first_call_seconds - update_seconds - train_seconds
    )
