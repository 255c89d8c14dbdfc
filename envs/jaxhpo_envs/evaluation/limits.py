"""Refusing a job that cannot fit in memory before any of it has run."""

import pandas as pd

from jaxhpo_envs.errors import JaxhpoError
from jaxhpo_envs.evaluation.memory import get_memory_limit
from jaxhpo_envs.families.base import Family
from jaxhpo_envs.preprocessing.encoding import estimate_encoded_bytes

# A fit holds the raw rows, the encoded rows and the library's internal copy.
_COPIES_PER_FIT = 2.5


def fits_in_memory(n_encoded_bytes: int) -> bool:
    """Return whether two concurrent fits on `n_encoded_bytes` of data fit in memory."""
    return 2 * _COPIES_PER_FIT * n_encoded_bytes <= get_memory_limit()


def require_memory(family: Family, X: pd.DataFrame, n_workers: int) -> None:
    """Raise `JaxhpoError` if `n_workers` concurrent fits of `family` on `X` exceed the memory."""
    bytes_per_fit, usable_bytes = (
        _COPIES_PER_FIT * estimate_encoded_bytes(X, family.encoding),
        get_memory_limit(),
    )
    if bytes_per_fit * max(n_workers, 1) > usable_bytes:
        max_workers = int(usable_bytes // bytes_per_fit)
        suggestion = (
            f"--workers {max_workers}"
            if max_workers
            else "fewer rows or columns, or another --model"
        )
        raise JaxhpoError(
            f"Each fit of {family.name} on this table needs about {bytes_per_fit / 2**30:.1f}"
            f" GiB, and {usable_bytes / 2**30:.1f} can be used here. Use {suggestion}."
        )
