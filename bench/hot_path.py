"""Time the shipped agent: the pruner's update and training, and the sampler's update and step.

The pruner trains in `CurveEnv` on synthetic curves, with one gradient step for every 8 steps of all
environments. Stable-Baselines3 and rejax, if installed, train networks of the same widths. JAX has
its default settings, as in the product.
"""

import contextlib
import json
import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from hot_path_peers import N_STEPS, Timing, time_rejax, time_sb3
from timing import get_skip_reason, measure_median_seconds, time_call

REFERENCE_ENVS = 16
PEERS = "stable_baselines3", "rejax"
_STEPS_PER_CALL = 20_000
# As in XGBoost's wide space.
_SEARCH_DIMS = 10


def create_curve_env() -> Any:
    """Return a `CurveEnv` of 8 tasks, each with 128 noisy power laws of 50 checkpoints."""
    import numpy as np

    from jaxhpo_envs.curve_env import CurveEnv
    from jaxhpo_envs.curves.tasks import CurveTask

    rng = np.random.default_rng(0)
    limits, exponents = rng.uniform(size=(2, 8, 128, 1))
    losses = limits + np.arange(1, 51) ** -exponents + rng.normal(0, 0.01, (8, 128, 50))
    return CurveEnv([*map(CurveTask, losses)])


