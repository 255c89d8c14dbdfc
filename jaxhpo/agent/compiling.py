"""`jit` with the CPU settings that suit small networks, for one program and not for all of JAX."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax

_OPTIONS: dict[str, Any] = {
    # The default order of operations suits many threads, and costs more than tiny ones take.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_copy_insertion_use_region_analysis": True,
}


# For functions that take settings as Python numbers, which have to reach the device.
allow_transfers = jax.transfer_guard("allow")


def jit_for_small_networks(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """Return `function` jitted with `_OPTIONS`, which apply only to an outermost program."""
    default_jit = jax.jit(function, **settings)
    tuned_jit = jax.jit(function, compiler_options=_OPTIONS, **settings)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # JAX refuses the options when nested. Any other error is raised again by `default_jit`.
        with contextlib.suppress(ValueError):
            return tuned_jit(*args, **kwargs)
        return default_jit(*args, **kwargs)

    call.lower, call.trace = default_jit.lower, default_jit.trace  # type: ignore[attr-defined]
    return call
