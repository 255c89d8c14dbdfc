"""The base class and delegation helpers of the searches that are scikit-learn estimators."""

import copy
from typing import Any, Self

from sklearn.base import BaseEstimator
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

_SHARED_PARAMS = ("client", "callbacks")


class SearchEstimator(BaseEstimator):
    """An estimator whose clones share `client` and `callbacks`, and whose pickles omit them.

    A client is an open connection, and a callback may hold one.
    """

    def __sklearn_clone__(self) -> Self:
        # `copy` goes through `__getstate__`.
        cloned = BaseEstimator.__sklearn_clone__(copy.copy(self))
        return cloned.set_params(**{name: getattr(self, name) for name in _SHARED_PARAMS})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(_SHARED_PARAMS)


def delegate_method(name: str) -> Any:
    """Return a method that calls `name` on `best_estimator_`, available only if that has it."""

    def has_method(search: Any) -> bool:
        require_refit(search, name)
        return bool(getattr(getattr(search, "best_estimator_", search.estimator), name))

    def call_best_estimator(self: Any, X: Any) -> Any:
        check_is_fitted(self, "best_estimator_")
        return getattr(self.best_estimator_, name)(X)

    call_best_estimator.__name__ = name
    call_best_estimator.__doc__ = (
        f"Return `best_estimator_.{name}(X)` for the rows `X`. Requires `refit`."
    )
    return available_if(has_method)(call_best_estimator)


def delegate_attribute(name: str) -> property:
    """Return a property that reads the attribute `name` of `best_estimator_`."""

    def get_attribute(search: Any) -> Any:
        require_refit(search, name)
        return getattr(search.best_estimator_, name)

    return property(get_attribute, doc=f"`{name}` of the refitted best estimator.")


def require_refit(search: Any, name: str) -> None:
    """Raise `AttributeError` for the attribute `name` if `search.refit` is false."""
    if not search.refit:
        raise AttributeError(f"{name} needs a refitted estimator, but refit is False.")
