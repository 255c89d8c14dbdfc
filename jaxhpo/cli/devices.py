"""Configures JAX for a command, by environment variables, before it is imported."""

import os

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.imports import get_jax_environment_defaults

# XLA's older code generator for the CPU compiles faster. This selects it for every program.
LEGACY_EMITTER_XLA_FLAG = "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"


def select_device(device: str, is_large: bool = False) -> None:
    """Select "cpu" or "gpu". "auto" is the GPU only for a large job, and if there is one."""
    os.environ.update(
        {**get_jax_environment_defaults(), "XLA_FLAGS": LEGACY_EMITTER_XLA_FLAG, **os.environ}
    )
    if device == "cpu" or (device == "auto" and not is_large):
        os.environ["JAX_PLATFORMS"] = "cpu"
        return
    if device == "auto":
        return
    import jax

    try:
        jax.config.update("jax_default_device", jax.devices("gpu")[0])
    except RuntimeError:
        raise JaxhpoError(
            "JAX finds no GPU. Install jaxhpo with its [cuda] extra on a machine with an NVIDIA"
            " driver, or use --device cpu."
        ) from None
