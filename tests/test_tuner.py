import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxhpo import Categorical, Float, Int, JaxhpoError, NoResultError, Tuner, minimize
from jaxhpo.policies import AGENTS

SPACE = {"x": Float(-5, 5), "y": Float(-5, 5)}
KEYS = jax.random.split(jax.random.key(0), 32)


def compute_quadratic(params):
    return (params["x"] - 1) ** 2 + (params["y"] + 2) ** 2


def run_batches(tuner, n_batches, batch_size, objective=compute_quadratic):
    for _ in range(n_batches):
        for trial in reversed(tuner.ask(batch_size)):
            tuner.tell(trial, objective(trial.params))
    return tuner


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 4, 40])
def test_results_in_any_order_find_the_minimum_reproducibly(batch_size):
    first, second = (
        run_batches(Tuner(SPACE, seed=0), 120 // batch_size, batch_size) for _ in range(2)
    )
    assert [trial.params for trial in first.trials] == [trial.params for trial in second.trials]
    assert (
        first.best_value
        == min(trial.value for trial in first.trials)
        == compute_quadratic(first.best_params)
    )
    assert first.best_value < 0.5


def test_maximize_mirrors_minimize():
    low = run_batches(Tuner(SPACE, seed=0), 10, 4)
    high = run_batches(
        Tuner(SPACE, "maximize", 0), 10, 4, lambda params: -compute_quadratic(params)
    )
    assert (high.best_params, high.best_value) == (low.best_params, -low.best_value)


def test_failed_trials_are_never_best_and_do_not_disrupt_the_search():
    tuner = Tuner(SPACE, seed=0)
    for trial, value in zip(tuner.ask(3), [None, np.nan, -np.inf], strict=True):
        tuner.tell(trial, value)
    assert {trial.state for trial in tuner.trials} == {"failed"}
    with pytest.raises(NoResultError):
        _ = tuner.best_params
    run_batches(
        tuner, 40, 4, lambda params: 1e300 if params["x"] < -2 else compute_quadratic(params)
    )
    assert tuner.best_value < 1


def test_known_points_come_first_exactly_and_are_not_proposed_again():
    tuner = Tuner({"n": Int(1, 4), "rate": [0.1]}, start=[{"n": 2, "rate": 0.1}])
    tuner.add({"n": 3, "rate": 0.1}, -7.0)
    asked = [trial.params["n"] for trial in tuner.ask(9)]
    assert (asked[0], sorted(asked), tuner.ask(), tuner.best_value) == (2, [1, 2, 4], [], -7.0)
    exact = {"x": 0.123456789012, "y": 1}
    assert Tuner(SPACE, start=[exact]).ask()[0].params == exact


def test_invalid_calls_raise_and_preserve_results():
    tuner = Tuner(SPACE)
    (trial,) = tuner.ask()
    with pytest.raises(JaxhpoError, match="number or None"):
        tuner.tell(trial, "good")
    with pytest.raises(JaxhpoError, match="not a trial of this tuner"):
        tuner.tell(Tuner(SPACE).ask()[0], 1.0)
    tuner.tell(pickle.loads(pickle.dumps(trial)), 2.0)
    with pytest.raises(JaxhpoError, match="already told"):
        tuner.tell(trial, 1.0)
    for params, message in [({"x": 9, "y": 0}, "outside"), ({"x": 0}, "'y' is missing")]:
        with pytest.raises(JaxhpoError, match=message):
            tuner.enqueue(params)
    assert tuner.best_value == 2.0


@pytest.mark.slow
def test_optimize_is_the_ask_and_tell_loop_until_it_converges():
    tuner = Tuner(SPACE, seed=0)
    best = tuner.optimize(compute_quadratic, n_trials=1000)
    trial_count = len(tuner.trials)
    assert (tuner.stop_reason, best) == ("converged", tuner.best_trial)
    assert best.value < 0.01
    assert 40 <= trial_count < 120
    manual_tuner = run_batches(Tuner(SPACE, seed=0), trial_count, 1)
    assert [trial.params for trial in tuner.trials] == [
        trial.params for trial in manual_tuner.trials
    ]
    tuner.optimize(compute_quadratic)
    assert len(tuner.trials) == trial_count + 40


@pytest.mark.parametrize(
    ("space", "agent", "limits", "trial_count", "reason"),
    [
        (SPACE, "pretrained", {"n_trials": 70, "early_stop": False}, 70, "max_trials"),
        (SPACE, "pretrained", {"timeout": 1e-9}, 1, "time_budget"),
        ({"x": Int(1, 2), "y": Int(1, 3)}, "pretrained", {}, 6, "exhausted"),
        ({"x": Int(1, 9), "y": Int(1, 9)}, "grid", {}, 81, "exhausted"),
    ],
)
def test_optimize_ends_at_its_limits(space, agent, limits, trial_count, reason):
    tuner = Tuner(space, seed=0, agent=agent)
    tuner.optimize(lambda params: 1.0, **limits)
    assert (len(tuner.trials), tuner.stop_reason) == (trial_count, reason)


def test_optimize_loses_no_trial_to_an_error_or_ctrl_c():
    def interrupt(params):
        raise KeyboardInterrupt

    tuner = Tuner(SPACE, seed=0)
    with pytest.raises(ZeroDivisionError):
        tuner.optimize(lambda params: 1 / 0)
    with pytest.raises(KeyboardInterrupt):
        tuner.optimize(interrupt)
    tuner.optimize(compute_quadratic, 1)
    assert [trial.state for trial in tuner.trials] == ["failed", "complete"]
    for limits in [{"n_trials": 0}, {"timeout": "1"}, {"early_stop": False}]:
        with pytest.raises(JaxhpoError, match=r"n_trials|timeout"):
            tuner.optimize(compute_quadratic, **limits)
    with pytest.raises(NoResultError):
        Tuner(SPACE, seed=0).optimize(lambda params: None)


@pytest.mark.slow
def test_a_warm_tuner_compiles_nothing(compilations):
    tuner = run_batches(Tuner(SPACE, seed=0), 5, 4)
    compilations.clear()
    run_batches(run_batches(tuner, 50, 1), 2, 40)
    assert compilations == []


@pytest.mark.slow
@pytest.mark.parametrize("agent", AGENTS)
def test_minimize_has_no_callback_and_reports_what_it_evaluated(agent):
    def run_search(key):
        return minimize(compute_quadratic, SPACE, key, n_envs=4, n_steps=7, agent=agent)

    assert "callback" not in str(jax.make_jaxpr(run_search)(KEYS[0]))
    result = jax.jit(run_search)(KEYS[0])
    assert result.values.shape == (7, 4)
    assert (
        result.best_value
        == result.values.min()
        == pytest.approx(float(compute_quadratic(result.best_params)), rel=1e-4)
    )


@pytest.mark.slow
@pytest.mark.extended
def test_minimize_inside_scan_and_vmap_with_traced_data():
    def run_search(key, center):
        space = {"x": Float(-5, 5), "n": Int(1, 5), "k": Categorical([2.0, 0.0, 1.0])}
        objective = lambda p: jnp.abs(p["x"] - center) + jnp.abs(p["n"] - 3) + p["k"]  # noqa: E731
        return key, minimize(objective, space, key).best_params

    centers = jnp.array([-3.0, 2.0])
    best = jax.vmap(lambda key: jax.lax.scan(run_search, key, centers)[1])(KEYS[:2])
    np.testing.assert_allclose(best["x"], np.tile(centers, (2, 1)), atol=0.5)
    assert (best["n"] == 3).all()
    assert (best["k"] == 0).all()


def test_minimize_compiles_its_policy_once_and_sees_a_changed_function(compilations):
    center = [1.0]

    def get_best_x():
        result = minimize(lambda p: (p["x"] - center[0]) ** 2, {"x": Float(-5, 5)}, KEYS[0], 4, 6)
        return result.best_params["x"]

    assert get_best_x() == pytest.approx(1, abs=0.3)
    center[0] = -2.0
    compilations.clear()
    assert get_best_x() == pytest.approx(-2, abs=0.3)
    assert len(compilations) == 1


def test_the_lowest_value_has_the_gradient_of_the_function_there():
    def get_lowest_value(offset):
        result = minimize(lambda p: p["x"] ** 2 + 3 * offset, {"x": Float(-5, 5)}, KEYS[0], 4, 6)
        return result.best_value

    assert jax.grad(get_lowest_value)(1.0) == 3


@pytest.mark.slow
def test_the_papers_agent_beats_random_search():
    space = {name: Float(-5, 5) for name in "abcdef"}

    def compute_median_best(agent):
        def run_search(key):
            objective = lambda p: sum((x - 2) ** 2 for x in p.values())  # noqa: E731
            return minimize(objective, space, key, n_steps=40, agent=agent).best_value

        return jnp.median(jax.vmap(run_search)(KEYS))

    assert compute_median_best("paper") < compute_median_best("random") / 3


def test_minimize_never_returns_nan_over_a_number():
    result = minimize(lambda p: jnp.sqrt(p["x"]), {"x": Float(-1, 1)}, KEYS[0], agent="random")
    assert 0 <= result.best_value < 0.3
    with pytest.raises(JaxhpoError, match="cannot be traced"):
        minimize(compute_quadratic, [SPACE, SPACE], KEYS[0])


@pytest.mark.extended
@pytest.mark.slow
def test_everything_runs_with_64_bit_floats_enabled(script):
    source = """
        import jax
        jax.config.update("jax_enable_x64", True)
        from sklearn.datasets import load_iris
        from sklearn.svm import SVC
        from jaxhpo import Float, SearchCV, agent, minimize
        from jaxhpo_envs import FunctionEnv, MoveWrapper

        key, space = jax.random.key(0), {"C": Float(0.1, 2)}
        for name in ("pretrained", "paper"):
            best = minimize(lambda p: (p["C"] - 1) ** 2, space, key, 4, 8, agent=name).best_value
            print(best.dtype, best < 0.05)
        search = SearchCV(SVC(), space, agent="paper", n_envs=2, max_trials=6)
        print(search.fit(*load_iris(return_X_y=True)).best_score_ > 0.9)
        env = MoveWrapper(FunctionEnv(lambda p: p["C"], space))
        envs = agent.reset_envs(key, env, env.default_params, 4)
        state = agent.init(key, agent.ActorCritic(env.moves.heads), envs.obs)
        print(agent.train(key, state, env, env.default_params, envs, 2)[0].weights.dtype)
    """
    assert script(source).split() == ["float64", "True"] * 2 + ["True", "float32"]
