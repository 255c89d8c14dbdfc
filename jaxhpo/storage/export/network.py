"""The predictions of the neural network as nodes. Its layers run in float32."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier

from jaxhpo.storage.export.encoders import Features
from jaxhpo.storage.export.graph import Tensor, concatenate
from jaxhpo_envs.network.rows import MAX_SCALED_VALUE


def add_network(features: Features, model: Any) -> Tensor:
    """Return the probabilities or values of the fitted network `model`."""
    x = _add_inputs(features.matrix, model)
    *hidden_layers, output_layer = zip(model.kernels_, model.biases_, strict=True)
    for index, layer in enumerate(hidden_layers):
        z = _add_dense_layer(x, *layer)
        z *= (z * 1.7).apply("Sigmoid")
        x = x + z if index else z
    outputs = _add_dense_layer(x, *output_layer).astype(np.float64)
    if is_classifier(model):
        return outputs.apply("Softmax")
    if model.loss == "poisson":
        outputs = outputs.clip(-50, 50).apply("Exp")
    return (outputs * model.target_spread_ + model.target_center_).clip(*model.target_range_)


def _add_dense_layer(x: Tensor, kernel: np.ndarray, bias: np.ndarray) -> Tensor:
    return x.apply("Gemm", x.convert_operand(kernel), x.convert_operand(bias))


def _add_inputs(matrix: Tensor, model: Any) -> Tensor:
    """Return `model.compute_inputs(matrix)`. A narrow ramp magnifies float32's errors."""
    values = ((matrix - model.center_) / model.spread_).clip(-1e6, 1e6)
    values /= (values * values * MAX_SCALED_VALUE**-2 + 1).apply("Sqrt")
    parts = [values.astype(np.float32)]
    columns, low, high, height = model.ramps_
    if len(columns):
        ramps = (values.select_columns(columns) - (low + high) / 2).astype(np.float32)
        parts.append((ramps * (1 / (high - low))).clip(-0.5, 0.5) * height)
    return concatenate(parts)
