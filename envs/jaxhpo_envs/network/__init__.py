"""A neural network for tables. Only `fit` loads JAX: a fitted model is NumPy arrays."""

from jaxhpo_envs.network.estimators import NetworkClassifier, NetworkRegressor

__all__ = ["NetworkClassifier", "NetworkRegressor"]
