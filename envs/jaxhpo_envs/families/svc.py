"""Support vector machines: one kernel matrix serves every `C`."""

import copy
import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxhpo_envs.caching import IdentityCache
from jaxhpo_envs.families.base import Family, get_positive_float
from jaxhpo_envs.spaces import Params

if TYPE_CHECKING:
    from jaxhpo_envs.families.stages import Request, Stage

_KERNEL_PARAMS = {
    "linear": (),
    "rbf": ("gamma",),
    "sigmoid": ("gamma", "coef0"),
    "poly": ("gamma", "coef0", "degree"),
}
# Rows of a kernel matrix built at once: few enough to stay in the processor's cache.
_BLOCK_ROWS = 32
# With this many features, a matrix product is faster than libsvm's kernel even for one fit.
_MIN_MATMUL_FEATURES = 100
_PROBE_ROWS, _BLOCK_CELLS = 32, 1 << 17
_SAFE_PARAMS = {
    *("C", "kernel", "gamma", "degree", "coef0", "epsilon", "class_weight", "tol", "shrinking"),
    *("max_iter", "probability", "decision_function_shape", "break_ties"),
    *("cache_size", "random_state", "verbose"),
}
# The results of `_build_kernel_terms`, by the support vectors, which a new fit replaces.
_kernel_terms = IdentityCache[tuple[np.ndarray, np.ndarray, np.ndarray]]()


class SupportVectors(Family):
    name = "svc"
    library = "sklearn.svm"
    classes = ("SVC", "SVR")
    encoding = "scaled"
    reuse_param = "C"
    time_exponent = 2.2
    safe_params = frozenset(_SAFE_PARAMS)
    needs_scaled_target = True
    target_scales = 0.2, 20.0
    unit_params = frozenset({"C", "epsilon"})

    def get_pinned_params(self, user_params: Params) -> Params:
        has_gamma = user_params.get("kernel", "rbf") in ("rbf", "poly", "sigmoid")
        return user_params if has_gamma else {"gamma": "scale"} | user_params

    def canonical(self, params: Params) -> Params:
        if params["kernel"] not in list(_KERNEL_PARAMS):
            return params
        unused = set(_KERNEL_PARAMS["poly"]) - set(_KERNEL_PARAMS[params["kernel"]])
        # An invalid value fails the plain fit even where it is unused.
        return {
            name: value
            for name, value in params.items()
            if name not in unused or not _is_valid_kernel_param(name, value)
        }

    def work(self, params: Params) -> float:
        return 1 + math.sqrt(get_positive_float(params["C"], 1.0)) / 4

    def estimate_fit_seconds(
        self, work: float, n_rows: int, n_columns: int, n_classes: int
    ) -> float:
        return 0.005 + work * n_rows**2 * (1.5e-8 + 3e-10 * min(n_columns, _MIN_MATMUL_FEATURES))

    def get_low_cost_start(self, n_features: int) -> Params:
        # The library's own width on standardised rows. A kernel that is too narrow is also slow.
        return {"gamma": max(1 / n_features, 1e-4)}

    def get_max_pretraining_rows(self, n_classes: int) -> int:
        return 6_000

    def compute_output(self, model: Any, method: str, X: Any) -> Any:
        """Compute RBF outputs by matrix product, many times faster than libsvm's pairwise loop."""
        is_margin = (method == "decision_function") == hasattr(model, "classes_")
        if not (is_margin and model.kernel == "rbf" and isinstance(X, np.ndarray)):
            return super().compute_output(model, method, X)
        return _compute_margins(model, X)

    def stages(self, model: Any, request: Request) -> Iterator[Stage] | None:
        from scipy.sparse import issparse

        svm, fold = getattr(model, "regressor", model), request.fold
        n_rows = len(fold.y)
        n_bytes = 8 * n_rows * (n_rows + sum(np.shape(X)[0] for X in fold.inputs))
        is_exact = (
            svm.kernel in list(_KERNEL_PARAMS)
            and all(
                _is_valid_kernel_param(name, getattr(svm, name)) for name in _KERNEL_PARAMS["poly"]
            )
            # A solver that is cut short magnifies the last bit of a kernel value.
            and svm.max_iter == -1
            and not issparse(fold.X)
            and _has_positive_weights(svm, fold.weights)
        )
        is_faster = request.expects_reuse or np.shape(fold.X)[-1] >= _MIN_MATMUL_FEATURES
        if not is_exact or not is_faster or n_bytes > request.cache.capacity:
            return None
        return _fit_precomputed(model, svm, request, n_bytes)


