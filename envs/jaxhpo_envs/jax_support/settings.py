"""JAX's settings, as the policy needs them regardless of the calling program's."""

import contextlib
from collections.abc import Iterator

import jax

_SETTINGS = {
    # NaN marks a failure or an idle environment, and an infinity a bound that is not yet known.
    jax.debug_nans: False,
    jax.debug_infs: False,
    jax.debug_key_reuse: False,
    jax.disable_jit: False,
    jax.transfer_guard: "allow",
    jax.numpy_dtype_promotion: "standard",
    jax.numpy_rank_promotion: "allow",
    jax.default_prng_impl: "threefry2x32",
    jax.threefry_partitionable: True,
    # A GPU would multiply matrices in too few bits for a Gaussian process.
    jax.default_matmul_precision: "highest",
}


@contextlib.contextmanager
def override_jax_config(preserve_x64: bool = False) -> Iterator[None]:
    """Apply `_SETTINGS` in this thread, and disable 64-bit types unless `preserve_x64`.

    The user's functions must run outside this context.
    """
    with contextlib.ExitStack() as stack:
        for setting, value in _SETTINGS.items():
            stack.enter_context(setting(value))  # type: ignore[operator]
        if not preserve_x64:
            stack.enter_context(jax.enable_x64(False))
        yield
