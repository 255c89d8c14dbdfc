"""Measure Tuner and minimize on synthetic objective functions."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxhpo import Categorical, Float, Int, Tuner, make_policy, minimize
from jaxhpo.agent import A2CConfig
from jaxhpo.policies import AGENTS
from objectives import OBJECTIVES, Objective
from timing import (
    append_records,
    compare_cpu_seconds,
    get_skip_reason,
    measure_median_seconds,
    read_records,
    time_call,
)


@click.group(help=__doc__)
def main() -> None:
    pass


TUNER_TRIAL_COUNT, PEER_TRIAL_COUNT = 50, 100
# Each sampler, with a module that it needs.
PEERS = {"TPESampler": "optuna", "GPSampler": "torch"}

Measure = Callable[[dict[str, Any]], float]


def run_tuner(space: dict[str, Any], measure: Measure, seed: int, agent: str) -> None:
    tuner = Tuner(space, seed=seed, agent=agent)
    for _ in range(TUNER_TRIAL_COUNT):
        (trial,) = tuner.ask()
        tuner.tell(trial, measure(trial.params))


def run_optuna(space: dict[str, Any], measure: Measure, seed: int, sampler: str) -> None:
    import optuna

    def suggest(trial: Any, name: str, dimension: Any) -> Any:
        if isinstance(dimension, Categorical):
            return trial.suggest_categorical(name, dimension.choices)
        method = trial.suggest_int if isinstance(dimension, Int) else trial.suggest_float
        return method(name, dimension.low, dimension.high, step=dimension.step, log=dimension.log)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=getattr(optuna.samplers, sampler)(seed=seed))
    study.optimize(
        lambda trial: measure(
            {name: suggest(trial, name, dimension) for name, dimension in space.items()}
        ),
        PEER_TRIAL_COUNT,
    )


def run_search(contestant: str, objective: Objective, seed: int) -> dict[str, float]:
    """Return the true value of the best observed trial, and a trial's median CPU seconds."""
    rng, rows = np.random.default_rng(seed), []

    def measure(params: dict[str, Any]) -> float:
        value = objective.value(params)
        rows.append((value + objective.noise(value) * rng.normal(), value, time.process_time()))
        return rows[-1][0]

    (run_optuna if contestant in PEERS else run_tuner)(objective.space, measure, seed, contestant)
    return {"value": min(rows)[1], "seconds": float(np.median(np.diff([row[2] for row in rows])))}


def get_peer_results(
    sampler: str, seeds: int, path: Path
) -> dict[tuple[str, int], dict[str, float]]:
    """Return the results of `sampler`, running only the searches that `path` lacks."""
    rows = read_records(path)
    results = {(row["name"], row["seed"]): row for row in rows if row["sampler"] == sampler}
    for seed in range(seeds):
        for name, create_objective in OBJECTIVES.items():
            if (name, seed) not in results:
                row = results[name, seed] = run_search(sampler, create_objective(seed), seed)
                append_records(path, [dict(row, sampler=sampler, name=name, seed=seed)])
    return results


def print_comparison(tuner_results: dict, peer_results: dict, sampler: str, seeds: int) -> None:
    click.echo(f"\n{f'Median of {seeds} seeds':<32}{'Tuner':>12}{sampler:>12}")
    win_count = 0
    for name, create_objective in OBJECTIVES.items():
        tuner_value, peer_value = (
            np.median([results[name, seed]["value"] for seed in range(seeds)])
            for results in (tuner_results, peer_results)
        )
        win_count += bool(tuner_value <= peer_value)
        label = f"{name}, {len(create_objective(0).space)}-d"
        click.echo(f"{label:<32}{tuner_value:>12.4g}{peer_value:>12.4g}")
    tuner_value, peer_value = (
        np.mean([row["seconds"] for row in results.values()])
        for results in (tuner_results, peer_results)
    )
    click.echo(f"Tuner is as good on {win_count} of {len(OBJECTIVES)}")
    click.echo(f"A trial takes {1e3 * tuner_value:.2f} ms against {1e3 * peer_value:.2f} ms")


