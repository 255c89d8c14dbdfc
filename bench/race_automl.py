"""The contestants of race.py that choose their own models. They import nothing of jaxhpo."""

import tempfile
from typing import Any

from race_entry import CORE_COUNT, Entry


class AutoGluon:
    def __init__(self, entry: Entry, **options: Any) -> None:
        from autogluon.tabular import TabularPredictor

        self._directory, n_classes = tempfile.TemporaryDirectory(), len(set(entry.y))
        problem_type, metric = "binary" if n_classes == 2 else "multiclass", "log_loss"
        if entry.task == "regression":
            problem_type, metric = "regression", "root_mean_squared_error"
        self._predictor = TabularPredictor(
            "label", problem_type, metric, self._directory.name, verbosity=0
        )
        table = entry.X.assign(label=entry.y)
        self._predictor.fit(table, time_limit=entry.seconds_left, num_gpus=0, **options)
        self._is_loaded = False

    def predict(self, X: Any) -> Any:
        return self._load_predictor().predict(X).to_numpy()

    def predict_proba(self, X: Any) -> Any:
        return self._load_predictor().predict_proba(X).sort_index(axis=1).to_numpy()

    def _load_predictor(self) -> Any:
        """Keep the models in memory, as each prediction would otherwise read them from disk."""
        if not self._is_loaded:
            self._predictor.persist(max_memory=None)
            self._is_loaded = True
        return self._predictor


def fit_flaml_automl(entry: Entry) -> Any:
    from flaml import AutoML

    automl = AutoML()
    metric = "rmse" if entry.task == "regression" else "log_loss"
    options = {"time_budget": entry.seconds_left, "seed": entry.seed, "verbose": 0}
    automl.fit(entry.X, entry.y, task=entry.task, metric=metric, **options)
    return automl


def fit_lightgbm_script(entry: Entry) -> Any:
    """One untuned LightGBM, stopped early on a tenth of the rows. It ignores the budget."""
    import lightgbm
    from sklearn.model_selection import train_test_split
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    def convert_columns(X: Any) -> Any:
        names = X.select_dtypes(exclude="number").columns
        X = X.astype(dict.fromkeys(names, str)).astype(dict.fromkeys(names, "category"))
        return X.set_axis([f"x{index}" for index in range(X.shape[1])], axis=1)

    is_classifier = entry.task == "classification"
    X, X_valid, y, y_valid = train_test_split(
        convert_columns(entry.X),
        entry.y,
        test_size=0.1,
        stratify=entry.y if is_classifier else None,
        random_state=entry.seed,
    )
    model = (lightgbm.LGBMClassifier if is_classifier else lightgbm.LGBMRegressor)(
        n_estimators=5000, learning_rate=0.05, num_leaves=63, colsample_bytree=0.6, verbose=-1
    )
    callbacks: Any = [lightgbm.early_stopping(50, verbose=False)]
    model.set_params(n_jobs=CORE_COUNT).fit(
        X, y, eval_set=[(X_valid, y_valid)], callbacks=callbacks
    )
    return make_pipeline(FunctionTransformer(convert_columns), model)


def fit_default_catboost(entry: Entry) -> Any:
    """CatBoost's defaults, with all but numbers as categories. It ignores the budget."""
    import catboost
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    names = list(entry.X.select_dtypes(exclude="number"))

    def convert_columns(X: Any) -> Any:
        return X.assign(**{name: X[name].astype(str).fillna("") for name in names})

    is_classifier = entry.task == "classification"
    model = (catboost.CatBoostClassifier if is_classifier else catboost.CatBoostRegressor)(
        cat_features=names, random_seed=entry.seed, verbose=0, allow_writing_files=False
    )
    model.fit(convert_columns(entry.X), entry.y)
    return make_pipeline(FunctionTransformer(convert_columns), model)


def fit_tfidf(entry: Entry) -> Any:
    """Untuned TF-IDF of all columns' text, and logistic regression. It ignores the budget."""
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    join_columns = FunctionTransformer(lambda X: X.astype(str).fillna("").agg(" ".join, axis=1))
    pipeline = make_pipeline(join_columns, TfidfVectorizer(), LogisticRegression(max_iter=1000))
    return pipeline.fit(entry.X, entry.y)
