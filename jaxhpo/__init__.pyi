from .auto import AutoClassifier, AutoRegressor
from .minimizer import make_policy, minimize
from .optuna import OptunaSampler
from .optuna_pruner import OptunaPruner
from .search_cv import SearchCV, builtin_space, stop_workers
from .storage.frames import load_trials
from .storage.model_file import load_model
from .storage.table_model import RegressionPipeline, Rescaled, TableEncoder
from .tables.task import load_rows
from .training_minimizer import minimize_training
from .tuner import Categorical, Float, Int, JaxhpoError, NoResultError, Tuner

__version__: str

__all__ = [
    "AutoClassifier",
    "AutoRegressor",
    "Categorical",
    "Float",
    "Int",
    "JaxhpoError",
    "NoResultError",
    "OptunaPruner",
    "OptunaSampler",
    "RegressionPipeline",
    "Rescaled",
    "SearchCV",
    "TableEncoder",
    "Tuner",
    "builtin_space",
    "load_model",
    "load_rows",
    "load_trials",
    "make_policy",
    "minimize",
    "minimize_training",
    "stop_workers",
]
