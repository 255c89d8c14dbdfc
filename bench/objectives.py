"""The functions on which tuners are compared. The agent was neither trained nor tuned on them.

The seed sets each minimum and rotation. Most minima are about 0.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxhpo import Categorical, Float, Int

Function = Callable[[np.ndarray], Any]


class Objective(NamedTuple):
    """A tuner sees the value plus a normal error, whose deviation is `noise` of that value."""

    space: dict[str, Any]
    value: Callable[[dict[str, Any]], float]
    noise: Callable[[float], float] = lambda value: 0.0


def branin(x: np.ndarray) -> Any:
    a, b = x[0] + 2.5, x[1] + 7.5
    ridge = b - 5.1 / (4 * np.pi**2) * a**2 + 5 / np.pi * a - 6
    return ridge**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def ackley(x: np.ndarray) -> Any:
    return (
        20
        + math.e
        - 20 * np.exp(-0.2 * np.mean(x**2) ** 0.5)
        - np.exp(np.cos(2 * np.pi * x).mean())
    )


def camel(x: np.ndarray) -> Any:
    a, b = x
    return (4 - 2.1 * a**2 + a**4 / 3) * a**2 + a * b + (4 * b**2 - 4) * b**2 + 1.0317


# Name: function, dimensions, half the width of the box.
TEXTBOOK: dict[str, tuple[Function, int, float]] = {
    "branin": (branin, 2, 7.5),
    "six-hump camel": (camel, 2, 2.5),
    "rosenbrock": (lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2), 4, 3),
    "ackley": (ackley, 5, 20),
    "rastrigin": (lambda x: np.sum(x**2 + 10 - 10 * np.cos(2 * np.pi * x)), 4, 5),
    "styblinski-tang": (lambda x: np.sum(x**4 - 16 * x**2 + 5 * x + 78.34) / 2, 5, 5),
    "schwefel": (lambda x: np.sum(418.99 - x * np.sin(np.abs(x) ** 0.5)), 3, 450),
    "griewank": (lambda x: 1 + x @ x / 4000 - np.cos(x / np.arange(1, 11) ** 0.5).prod(), 10, 600),
    "staircase": (lambda x: np.sum(np.floor(np.abs(x))), 8, 10),
    "largest coordinate": (lambda x: np.abs(x).max(), 15, 5),
}


def create_textbook_objective(
    function: Function, n_dims: int, half_width: float, seed: int
) -> Objective:
    shifts = np.random.default_rng(1000 + seed).uniform(-0.2, 0.2, n_dims) * half_width
    space = {
        f"x{index}": Float(shift - half_width, shift + half_width)
        for index, shift in enumerate(shifts)
    }
    return Objective(space, lambda params: float(function(np.array([params[n] for n in space]))))


def create_shifted_objective(
    function: Function, n_dims: int, seed: int, rotates: bool = True, **noise: Any
) -> Objective:
    """Return `function` on `[-1, 1]` in `n_dims` dimensions, with its origin within 0.8 of 0."""
    rng = np.random.default_rng(2000 + seed)
    origin, rotation = rng.uniform(-0.8, 0.8, n_dims), np.eye(n_dims)
    if rotates:
        rotation = np.linalg.qr(rng.normal(size=(n_dims, n_dims)))[0]
    space = {f"x{index}": Float(-1, 1) for index in range(n_dims)}

    def value(params: dict[str, Any]) -> float:
        return float(function((np.array([params[name] for name in space]) - origin) @ rotation))

    return Objective(space, value, **noise)


def create_trough(condition: float) -> Function:
    """Return an asymmetric function with the condition number `condition` at its minimum."""
    return lambda x: np.geomspace(1, condition, len(x)) @ (np.expm1(x / 2) - x / 2)


def winding_valley(x: np.ndarray) -> Any:
    return x[0] ** 2 + 30 * np.sum((x[1:] - 0.4 * np.sin(np.arange(2, len(x) + 1) * x[0])) ** 2)


def craters(x: np.ndarray) -> Any:
    others = np.random.default_rng(0).uniform(-1, 1, (12, len(x)))
    depths = np.linspace(0.1, 0.6, len(others)) + np.sum((x - others) ** 2, axis=1)
    return np.tanh(2 * min(x @ x, depths.min()))


def create_mixed_objective(seed: int) -> Objective:
    """Each method has its own best rate, and the best width depends on the depth."""
    rng = np.random.default_rng(3000 + seed)
    rates, penalties = rng.uniform(-4, -1, 4), rng.permutation([0, 0.1, 0.2, 0.4])
    depth, fraction, kind = rng.integers(2, 9), rng.uniform(0.1, 0.9), rng.integers(3)
    space = {
        "method": Categorical(range(4)),
        "kind": Categorical(range(3)),
        "rate": Float(1e-5, 1, log=True),
        "fraction": Float(0, 1),
        "depth": Int(1, 10),
        "width": Int(8, 1024, log=True),
    }

    def value(params: dict[str, Any]) -> float:
        rate = math.log10(params["rate"]) - rates[params["method"]]
        size = math.log2(params["width"] * params["depth"] / (64 * depth))
        shape = (
            0.02 * size**2
            + 0.03 * abs(params["depth"] - depth)
            + (params["fraction"] - fraction) ** 2
        )
        choices = penalties[params["method"]] + 0.15 * (params["kind"] != kind)
        return float(math.tanh(0.3 * rate**2) + shape + choices)

    return Objective(space, value)


def create_lattice_objective(seed: int) -> Objective:
    """A rotated trough, half of whose coordinates come in steps."""
    space, value, _ = create_shifted_objective(create_trough(30), 6, seed)
    return Objective(space | {f"x{index}": Float(-1, 1, step=0.25) for index in range(3)}, value)


OBJECTIVES: dict[str, Callable[[int], Objective]] = {
    **{name: functools.partial(create_textbook_objective, *row) for name, row in TEXTBOOK.items()},
    "rotated narrow trough": lambda seed: create_shifted_objective(create_trough(1e4), 3, seed),
    "rotated trough": lambda seed: create_shifted_objective(create_trough(300), 8, seed),
    "upright narrow trough": lambda seed: create_shifted_objective(
        create_trough(1e5), 10, seed, rotates=False
    ),
    "rotated pyramid": lambda seed: create_shifted_objective(
        lambda x: np.abs(x) @ np.arange(1, 6), 5, seed
    ),
    "rotated winding valley": lambda seed: create_shifted_objective(winding_valley, 4, seed),
    "rotated washboard": lambda seed: create_shifted_objective(
        lambda x: x @ x + np.sin(9 * x[0]) ** 2 / 2, 6, seed
    ),
    "three directions matter": lambda seed: create_shifted_objective(
        lambda x: np.log1p(9 * x[:3] @ x[:3]), 12, seed
    ),
    "craters": lambda seed: create_shifted_objective(craters, 3, seed),
    "noisy bowl": lambda seed: create_shifted_objective(
        lambda x: x @ x, 4, seed, noise=lambda value: 0.1
    ),
    "noisy rotated trough": lambda seed: create_shifted_objective(
        create_trough(30), 6, seed, noise=lambda value: value / 5
    ),
    "mixed lattice": create_lattice_objective,
    "mixed recipe": create_mixed_objective,
    "noisy mixed recipe": lambda seed: create_mixed_objective(seed)._replace(
        noise=lambda value: 0.03
    ),
}