def time_pruner(n_envs: int, duration: float, trace: Path | None) -> Timing:
    import jax

    from jaxhpo import agent
    from jaxhpo.pretraining.pruner import PrunerNetwork

    env, key = create_curve_env(), jax.random.key(0)
    params = env.default_params
    envs = agent.reset_envs(key, env, params, n_envs)
    state = agent.init(key, PrunerNetwork(), envs.obs)
    rollout = agent.collect_rollout(key, state, env, params, envs, N_STEPS)[1]
    n_updates = max(2, _STEPS_PER_CALL // (n_envs * N_STEPS))

    def update() -> None:
        agent.update(state, rollout)[0].weights.block_until_ready()

    def train() -> None:
        trained = agent.train(key, state, env, params, envs, n_updates, N_STEPS)[0]
        trained.weights.block_until_ready()

    first_call_seconds = time_call(update) + time_call(train)
    update_seconds, train_seconds = (
        measure_median_seconds(update, duration),
        measure_median_seconds(train, duration),
    )
    if trace:
        with jax.profiler.trace(trace):
            update()
            train()
    steps_per_second = n_updates * N_STEPS * n_envs / train_seconds
    return Timing(
        update_seconds, steps_per_second, first_call_seconds - update_seconds - train_seconds
    )


def time_sampler_update(n_envs: int, duration: float) -> float:
    """Return the seconds of one update of `CandidateScorer`, on one choice in each environment."""
    import jax
    import jax.numpy as jnp

    from jaxhpo import agent
    from jaxhpo.policies.pretrained.candidates import N_CANDIDATES, N_FEATURES
    from jaxhpo.policies.pretrained.sampler import CandidateScorer

    key, done = jax.random.key(0), jnp.ones((1, n_envs), bool)
    obs = jax.random.normal(key, (1, n_envs, N_CANDIDATES, N_FEATURES))
    state = agent.init(key, CandidateScorer(), obs[0])
    rollout = agent.Rollout(obs, jnp.int32(done), jnp.float32(done), obs, done, done, done)

    def update() -> None:
        agent.update(state, rollout)[0].weights.block_until_ready()

    update()
    return measure_median_seconds(update, duration)


def time_sampler_step(n_envs: int, duration: float, trace: Path | None) -> float:
    """Return the seconds of a search's `sampling.step`: Gaussian process, update and proposals."""
    import jax
    import numpy as np

    from jaxhpo import Float
    from jaxhpo.policies.pretrained.prior import Prior
    from jaxhpo.policies.protocol import StopConfig
    from jaxhpo.policies.spec import PolicySpec
    from jaxhpo.search.proposer import Proposer
    from jaxhpo_envs.spaces import as_space

    space = as_space({f"x{index}": Float(0.0, 1.0) for index in range(_SEARCH_DIMS)})
    spec = replace(PolicySpec.load("pretrained"), prior=Prior.create_flat(_SEARCH_DIMS))
    proposer = Proposer(spec, space, n_envs, 0, StopConfig(), lambda rng: iter(()))

    def step() -> None:
        for slot in np.flatnonzero(~proposer.busy).tolist():
            proposer.ask(slot)
        for slot in range(math.ceil(n_envs / 8)):
            proposer.tell(slot, -np.square(proposer.points[slot] - 0.8).sum())
        proposer.step()

    for _ in range(64):
        step()
    if trace:
        with jax.profiler.trace(trace / "sampler"):
            step()
    return measure_median_seconds(step, duration)


@click.command(help=__doc__)
@click.option("--n-envs", "env_counts", type=click.IntRange(1), multiple=True, help="Repeatable.")
@click.option("--seconds", "duration", default=1.0, show_default=True, help="For each figure.")
@click.option("--cores", default=1, show_default=True, help="Pinned on Linux only.")
@click.option("--device", type=click.Choice(["cpu", "gpu"]), default="cpu", show_default=True)
@click.option(
    "--profile",
    is_flag=False,
    flag_value="traces",
    type=click.Path(path_type=Path),
    help="Write a JAX profiler trace at 16 environments to this directory.  [default: traces]",
)
@click.option("--json", "as_json", is_flag=True)
def main(
    env_counts: tuple[int, ...],
    duration: float,
    cores: int,
    device: str,
    profile: Path | None,
    as_json: bool,
) -> None:
    from jaxhpo import JaxhpoError
    from jaxhpo.cli.devices import select_device

    with contextlib.suppress(AttributeError):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    # A stored program would hide the time to compile.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    try:
        select_device(device)
    except JaxhpoError as error:
        raise click.ClickException(str(error)) from None

    contestants: dict[str, Callable[[int], Timing]] = {
        "jaxhpo pruner": lambda env_count: time_pruner(
            env_count, duration, profile if env_count == REFERENCE_ENVS else None
        ),
        "stable_baselines3": lambda env_count: time_sb3(env_count, duration, cores, device),
        "rejax": lambda env_count: time_rejax(create_curve_env(), env_count, duration),
    }
    skipped = {name: reason for name in PEERS if (reason := get_skip_reason(name))}
    timings: dict[tuple[str, int], Timing] = {}
    for name, reason in skipped.items():
        click.echo(f"{name} {reason}", err=as_json)
    click.echo(
        f"{'envs':>5} {'':<18}{'update µs':>11}{'steps/s':>12}{'compile s':>11}", err=as_json
    )
    for n_envs in sorted({REFERENCE_ENVS, *(env_counts or (1, 256, 4096))}):
        for name in [name for name in contestants if name not in skipped]:
            timing = timings[name, n_envs] = contestants[name](n_envs)
            click.echo(
                f"{n_envs:>5} {name:<18}{timing.update_seconds * 1e6:>11,.0f}"
                f"{timing.steps_per_second:>12,.0f}{timing.compile_seconds:>11.2f}",
                err=as_json,
            )

    sampler_seconds = {
        "sampler_update_seconds": time_sampler_update(REFERENCE_ENVS, duration),
        "sampler_step_seconds": time_sampler_step(REFERENCE_ENVS, duration, profile),
    }
    update_seconds, step_seconds = sampler_seconds.values()
    click.echo(
        f"The sampler at {REFERENCE_ENVS} environments: update {update_seconds * 1e6:,.0f} µs,"
        f" whole step {step_seconds * 1e3:.2f} ms",
        err=as_json,
    )
    jaxhpo_timing = timings["jaxhpo pruner", REFERENCE_ENVS]
    peer = timings.get(("stable_baselines3", REFERENCE_ENVS))
    speedups = {
        "update_speedup": peer and round(peer.update_seconds / jaxhpo_timing.update_seconds, 1),
        "steps_speedup": peer and round(jaxhpo_timing.steps_per_second / peer.steps_per_second, 1),
    }
    if as_json:
        rows = [
            {"name": name, "n_envs": env_count, **timing._asdict()}
            for (name, env_count), timing in timings.items()
        ]
        details = {"device": device, "skipped": skipped, "rows": rows}
        click.echo(json.dumps(speedups | sampler_seconds | details))
    elif peer:
        click.echo(f"The pruner against Stable-Baselines3 at {REFERENCE_ENVS}: {speedups}")
    if profile:
        click.echo(f"Wrote a trace to {profile}", err=True)


if __name__ == "__main__":
    main()
