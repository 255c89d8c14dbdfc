"""`minimize_training`. No test depends on the verdicts of the shipped pruner."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

from jaxhpo import Float, JaxhpoError, minimize_training
from jaxhpo.policies import batch_pruner
from jaxhpo.policies.policy import Policy
from jaxhpo.policies.pretrained.weights import load_shipped_weights
from jaxhpo_envs.curves.features import FEATURE_COUNT

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
SPACE = {"x": Float(0, 1)}
N_ENVS, N_STEPS, MAX_STEPS = 4, 24, 6
INPUTS = np.linspace(-1, 1, 8, dtype=np.float32)[:, None]


def init_counter(params, key):
    return {"count": 0, "x": params["x"], "key": key, "noise": jax.random.uniform(key)}


def step_counter(params, state, key):
    """The value is lowest at step 2."""
    value = (state["x"] - 0.3) ** 2 + 0.1 * jnp.abs(state["count"] - 2)
    return state | {"count": state["count"] + 1, "noise": jax.random.uniform(key)}, value


def run_search(init_fn=init_counter, step_fn=step_counter, space=SPACE, key=KEY, agent="random"):
    return minimize_training(init_fn, step_fn, space, key, N_ENVS, N_STEPS, MAX_STEPS, agent=agent)


def create_constant_pruner(logit):
    return [(np.zeros((FEATURE_COUNT, 1), np.float32), np.float32([logit]))]


def save_constant_pruner(directory, logit):
    weights = dataclasses.replace(load_shipped_weights(), pruner=create_constant_pruner(logit))
    weights.save(directory / "weights.npz")
    return str(directory / "weights.npz")


@pytest.fixture(scope="module")
def result():
    return jax.device_get(run_search()._replace(best_state=None))


def test_a_trial_restarts_with_a_new_state_and_configuration_when_it_ends(result):
    has_ended = (result.is_pruned | (result.steps == MAX_STEPS - 1))[:-1]
    assert (result.steps[0] == 0).all()
    np.testing.assert_array_equal(result.steps[1:], np.where(has_ended, 0, result.steps[:-1] + 1))
    for array in (result.params["x"], result.trial_numbers):
        np.testing.assert_array_equal(array[1:] != array[:-1], has_ended)
    first_numbers = result.trial_numbers[result.steps == 0]
    assert first_numbers.tolist() == list(range(len(first_numbers)))
    expected_values = (result.params["x"] - 0.3) ** 2 + 0.1 * np.abs(result.steps - 2)
    np.testing.assert_allclose(result.values, expected_values, atol=1e-6)


def test_jit_and_vmap_give_the_same_search_without_a_callback(result):
    traced = jax.jit(jax.vmap(lambda key: run_search(key=key))).trace(
        keys := jnp.stack([KEY, jax.random.key(1)])
    )
    assert "callback" not in str(traced.jaxpr)
    both = traced.lower().compile()(keys)
    np.testing.assert_allclose(both.values[0], result.values, atol=1e-6)
    np.testing.assert_array_equal(both.is_pruned[0], result.is_pruned)
    np.testing.assert_array_equal(both.best_state["x"], both.best_params["x"])
    assert both.best_params["x"][0] == result.best_params["x"] != both.best_params["x"][1]


def test_the_result_is_the_best_checkpoint_and_the_sampler_runs_only_for_ended_trials(
    tmp_path, monkeypatch
):
    rewards, step = [], Policy.step
    monkeypatch.setattr(Policy, "step", lambda *args: rewards.append(args[2]) or step(*args))
    result = run_search(agent=save_constant_pruner(tmp_path, -1))
    assert not result.is_pruned.any()
    assert result.best_value == result.values.min()
    assert (result.best_state["count"], result.best_state["x"]) == (3, result.best_params["x"])
    best_values = result.values.reshape(-1, MAX_STEPS, N_ENVS).min(axis=1)
    np.testing.assert_array_equal(rewards, -best_values)


def test_the_sampler_learns_from_pruned_trials(tmp_path):
    result = run_search(agent=save_constant_pruner(tmp_path, 1))
    assert result.is_pruned.all()
    assert (np.abs(result.params["x"] - 0.3) < 0.01).sum() >= 8


def test_each_call_has_its_own_key():
    def draw_value(params, state, key):
        return jax.random.uniform(key), state

    values = run_search(
        lambda p, key: jax.random.uniform(key), draw_value, key=jax.random.PRNGKey(0)
    )
    assert len(np.unique(values.values)) == N_STEPS * N_ENVS


@pytest.mark.parametrize("threshold", [0.5, 2.0])
def test_a_value_that_is_not_finite_never_wins(threshold):
    def step_fn(params, state, key):
        failure = jnp.array([-np.inf, np.nan, np.inf])[jax.random.randint(key, (), 0, 3)]
        return state, jnp.where(state < threshold, failure, state)

    result = run_search(lambda params, key: params["x"], step_fn)
    finite_values = np.asarray(result.values)[np.isfinite(result.values)]
    np.testing.assert_equal(float(result.best_value), min(finite_values, default=np.nan))
    assert result.best_state == result.best_params["x"]


def test_a_grid_gives_the_first_trials():
    result = run_search(space={"x": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]}, agent="grid")
    first_values = np.asarray(result.params["x"])[result.steps == 0][:6]
    assert sorted(first_values) == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5, 0.6])


def init_linen(params, key):
    model = nn.Sequential([nn.Dense(2), params.get("activation", nn.tanh)])
    optimizer = optax.sgd(params["x"] / 2)
    return TrainState.create(apply_fn=model.apply, params=model.init(key, INPUTS), tx=optimizer)


def compute_linen_loss(weights, state):
    return jnp.mean((state.apply_fn(weights, INPUTS) - INPUTS) ** 2)


def step_linen(params, state, key):
    state = state.apply_gradients(grads=jax.grad(compute_linen_loss)(state.params, state))
    return state, compute_linen_loss(state.params, state)


def test_a_train_state_gets_the_static_fields_of_its_configuration():
    space = SPACE | {"activation": [jnp.zeros_like, nn.tanh]}
    result = run_search(init_linen, step_linen, space)
    state = result.best_state
    assert result.best_params["activation"] is nn.tanh
    assert compute_linen_loss(state.params, state) == pytest.approx(
        float(result.best_value), rel=1e-3
    )
    update, _ = state.tx.update(jnp.ones(()), state.opt_state)
    assert update == pytest.approx(-float(result.best_params["x"]) / 2)
    with pytest.raises(JaxhpoError, match="differ between the choices of activation"):
        jax.eval_shape(lambda: run_search(init_linen, step_linen, space))


def init_nnx(params, key):
    rngs = nnx.Rngs(key)
    model = nnx.Sequential(nnx.Linear(1, 2, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))
    return model, nnx.Optimizer(model, optax.adam(params["x"] / 2), wrt=nnx.Param)


def compute_nnx_loss(model):
    return jnp.mean((model(INPUTS) - INPUTS) ** 2)


def step_nnx(params, state, key):
    model, optimizer = state
    optimizer.update(model, nnx.grad(compute_nnx_loss)(model))
    return (model, optimizer), compute_nnx_loss(model.layers[0])


@pytest.mark.parametrize(
    ("init_fn", "step_fn", "compute_loss"),
    [
        (init_linen, step_linen, lambda state: compute_linen_loss(state.params, state)),
        (init_nnx, step_nnx, lambda state: compute_nnx_loss(state[0].layers[0])),
    ],
    ids=["linen", "nnx"],
)
def test_flax_states_are_trained_under_jit(init_fn, step_fn, compute_loss):
    result = jax.jit(lambda key: run_search(init_fn, step_fn, key=key))(KEY)
    assert compute_loss(result.best_state) == pytest.approx(float(result.best_value), rel=1e-3)
    assert result.best_value < result.values[0].min()


def test_object_choices_work_under_jit():
    def step_fn(params, state, key):
        return state, params["wave"](state["x"])

    space = SPACE | {"wave": [jnp.exp, jnp.sin]}
    result = jax.jit(lambda: run_search(step_fn=step_fn, space=space))()
    assert result.best_params["wave"] is jnp.sin
    assert result.best_value == pytest.approx(np.sin(result.best_state["x"]))


@pytest.mark.parametrize(
    ("shapes", "step_fn", "message"),
    [
        (
            [(2,), (3,)],
            None,
            r"init_fn returned state\['w'\] as float32\[3\], expected float32\[2\]",
        ),
        (
            [(2,)],
            lambda p, s, k: ({"w": s["w"] > 0}, 0.0),
            r"step_fn returned state\['w'\] as bool",
        ),
        ([(2,)], lambda p, s, k: ((s, s), 0.0), "a state of 2 arrays, expected 1"),
        ([(2,)], lambda p, s, k: s, "must return a pair"),
        ([(2,)], lambda p, s, k: (s, s["w"]), "step_fn must return a scalar"),
    ],
)
def test_an_invalid_state_or_value_is_named(shapes, step_fn, message):
    with pytest.raises(JaxhpoError, match=message):
        run_search(lambda p, key: {"w": jnp.zeros(p["shape"])}, step_fn, SPACE | {"shape": shapes})


@pytest.mark.parametrize("name", ["n_envs", "n_steps", "max_steps"])
def test_a_count_of_zero_is_refused(name):
    with pytest.raises(JaxhpoError, match=name):
        minimize_training(init_counter, step_counter, SPACE, KEY, **{name: 0})


def test_a_trial_is_judged_against_earlier_arrivals_and_ended_trials(monkeypatch):
    def prune_if_above_a_peer(layers, checkpoint, context, xp):
        return (context.peers.values[checkpoint.rung] <= checkpoint.best).any()

    monkeypatch.setattr(batch_pruner, "judge_checkpoint", prune_if_above_a_peer)
    step = jax.jit(lambda *args: batch_pruner.step.__wrapped__(None, *args))
    state, verdicts = step(batch_pruner.init(3, 2, np.float32), np.float32([5, 6, 4]))
    assert verdicts.is_pruned.tolist() == [False, True, False]
    assert (state.peers.counts.tolist(), state.incumbent.result) == ([3, 0], 6)
    state, verdicts = step(state, np.float32([3, 1, 2]))
    assert verdicts.has_ended.tolist() == [True, False, True]
    assert (state.peers.counts.tolist(), state.peers.resource) == ([4, 2], 6)
    assert state.incumbent.curve.tolist() == [4, 2]
    assert state.steps.tolist() == [0, 1, 0]


def test_a_search_runs_under_strict_settings():
    def step_fn(params, state, key):
        return state / 2, state + jnp.float64(params["x"])

    def search(key):
        return run_search(lambda params, key: jax.random.uniform(key), step_fn, key=key)

    with (
        jax.debug_nans(True),
        jax.debug_infs(True),
        jax.debug_key_reuse(True),
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        keys = [jax.random.key(0, impl="rbg") for _ in range(2)]
        with jax.transfer_guard("disallow"):
            eager, traced = jax.device_get((search(keys[0]), jax.jit(search)(keys[1])))
        with pytest.raises(FloatingPointError):
            run_search(lambda params, key: params["x"], lambda p, x, key: (x, jnp.log(x - 0.5)))
    assert eager.values.dtype == np.float64
    np.testing.assert_allclose(eager.values, traced.values)


MESH_SOURCE = """
import jax, jax.numpy as jnp, numpy as np
from jax import P
from jaxhpo import Float, minimize_training

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
mesh, key = jax.make_mesh((2,), ("device",)), jax.random.key(0)

