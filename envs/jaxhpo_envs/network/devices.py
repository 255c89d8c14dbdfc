"""Selects the JAX device for a fit of the network."""

import importlib.util
from typing import Any

import jax
import jax.extend.backend

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.pools import child

_are_accelerators_disabled = False


def find_device(platform: str | None) -> Any:
    """Return the first device of `platform`. None is the CPU, unless `jax_platforms` omits it."""
    platforms = jax.config.values["jax_platforms"]
    if platform is None:
        platform = "cpu" if not platforms or "cpu" in platforms else jax.default_backend()
    if platform != "cpu":
        _enable_accelerators()
    elif not platforms and child.is_running_job() and importlib.util.find_spec("jax_plugins"):
        _disable_accelerators()
    try:
        return jax.local_devices(backend=platform)[0]
    except RuntimeError:
        raise JaxhpoError(
            f"JAX finds no {platform.upper()}. A GPU needs jaxhpo's [cuda] extra and an NVIDIA"
            " driver, and JAX_PLATFORMS must not exclude the device."
        ) from None


def _disable_accelerators() -> None:
    """JAX initialises all installed backends at once, which opens a CUDA context in each worker."""
    global _are_accelerators_disabled
    _are_accelerators_disabled = True
    jax.config.update("jax_platforms", "cpu")
    # The worker's next job may run the user's own JAX code.
    child.call_after_job(_enable_accelerators)


def _enable_accelerators() -> None:
    """Undo `_disable_accelerators`, if it was called."""
    global _are_accelerators_disabled
    if _are_accelerators_disabled:
        _are_accelerators_disabled = False
        jax.config.update("jax_platforms", None)
        jax.extend.backend.clear_backends()
