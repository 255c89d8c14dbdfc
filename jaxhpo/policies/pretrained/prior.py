"""What fits on other tables say about a configuration's quality and cost on this one."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxhpo.policies.protocol import Array
from jaxhpo_envs.spaces import Space

PRIOR_WIDTH, N_PATTERNS = 48, 6
MAX_ROWS, MAX_FEATURES = 20_000, 150

# Metrics that rank configurations alike share a trait; any other is taken for a smooth loss.
_THRESHOLDED_METRICS = ("accuracy", "precision", "recall", "jaccard", "f1", "matthews")
_CLASS_BALANCED_METRICS = ("balanced", "recall", "macro")
_PORTFOLIO_DRAWS, _BEST_DRAWS, _SIMULATED_TABLES = 4096, 41, 128
# In standard deviations of quality: the penalty for each e-fold of time beyond what is affordable,
# and the variation that no pattern explains.
_COST_PENALTY, _RESIDUAL_STD = 0.9, 0.15
# The space's start values come second, unless the prior thinks them this much worse than its own.
_MAX_START_DEFICIT = 1.0
# For matching the network over ranges other than those that it learned.
_MAX_LINEAR_ERROR, _MATCHED_POINTS, _RIDGE = 0.03, 2048, 1e-2
_STEP_POSITIONS, _STEP_SLOPE = np.linspace(-1, 1, 13), 8.0


class MetaFeatures(NamedTuple):
    """What a prior knows of a table. `n_rows` is for one fit; regression has 0 classes."""

    n_rows: int
    n_features: int
    n_classes: int
    metric: str

    def to_vector(self) -> np.ndarray:
        return np.array(
            [
                # Clipped near the range of the training tables, beyond which nothing was learned.
                max(math.log(min(self.n_rows, MAX_ROWS) / 1500) / 1.5, -2),
                max(math.log(min(self.n_features, MAX_FEATURES) / 20), -2.5),
                min(math.log(max(self.n_classes, 2) / 2), 3),
                self.n_classes == 0,
                any(word in self.metric for word in _THRESHOLDED_METRICS),
                any(word in self.metric for word in _CLASS_BALANCED_METRICS),
            ],
            np.float32,
        )


class Prior(NamedTuple):
    """A network from a point to its quality, in standard deviations, and its log seconds a fit.

    Its other outputs are the patterns by which tables differ from that quality, such as a
    preference for deep trees. Each table has a standard normal weight on each pattern.
    """

    first: Array
    first_bias: Array
    second: Array
    second_bias: Array
    last: Array
    last_bias: Array

    @classmethod
    def create_flat(cls, n_inputs: int, width: int = PRIOR_WIDTH) -> Prior:
        n_outputs = 2 + N_PATTERNS
        shapes = (n_inputs, width), width, (width, width), width, (width, n_outputs), n_outputs
        return cls(*(np.zeros(shape, np.float32) for shape in shapes))

    def predict(self, inputs: Any) -> tuple[Any, Any]:
        """Map `inputs` `[B, D]` in the unit cube to quality and log seconds, each `[B]`."""
        outputs = self.compute_outputs(inputs)
        return outputs[:, 0], outputs[:, 1]

    def compute_patterns(self, inputs: Any) -> Any:
        return self.compute_outputs(inputs)[:, 2:]

    def compute_outputs(self, inputs: Any) -> Any:
        # The initial design evaluates it on NumPy arrays, before JAX has loaded.
        tanh = inputs.__array_namespace__().tanh
        hidden = tanh((2 * inputs - 1) @ self.first + self.first_bias[None])
        hidden = tanh(hidden @ self.second + self.second_bias[None])
        return hidden @ self.last + self.last_bias[None]

    def condition_on(
        self, inputs: np.ndarray, curves: Mapping[tuple[int, int], np.ndarray], n_dims: int
    ) -> Prior:
        """Return the prior over a cube of `n_dims`, with the inputs that no curve sets fixed.

        Args:
            curves: For a dimension of the cube and an input, that input's values at the centres of
                equal parts of the dimension.
        """
        fixed_indices = np.setdiff1d(
            np.arange(len(inputs)), [input_index for _, input_index in curves]
        )
        first = np.zeros((n_dims, len(self.first_bias)), np.float32)
        bias = self.first_bias + (2 * inputs[fixed_indices] - 1) @ self.first[fixed_indices]
        nonlinear_dims = []
        for (dim, input_index), curve in curves.items():
            units = (np.arange(len(curve)) + 0.5) / len(curve)
            slope, intercept = np.polyfit(2 * units - 1, 2 * curve - 1, 1).round(6)
            first[dim], bias = (
                slope * self.first[input_index],
                bias + intercept * self.first[input_index],
            )
            if (
                np.abs(intercept + slope * (2 * units - 1) - (2 * curve - 1)).max()
                > _MAX_LINEAR_ERROR
            ):
                nonlinear_dims.append(dim)
        linear_prior = self._replace(first=first, first_bias=bias.astype(np.float32))
        if not nonlinear_dims:
            return linear_prior

        # The first layer is linear in its inputs. So it gets units that step along each nonlinear
        # dimension, and the later layers are solved to match the network on the true inputs.
        points = np.random.default_rng(0).random((_MATCHED_POINTS, n_dims))
        true_inputs = np.tile(inputs, (len(points), 1))
        for (dim, input_index), curve in curves.items():
            true_inputs[:, input_index] = curve[(points[:, dim] * len(curve)).astype(int)]
        hidden = np.tanh((2 * true_inputs - 1) @ self.first + self.first_bias)
        layer_targets = hidden @ self.second + self.second_bias, self.compute_outputs(true_inputs)
        steps = _STEP_SLOPE * np.eye(n_dims)[:, nonlinear_dims].repeat(len(_STEP_POSITIONS), axis=1)
        layers = [
            np.hstack([first, steps]),
            np.append(bias, np.tile(-_STEP_SLOPE * _STEP_POSITIONS, len(nonlinear_dims))),
        ]
        features = 2 * points - 1
        for target in layer_targets:
            features = np.tanh(features @ layers[-2] + layers[-1])
            layers += _fit_ridge_layer(features, target)
        return Prior(*(layer.astype(np.float32) for layer in layers))


def _fit_ridge_layer(features: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
    """Return the weights and the bias of a linear layer, by ridge regression."""
    centered = features - features.mean(axis=0)
    gram = centered.T @ centered + _RIDGE * np.eye(features.shape[1])
    weights = np.linalg.solve(gram, centered.T @ targets)
    return [weights, targets.mean(axis=0) - features.mean(axis=0) @ weights]


def create_prior_inputs(
    units: Mapping[str, Any], names: list[str], traits: MetaFeatures
) -> np.ndarray:
    """A family's network reads its hyperparameters in the order of `names`, then the traits."""
    point = [units.get(name, 0.5) for name in names]
    return np.array([*point, *(traits.to_vector() + 1) / 2], np.float32)


