"""`minimize`, `Tuner` and the agent under a mesh, in a process with two CPU devices."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.extended]

SOURCE = """
import json
import gymnax, jax, jax.numpy as jnp, numpy as np
from jax import P
from jaxhpo import Float, Tuner, agent, minimize

mesh, results = jax.make_mesh((2,), ("device",)), {}
key, space = jax.random.key(0), {"x": Float(-5, 5)}
keys, centers = jax.random.split(key), np.float32([-2, 3])

def search(key, center, **options):
    def objective(params):
        return (params["x"] - center) ** 2, params["x"]
    return minimize(objective, space, key, 8, 5, has_aux=True, **options).best_aux

def shard(function, in_specs, out_specs):
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs))

def run_tuner():
    return Tuner(space, seed=0, agent="paper").optimize(lambda params: params["x"] ** 2, 12).value

with jax.set_mesh(mesh):
    results["with_mesh"] = [search(jax.random.key(0), 1.0, agent="random"), run_tuner()]
    results["pretrained"] = search(jax.random.key(0), 1.0)
with jax.default_device(jax.devices()[1]):
    results["second_device"] = [search(jax.random.key(0), 1.0, agent="random"), run_tuner()]
results["without_mesh"] = [search(key, 1.0, agent="random"), run_tuner()]
keys, centers = jax.device_put((keys, centers), jax.NamedSharding(mesh, P("device")))

def search_center(centers, agent="random"):
    return search(key, centers[0], agent=agent)[None]
results["varying_function"] = shard(search_center, P("device"), P("device"))(centers)
# Type errors arise in tracing, which takes a tenth of the time of compiling.
jax.eval_shape(shard(lambda c: search_center(c, "pretrained"), P("device"), P("device")), centers)
with jax.set_mesh(mesh):
    results["mapped_key"] = jax.vmap(lambda k: search(k, 1.0, agent="random"))(keys)
results["varying_key"] = shard(
    lambda k: search(k[0], 1.0, agent="random")[None], P("device"), P("device")
)(keys)
results["each_key"] = [search(k, 1.0, agent="random") for k in jax.random.split(key)]

env, params = gymnax.make("CartPole-v1")
def train(init_key, key):
    envs = agent.reset_envs(key, env, params, 4)
    state = agent.init(init_key, agent.ActorCritic(2, ()), jnp.zeros((1, 4)))
    return agent.train(key, state, env, params, envs, 3)[0].weights
results["independent_agents"] = shard(
    lambda k: train(k[0], k[0])[None], P("device"), P("device")
)(keys)
results["each_agent"] = [train(k, k) for k in jax.random.split(key)]

envs = agent.reset_envs(key, env, params, 8)
state = agent.init(key, agent.ActorCritic(2, ()), envs.obs)
rollout = agent.collect_rollout(key, state, env, params, envs, 5)[1]
def update(rollout):
    updated, metrics = agent.update(state, rollout)
    return jnp.append(updated.weights, jnp.array(metrics))
results["unsharded_update"] = update(rollout)
rollout = jax.device_put(rollout, jax.NamedSharding(mesh, P(None, "device")))
results["shared_update"] = shard(update, P(None, "device"), P())(rollout)
results["shared_agent"] = shard(lambda k: train(key, k[0]), P("device"), P())(keys) - np.asarray(
    state.weights
)
def count_episodes(key):
    envs = agent.reset_envs(key, env, params, 4)
    short_params = params.replace(max_steps_in_episode=3)
    return jnp.stack(agent.train(key, state, env, short_params, envs, 1)[2][-2:], dtype=float)[:, 0]
results["shared_episodes"] = shard(lambda k: count_episodes(k[0]), P("device"), P())(keys)
print(json.dumps({name: np.asarray(value).tolist() for name, value in results.items()}))
"""


@pytest.fixture(scope="module")
def results():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    process = subprocess.run(
        [sys.executable, "-c", SOURCE], env=environment, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_mesh_does_not_change_a_search(results):
    assert results["with_mesh"] == results["without_mesh"] == results["second_device"]
    assert results["pretrained"] == pytest.approx(1, abs=0.2)


def test_each_device_minimizes_its_own_function_with_its_own_key(results):
    assert results["varying_function"] == pytest.approx([-2, 3], abs=0.5)
    assert results["mapped_key"] == pytest.approx(results["each_key"])
    assert results["varying_key"] == pytest.approx(results["each_key"])


def test_varying_states_train_independent_agents(results):
    for actual, expected in zip(results["independent_agents"], results["each_agent"], strict=True):
        assert actual == pytest.approx(expected, abs=1e-5)


def test_replicated_state_learns_from_the_rollouts_of_all_devices(results):
    assert results["shared_update"] == pytest.approx(results["unsharded_update"], abs=1e-5)
    assert 0.003 < max(map(abs, results["shared_agent"])) < 0.01
    assert results["shared_episodes"] == [3, 8]
