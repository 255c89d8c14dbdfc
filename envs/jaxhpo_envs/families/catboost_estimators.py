"""CatBoost's estimators, extended to find a DataFrame's categorical columns by their dtype."""

from typing import Any, Self

import catboost
import pandas as pd


class _InfersCategories(catboost.CatBoost):
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, **fit_params: Any) -> Self:
        """Fit as CatBoost does. `cat_features` defaults to the categorical columns of `X`."""
        if isinstance(X, pd.DataFrame) and "cat_features" not in self.get_params():
            fit_params.setdefault("cat_features", list(X.select_dtypes("category").columns))
        return super().fit(X, y, sample_weight=sample_weight, **fit_params)

    @property
    def n_features_in_(self) -> int:
        """The number of features. CatBoost's own is 0 for a model that was loaded or copied."""
        return len(self.feature_names_ or ())


class CatBoostClassifier(_InfersCategories, catboost.CatBoostClassifier):
    """`catboost.CatBoostClassifier`, with `cat_features` taken from the dtypes."""

    def predict(self, X: Any, *args: Any, **kwargs: Any) -> Any:
        """Predict as CatBoost does, but return the labels of several classes as a vector."""
        predictions = super().predict(X, *args, **kwargs)
        return predictions[:, 0] if getattr(predictions, "shape", ())[1:] == (1,) else predictions


class CatBoostRegressor(_InfersCategories, catboost.CatBoostRegressor):
    """`catboost.CatBoostRegressor`, with `cat_features` taken from the dtypes."""