def search(key, data=1.0, agent="random", reduce=lambda loss: loss):
    def compute_loss(weight):
        return reduce(jnp.mean((weight - data) ** 2))
    def step_fn(params, state, key):
        weight, count = state
        weight -= params["rate"] * jax.grad(compute_loss)(weight)
        return (weight, count + 1), compute_loss(weight)
    space, init_fn = {"rate": Float(0.01, 0.1)}, lambda p, key: (p["rate"] * jnp.ones(2)[0], 0)
    result = minimize_training(init_fn, step_fn, space, key, 4, 8, 4, agent=agent)
    return result.best_state[0]

def shard(function, out_specs=P("device")):
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P("device"), out_specs=out_specs))

expected = np.array([search(k) for k in jax.random.split(key)])
first_key = jax.random.split(key)[0]
keys, data = jax.device_put(
    (jax.random.split(key), np.float32([0.5, 1.5])), jax.NamedSharding(mesh, P("device"))
)
with jax.set_mesh(mesh):
    np.testing.assert_allclose(jax.vmap(search)(keys), expected, 1e-5)
    np.testing.assert_allclose(search(first_key, data), expected[0], 1e-5)
    # Type errors arise in tracing, which takes a tenth of the time of compiling.
    jax.eval_shape(jax.vmap(lambda k: search(k, agent="pretrained")), keys)
np.testing.assert_allclose(shard(jax.vmap(search))(keys), expected, 1e-5)
average = lambda loss: jax.lax.pmean(loss, "device")
shared = shard(lambda x: search(first_key, x, reduce=average), P())(data)
np.testing.assert_allclose(shared, expected[0], 1e-5)
print(jax.eval_shape(shard(lambda x: search(key, x, "pretrained")[None]), data).shape)
"""


@pytest.mark.extended
def test_a_mesh_shards_searches_or_the_data_of_one_search(script):
    assert script(MESH_SOURCE) == "(2,)"