def compute_median_minimum(agent: str, n_envs: int) -> float:
    def search(key: jax.Array) -> jax.Array:
        a, b = jax.random.uniform(jax.random.fold_in(key, 7), (2,), minval=-4, maxval=4)
        space = {"x": Float(-5, 5), "y": Float(-5, 5)}
        bowl = lambda p: (p["x"] - a) ** 2 + (p["y"] - b) ** 2  # noqa: E731
        return minimize(bowl, space, key, n_envs, 64 // n_envs, agent=agent).best_value

    return float(np.median(jax.lax.map(search, jax.random.split(jax.random.key(0), 100))))


@main.command("quality")
@click.option("--agent", default="pretrained", show_default=True)
@click.option("--seeds", default=10, show_default=True)
@click.option("--gp-seeds", default=3, show_default=True, help="Each takes minutes.")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    default="functions.jsonl",
    show_default=True,
    help="Caches Optuna's results for the next run.",
)
def compare_quality(agent: str, seeds: int, gp_seeds: int, out: Path) -> None:
    """Compare 50 trials of Tuner with 100 of Optuna, and minimize with random search."""
    for n_envs in (16, 4):
        agent_value, random_value = (
            compute_median_minimum(agent, n_envs),
            compute_median_minimum("random", n_envs),
        )
        click.echo(
            f"Bowl, 64 evaluations in batches of {n_envs}, median of 100: {agent_value:.2g} against"
            f" {random_value:.2g} for random search, {random_value / agent_value:.0f}x lower"
        )
    tuner_results = {
        (name, seed): run_search(agent, create_objective(seed), seed)
        for name, create_objective in OBJECTIVES.items()
        for seed in range(max(seeds, gp_seeds))
    }
    for (sampler, module), count in zip(PEERS.items(), (seeds, gp_seeds), strict=True):
        if reason := get_skip_reason(module):
            click.echo(f"{sampler} {reason}")
        elif count:
            print_comparison(tuner_results, get_peer_results(sampler, count, out), sampler, count)


LEARNING_TRIAL_COUNT = 64
# The objectives whose minimum is not 0, and a term that keeps the log of a regret of 0 finite.
MINIMA, REGRET_FLOOR = {"branin": 5 / (4 * np.pi)}, 1e-4


def run_policy_search(objective: Objective, seed: int, n_envs: int, is_learning: bool) -> float:
    """Return the true value of the best observed trial; the learning rate is 0 unless learning."""
    policy = dataclasses.replace(make_policy(objective.space, n_envs=n_envs), is_padded=True)
    rng, rows = np.random.default_rng(seed), list[tuple[float, float]]()
    state, points = policy.init(jax.random.key(seed))
    if not is_learning:
        sampler_state: Any = state.sampler.sampler_state
        config = A2CConfig(*sampler_state.learner.rates)._replace(learning_rate=0.0)
        learner = sampler_state.learner.replace(rates=np.array(config, np.float32))
        sampler_state = sampler_state._replace(learner=learner)
        state = state._replace(sampler=state.sampler._replace(sampler_state=sampler_state))
    for _ in range(LEARNING_TRIAL_COUNT // n_envs):
        values = [objective.value(policy.space.decode(point)) for point in np.asarray(points)]
        observed = [value + objective.noise(value) * rng.normal() for value in values]
        rows += zip(observed, values, strict=True)
        state, points, _ = policy.step(state, -np.array(observed))
    return min(rows)[1]


@main.command("learning")
@click.option("--seeds", default=10, show_default=True)
@click.option("--n-envs", default=4, show_default=True)
def compare_learning_rates(seeds: int, n_envs: int) -> None:
    """Compare the update during a search with a learning rate of zero, paired by seed."""
    differences = []
    for name, create_objective in OBJECTIVES.items():
        # Its minimum, and so the regret, depends on each seed's shift of the domain.
        if name == "schwefel":
            continue
        values = [
            [run_policy_search(create_objective(seed), seed, n_envs, flag) for seed in range(seeds)]
            for flag in (True, False)
        ]
        learning, frozen = np.log(np.array(values) - MINIMA.get(name, 0) + REGRET_FLOOR)
        differences.append(np.mean(learning - frozen))
        click.echo(f"{name:<32}{differences[-1]:>+8.3f}")
    std_error = np.std(differences, ddof=1) / len(differences) ** 0.5
    click.echo(
        f"Mean log regret after {LEARNING_TRIAL_COUNT} trials, less that at a learning rate of"
        f" zero: {np.mean(differences):+.3f}, standard error over functions {std_error:.3f}"
    )


PARAM_NAMES = [f"x{index}" for index in range(5)]
TRIAL_WINDOWS = ((100, 200), (1900, 2000))


def compute_objective(params: dict[str, float]) -> float:
    return sum((value - 1) ** 2 for value in params.values())


def create_tuner_step(agent: str) -> Callable[[], None]:
    tuner = Tuner({name: Float(-5, 5) for name in PARAM_NAMES}, seed=0, agent=agent)

    def run_trial() -> None:
        (trial,) = tuner.ask()
        tuner.tell(trial, compute_objective(trial.params))

    return run_trial


def create_optuna_step() -> Callable[[], None]:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))

    def run_trial() -> None:
        trial = study.ask()
        study.tell(
            trial,
            compute_objective({name: trial.suggest_float(name, -5, 5) for name in PARAM_NAMES}),
        )

    return run_trial


