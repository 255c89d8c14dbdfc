"""gymnax itself, imported so that it neither fails under the host's settings nor changes them."""

import os

import jax

__all__ = ["environment", "spaces"]

_variables = set(os.environ)
# Its modules make arrays as they load.
with jax.transfer_guard("allow"):
    from gymnax.environments import environment, spaces

# Gymnasium sets these for its rendering, which is never used here.
for _name in os.environ.keys() - _variables:
    del os.environ[_name]
