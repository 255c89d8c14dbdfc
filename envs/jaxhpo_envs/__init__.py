"""The problem side of jaxhpo: spaces, data, model families, pools and gymnax environments.

The exports in `__init__.pyi` load on first use, because workers must not import JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