@main.command("overhead")
def time_trial_overhead() -> None:
    """Time each trial of a constant-time objective, for a warm Tuner and Optuna's TPE."""
    contestants = {
        f"jaxhpo, {agent}": create_tuner_step(agent) for agent in AGENTS if agent != "grid"
    }
    if reason := get_skip_reason("optuna"):
        click.echo(f"Optuna {reason}")
    else:
        contestants["Optuna, TPE"] = create_optuna_step()
    for name, run_trial in contestants.items():
        times = [time_call(run_trial) for _ in range(TRIAL_WINDOWS[-1][1])]
        costs = [
            f"{1e3 * sum(times[start:stop]) / (stop - start):.2f} ms at trial {stop}"
            for start, stop in TRIAL_WINDOWS
        ]
        click.echo(f"{name:<20}{', '.join(costs)}")


_CHOICES: dict[str, Any] = {
    "optimizer": [optax.sgd, optax.adam],
    "activation": [jax.nn.relu, jnp.tanh],
}


def _train(shape: tuple[int, int], params: Any, key: jax.Array) -> tuple[jax.Array, Any]:
    (n_rows, width), optimizer = shape, params["optimizer"](params["rate"])
    x = jnp.sin(jnp.arange(n_rows * 16.0).reshape(n_rows, 16) ** 1.5)

    def compute_loss(weights: Any) -> jax.Array:
        hidden = params["activation"](params["activation"](x @ weights[0]) @ weights[1])
        return jnp.mean((hidden.mean(1) - x[:, 0] * x[:, 1]) ** 2)

    def step(_: int, carry: Any) -> Any:
        updates, state = optimizer.update(jax.grad(compute_loss)(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), state

    initial_weights = jax.random.normal(key, (16 + width, width)) / width**0.5
    weights = initial_weights[:16], initial_weights[16:]
    weights = jax.lax.fori_loop(0, 50, step, (weights, optimizer.init(weights)))[0]
    return compute_loss(weights), weights


def _run_random_search(train: Callable[..., Any], key: jax.Array) -> Any:
    """Run 160 evaluations, with one `vmap` for each combination of the choices."""
    results = []
    for index, choices in enumerate(itertools.product(*_CHOICES.values())):
        keys = jax.random.split(jax.random.fold_in(key, index), 41)
        rates = 10 ** jax.random.uniform(keys[0], (40,), minval=-3, maxval=0)
        fixed = dict(zip(_CHOICES, choices, strict=True))
        results.append(jax.vmap(lambda r, k, p=fixed: train(p | {"rate": r}, k))(rates, keys[1:]))
    values, weights = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *results)
    return jax.tree.map(lambda leaf: leaf[jnp.nanargmin(values)], (values, weights))


@main.command("minimize")
def time_minimize() -> None:
    """Time a jitted minimize with a key, aux and categorical choices against random search."""
    key, space = jax.random.key(0), _CHOICES | {"rate": Float(1e-3, 1.0, log=True)}
    for shape, repeat_count in [((32, 8), 5), ((256, 128), 1)]:
        train = functools.partial(_train, shape)
        searches = (
            functools.partial(minimize, train, space, pass_key=True, has_aux=True),
            functools.partial(_run_random_search, train),
        )
        run_jaxhpo, run_peer = (
            lambda run=run: jax.block_until_ready(run(key)) for run in map(jax.jit, searches)
        )
        compare_cpu_seconds(
            f"minimize, {shape[0]} rows, width {shape[1]}", run_jaxhpo, run_peer, repeat_count
        )


@main.command("vmap")
@click.option("--device", type=click.Choice(["cpu", "gpu"]), default="cpu", show_default=True)
@click.option("--searches", "search_counts", type=int, multiple=True, default=(1, 256))
def time_vmapped_minimize(device: str, search_counts: tuple[int, ...]) -> None:
    """Time the compilation and execution of a batch of minimize searches on one device."""
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_default_device", jax.devices(device)[0])
    space = {name: Float(-5, 5) for name in "xy"}

    @jax.jit
    @jax.vmap
    def search(key: jax.Array) -> jax.Array:
        return minimize(lambda params: params["x"] ** 2 + params["y"] ** 2, space, key).best_value

    for count in search_counts:

        def run_searches(count: int = count) -> None:
            search(jax.random.split(jax.random.key(0), count)).block_until_ready()

        first_seconds, warm_seconds = (
            time_call(run_searches),
            measure_median_seconds(run_searches, 1),
        )
        click.echo(
            f"minimize, {count} searches: {1000 * warm_seconds:,.1f} ms,"
            f" after {first_seconds - warm_seconds:.1f} s to compile"
        )


if __name__ == "__main__":
    main()
