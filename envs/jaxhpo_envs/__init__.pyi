from .curve_env import CurveEnv
from .curves.checkpoints import ResultRule
from .curves.files import load_curves, save_curves
from .curves.tasks import CurveTask
from .fit_env import FitEnv, open_fit_env
from .function_env import FunctionEnv
from .move_wrapper import MoveWrapper
from .replay_env import ReplayEnv

__all__ = [
    "CurveEnv",
    "CurveTask",
    "FitEnv",
    "FunctionEnv",
    "MoveWrapper",
    "ReplayEnv",
    "ResultRule",
    "load_curves",
    "open_fit_env",
    "save_curves",
]
