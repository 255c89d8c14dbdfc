"""The user's callbacks, which receive each trial once and whose errors do not stop the search."""

import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from jaxhpo_envs.errors import JaxhpoError, format_count
from jaxhpo_envs.evaluation.records import Store, Trial, TrialState
from jaxhpo_envs.spaces import Params

Callback = Callable[[Trial], Any]


@dataclass
class Callbacks:
    """One callable that calls all the `functions` of a search.

    Attributes:
        get_display_params: Returns a copy of a trial's `params`, under the user's names.
    """

    functions: Sequence[Callback]
    get_display_params: Callable[[Params], Params] = dict
    _reported_numbers: set[int] = field(default_factory=set)
    _errors: dict[int, list[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (isinstance(self.functions, Sequence) and all(map(callable, self.functions))):
            raise JaxhpoError(f"callbacks must be a list of functions, got {self.functions!r}.")

    def skip_stored(self, store: Store) -> None:
        """Exclude the finished trials in `store`, as a resumed search replays them."""
        finished = [trial for trial in store.trials() if trial.state is not TrialState.RUNNING]
        self._reported_numbers |= {trial.number for trial in finished if trial.kind.is_counted}

    def __call__(self, trial: Trial) -> bool:
        """Call each function with `trial`, and return whether any of them returned True."""
        if trial.number in self._reported_numbers:
            return False
        self._reported_numbers.add(trial.number)
        results = []
        for index, function in enumerate(self.functions):
            trial_copy = replace(trial, params=self.get_display_params(trial.params))
            try:
                results.append(function(trial_copy))
            except Exception:
                self._errors.setdefault(index, []).append(traceback.format_exc())
        return any(result is True or result is np.True_ for result in results)

    def report_remaining_trials(self, trials: Iterable[Trial]) -> None:
        """Call the functions with those `trials` not yet reported, such as the refinement's."""
        for trial in trials:
            self(trial)

    def warn_of_errors(self) -> None:
        """Warn of each function that raised. Call it last, as a filter can make warnings raise."""
        for index, errors in self._errors.items():
            message = (
                f"callbacks[{index}] failed on {format_count(len(errors), 'trial')}, and the search"
            )
            warnings.warn(f"{message} went on. The first error:\n{errors[0]}", stacklevel=3)