def _has_positive_weights(svm: Any, weights: Any) -> bool:
    """Return whether all of `weights` and `svm.class_weight` are positive.

    libsvm drops rows of zero weight, and then reads the wrong columns of a kernel matrix.
    """
    class_weights = getattr(svm, "class_weight", None)
    class_weights = list(class_weights.values()) if isinstance(class_weights, dict) else None
    return all(
        values is None or np.all(np.greater(values, 0)) for values in (weights, class_weights)
    )


def build_pair_weights(svm: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the `[vectors, pairs]` dual coefficients of `svm`, and the `[2, pairs]` classes."""
    vectors, n_pairs = svm.support_vectors_, len(svm.intercept_)
    weights, pairs = svm.dual_coef_.T, np.array(np.triu_indices(len(svm.n_support_), 1))
    classes = np.arange(len(svm.n_support_))
    if n_pairs > 1:
        # A vector has a coefficient against each other class.
        weights, vector_classes = np.zeros((len(vectors), n_pairs)), classes.repeat(svm.n_support_)
        for pair_index, (first, second) in enumerate(pairs.T):
            weights[vector_classes == first, pair_index] = svm.dual_coef_[
                second - 1, vector_classes == first
            ]
            weights[vector_classes == second, pair_index] = svm.dual_coef_[
                first, vector_classes == second
            ]
    return weights, pairs


def _build_kernel_terms(svm: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the factor that gives the RBF kernel's logarithm, and `build_pair_weights`."""
    vectors = svm.support_vectors_
    right = np.vstack([2 * vectors.T, -np.ones(len(vectors)), -(vectors**2).sum(axis=1)])
    return svm._gamma * right, *build_pair_weights(svm)


def _compute_margins(svm: Any, X: np.ndarray) -> np.ndarray:
    """Return `svm.decision_function(X)`, or an SVR's `predict(X)`, for the RBF kernel."""
    vectors, n_pairs = svm.support_vectors_, len(svm.intercept_)
    right, weights, pairs = _kernel_terms.get(vectors, lambda _: _build_kernel_terms(svm))
    left = np.column_stack([X, np.einsum("ij,ij->i", X, X), np.ones(len(X))])
    blocks = np.array_split(left, 1 + len(X) * len(vectors) // _BLOCK_CELLS)
    margins = np.concatenate([np.exp(block @ right) @ weights for block in blocks]) + svm.intercept_
    if n_pairs == 1:
        return margins[:, 0]
    first, second = np.eye(len(svm.n_support_))[pairs]
    sums = margins @ (first - second)
    return (margins >= 0) @ first + (margins < 0) @ second + sums / (3 * (np.abs(sums) + 1))


def _is_valid_kernel_param(name: str, value: Any) -> bool:
    if isinstance(value, str):
        return name == "gamma" and value in ("scale", "auto")
    valid_types = int | np.integer if name == "degree" else int | float | np.number
    return (
        isinstance(value, valid_types) and math.isfinite(value) and (name == "coef0" or value >= 0)
    )


def _fit_precomputed(model: Any, svm: Any, request: Request, n_bytes: int) -> Iterator[Stage]:
    import sklearn

    from jaxhpo_envs.families.stages import Stage

    fold = request.fold
    kernel_params = svm.kernel, *(getattr(svm, name) for name in _KERNEL_PARAMS[svm.kernel])
    # A fold keeps one kernel and overwrites it: fresh memory costs more than the arithmetic.
    key = fold.key, "kernel"
    cached_params, kernels, kernel_seconds = request.cache.get(key) or (None, [], 0.0)
    if cached_params != kernel_params:
        # The cache evicts other entries before these pages are first written.
        kernels = kernels or [np.empty((len(X), len(fold.y))) for X in (fold.X, *fold.inputs)]
        request.cache.put(key, (None, kernels, 0.0), n_bytes)
        start_time = time.perf_counter()
        _fill_kernels(kernels, svm, request)
        kernel_seconds = time.perf_counter() - start_time
        request.cache.put(key, (kernel_params, kernels, kernel_seconds), n_bytes)
    train, *inputs = kernels

    start_time = time.perf_counter() - kernel_seconds
    settings = {"kernel": svm.kernel, "gamma": svm.gamma}
    svm.set_params(kernel="precomputed", gamma="auto")
    with sklearn.config_context(assume_finite=True):
        weights = {} if fold.weights is None else {"sample_weight": fold.weights}
        model.fit(train, fold.y, **weights)
    seconds = time.perf_counter() - start_time
    built, row_seconds = None, 0.0
    if request.model_bytes:
        # libsvm predicts far more slowly than the matrix above was made.
        built, probe_rows = (
            _convert_to_feature_model(model, fold.X, settings),
            fold.inputs[0][:_PROBE_ROWS],
        )
        start_time = time.perf_counter()
        built[0].predict(probe_rows)
        row_seconds = (time.perf_counter() - start_time) / len(probe_rows)
    yield Stage(None, [model] * len(inputs), inputs, seconds, lambda: built, 0, row_seconds)


def _convert_to_feature_model(model: Any, X: Any, settings: Params) -> tuple[Any, bytes]:
    """Return a copy of `model`, fitted on the kernel matrix of `X`, that predicts from rows.

    `settings` has the original `kernel` and `gamma`.
    """
    from sklearn.utils.validation import validate_data

    model, rows = copy.deepcopy(model), np.asarray(X, np.float64)
    svm = getattr(model, "regressor_", model)
    for estimator in (svm, getattr(model, "regressor", model)):
        estimator.set_params(**settings)
    svm.support_vectors_ = np.ascontiguousarray(rows[svm.support_])
    svm.shape_fit_ = rows.shape
    # Records the number and names of the columns.
    validate_data(svm, X, skip_check_array=True)
    # scikit-learn has no public way to set the gamma that it predicts with.
    svm._gamma = _resolve_gamma(svm, rows)
    return model, b""


def _resolve_gamma(svm: Any, train: np.ndarray) -> float:
    if svm.gamma == "scale":
        return 1 / (train.shape[1] * variance) if (variance := train.var()) else 1.0
    return 1 / train.shape[1] if svm.gamma == "auto" else svm.gamma


def _fill_kernels(kernels: list[np.ndarray], svm: Any, request: Request) -> None:
    """Write to `kernels` the kernel of the training rows with themselves and with each input."""
    from sklearn.utils import check_array

    train, *inputs = (
        check_array(X, dtype=np.float64, order="C") for X in (request.fold.X, *request.fold.inputs)
    )
    gamma = _resolve_gamma(svm, train)
    columns = np.ascontiguousarray(train.T)
    norms = np.einsum("ij,ij->i", train, train)

    for kernel, rows in zip(kernels, (train, *inputs), strict=True):
        for start in range(0, len(rows), _BLOCK_ROWS):
            request.control.raise_if_cancelled()
            row_block = rows[start : start + _BLOCK_ROWS]
            block = np.matmul(row_block, columns, out=kernel[start : start + _BLOCK_ROWS])
            if svm.kernel == "rbf":
                block *= 2
                block -= norms
                block -= np.einsum("ij,ij->i", row_block, row_block)[:, None]
                block *= gamma
                np.exp(block, out=block)
            elif svm.kernel != "linear":
                block *= gamma
                block += svm.coef0
                block[:] = (
                    _compute_power(block, svm.degree) if svm.kernel == "poly" else np.tanh(block)
                )
    np.fill_diagonal(kernels[0], _compute_diagonal(svm, train, gamma))


def _compute_diagonal(svm: Any, train: np.ndarray, gamma: float) -> np.ndarray | float:
    """Return the kernel's diagonal for `train`, bit for bit as libsvm computes it.

    Its solver keeps only the diagonal in double precision. It rounds all other entries to single
    precision, which hides their summation order.
    """
    from scipy.linalg.blas import ddot

    if svm.kernel == "rbf":
        return 1.0
    norms = np.array([ddot(row, row) for row in train])
    if svm.kernel == "sigmoid":
        return np.array([math.tanh(gamma * norm + svm.coef0) for norm in norms])
    return (
        norms if svm.kernel == "linear" else _compute_power(gamma * norms + svm.coef0, svm.degree)
    )


def _compute_power(base: np.ndarray, exponent: int) -> np.ndarray | float:
    """Return `base ** exponent` by repeated squaring, as libsvm does; `np.power` is slower."""
    result: np.ndarray | float = 1.0
    while exponent:
        exponent, is_odd = divmod(exponent, 2)
        result = result * base if is_odd else result
        base = base * base if exponent else base
    return result


FAMILY = SupportVectors()
