"""XGBoost's `hist` algorithm in JAX, for many fits at once on a GPU."""

from jaxhpo_envs.boosting.params import is_supported
from jaxhpo_envs.boosting.table import Table, build_table
from jaxhpo_envs.boosting.trainer import BatchedTrainer

__all__ = ["BatchedTrainer", "Table", "build_table", "is_supported"]