def generate_initial_portfolio(
    prior: Prior, space: Space, seconds: float, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield a typical good point, then those that most improve the best on simulated tables.

    Cost starts to count against a configuration when its fit nears `seconds`.
    """
    points = rng.random((_PORTFOLIO_DRAWS, space.n_dims), np.float32)
    # The best draw is likely overrated by the prior, so the median of the best ones is taken.
    order = np.argsort(-_compute_utility(prior, points, seconds))
    points[0] = np.median(points[order[:_BEST_DRAWS]], axis=0)
    points, start = points[[0, 0, *order[: _PORTFOLIO_DRAWS // 2]]], space.start()
    first_points = [points[0]]
    if start is not None:
        first, second = _compute_utility(prior, np.array([points[0], start]), seconds)
        if second > first - _MAX_START_DEFICIT:
            points[1] = start
            first_points.append(start)
    yield from first_points
    tables = rng.standard_normal((N_PATTERNS, _SIMULATED_TABLES), np.float32)
    utility = (
        _compute_utility(prior, points, seconds)[:, None] + prior.compute_patterns(points) @ tables
    )
    utility += _RESIDUAL_STD * rng.standard_normal(utility.shape, np.float32)
    best, unused = utility[:2].max(axis=0), np.arange(len(points)) > 1
    while unused.any():
        next_index = np.where(unused, np.maximum(utility, best).sum(axis=1), -np.inf).argmax()
        yield points[next_index]
        best, unused[next_index] = np.maximum(best, utility[next_index]), False


def _compute_utility(prior: Prior, points: np.ndarray, seconds: float) -> np.ndarray:
    quality, log_seconds = prior.predict(points)
    return quality - _COST_PENALTY * np.logaddexp(0, log_seconds - math.log(seconds))
