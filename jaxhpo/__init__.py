"""Hyperparameter tuning driven by a jitted actor-critic.

The exports in `__init__.pyi` load on first use, so that `jaxhpo --help` and `jaxhpo.agent` import
only what they need.
"""

import lazy_loader

_load_export, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name == "__version__":
        from importlib.metadata import version

        return version("jaxhpo")
    return _load_export(name)
