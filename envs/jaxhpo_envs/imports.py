"""Faster imports and compilation, for processes that jaxhpo owns."""

import gc
import importlib
import types
from collections.abc import Sequence
from typing import Any

import platformdirs

# The type of an unresolved `lazy import` in a user's module. Python 3.14 has none.
LAZY_IMPORT_TYPE: Any = getattr(types, "LazyImportType", ())
_ALLOCATIONS_PER_COLLECTION = 20_000


def get_jax_environment_defaults() -> dict[str, str]:
    """Return default values for JAX's environment variables."""
    return {
        # JAX would otherwise take most of a GPU's memory for a small network.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAX_COMPILATION_CACHE_DIR": platformdirs.user_cache_dir("jaxhpo"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def preload(modules: Sequence[str]) -> None:
    """Import `modules` with garbage collection disabled, and raise the collection threshold."""
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    gc.disable()
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()
