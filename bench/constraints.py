"""OptunaSampler against TPE in small feasible regions: 60 trials, and the median of the seeds."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import click
import numpy as np
import optuna

from jaxhpo import OptunaSampler

N_TRIALS = 60


class Problem(NamedTuple):
    """Functions of a point in `[-5, 5]` for each dimension. A constraint holds at 0 or below."""

    n_dims: int
    objective: Callable[[np.ndarray], Any]
    constraints: Callable[[np.ndarray], Sequence[Any]]


# The penalty was chosen on these.
DEVELOPMENT = {
    "disc": Problem(2, lambda x: x @ x, lambda x: [np.sum((x - 3) ** 2) - 0.5]),
    "ball": Problem(5, np.sum, lambda x: [np.linalg.norm(x - 1) - 2]),
    "corner": Problem(4, lambda x: x @ x, lambda x: list(2.5 - x)),
    "slab": Problem(3, lambda x: np.sum((x - 2) ** 2), lambda x: [abs(x.sum()) - 0.2]),
}
HELD_OUT = {
    "ring": Problem(2, lambda x: x[0] + 2 * x[1], lambda x: [abs(np.linalg.norm(x) - 3) - 0.05]),
    "two islands": Problem(
        3, np.sum, lambda x: [min(np.linalg.norm(x - 2.5), np.linalg.norm(x + 2)) - 1]
    ),
    "mixed units": Problem(
        4,
        lambda x: 1e-6 * np.abs(x).sum(),
        lambda x: [1e6 * (x[0] + x[1] + 7), 1e-3 * (abs(x[2] - x[3]) - 1)],
    ),
    "model size": Problem(
        6, lambda x: np.log1p(np.exp(-x / 2)).sum(), lambda x: [np.exp(x[:4]).sum() - 0.6]
    ),
    "interior optimum": Problem(8, lambda x: x @ x, lambda x: [np.abs(x).max() - 2.5]),
    "waves": Problem(
        2, lambda x: np.sin(x[0]) + x[1], lambda x: [np.sin(x[0]) * np.sin(x[1]) + 0.95]
    ),
}


def run_study(problem: Problem, sampler: Any) -> tuple[int, float]:
    """Return the number of feasible trials, and their best value."""
    feasible_values = []

    def evaluate_trial(trial: optuna.Trial) -> float:
        point = np.array([trial.suggest_float(f"x{axis}", -5, 5) for axis in range(problem.n_dims)])
        value, excesses = float(problem.objective(point)), problem.constraints(point)
        for index, excess in enumerate(excesses):
            trial.set_constraint(str(index), excess)
        if max(excesses) <= 0:
            feasible_values.append(value)
        return value

    optuna.create_study(sampler=sampler).optimize(evaluate_trial, N_TRIALS)
    return len(feasible_values), min(feasible_values, default=math.inf)


@click.command(help=__doc__)
@click.option("--seeds", default=5, show_default=True)
def main(seeds: int) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for name, problem in (DEVELOPMENT | HELD_OUT).items():
        for sampler in (OptunaSampler, optuna.samplers.TPESampler):
            results = [run_study(problem, sampler(seed=seed)) for seed in range(seeds)]
            count, value = np.median(results, axis=0)
            click.echo(f"{name:<18}{sampler.__name__:<15}{count:>4.0f} feasible, best {value:.4g}")


if __name__ == "__main__":
    main()
