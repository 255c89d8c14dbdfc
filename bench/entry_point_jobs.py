"""The jobs of entry_points.py. `JOB COUNT` runs JOB COUNT times and prints the last's seconds.

Imports are inside the functions, because they count towards the time.
"""

import sys
import time
from functools import cache
from typing import Any

N_TRIALS, MAX_ROWS_FOR_FOLDS = 24, 3000
SPACE_FILE = """
n_estimators = 5
max_depth = { type = "int", low = 2, high = 5 }
learning_rate = { type = "float", low = 0.1, high = 1.0 }
"""
_N_EVALUATIONS = 100


def _create_model() -> Any:
    from xgboost import XGBClassifier

    return XGBClassifier(n_estimators=5, enable_categorical=True, random_state=0)


def _get_search_options(X: Any) -> dict[str, Any]:
    """The space is that of `SPACE_FILE`."""
    from scipy.stats import randint, uniform
    from sklearn.model_selection import StratifiedShuffleSplit

    space = {"max_depth": randint(2, 6), "learning_rate": uniform(0.1, 0.9)}
    splitter = StratifiedShuffleSplit(1, test_size=0.25, random_state=0)
    cv = 5 if X.shape[0] < MAX_ROWS_FOR_FOLDS else splitter
    options = {"scoring": "neg_log_loss", "cv": cv, "n_jobs": -1, "random_state": 0}
    return {"estimator": _create_model(), "param_distributions": space, **options}


def _split_target(frame: Any) -> tuple[Any, Any]:
    text_columns = frame.select_dtypes(exclude=["number", "bool"]).columns
    frame = frame.astype(dict.fromkeys(text_columns, "category"))
    return frame.drop(columns="target"), frame["target"].factorize(sort=True)[0]


@cache
def _read_table() -> Any:
    import pandas as pd

    return pd.read_parquet("table.parquet")


@cache
def _load_arrays() -> tuple[Any, Any]:
    from scipy.sparse import csr_array

    X, y = _split_target(_read_table())
    return csr_array(X.to_numpy()) if (X[:100] == 0).to_numpy().mean() > 0.99 else X, y


def start_python() -> None:
    """Do nothing: the interpreter's start-up is the baseline for printing a file."""


def run_sklearn_script(n_trials: int = N_TRIALS, with_defaults: bool = True) -> None:
    import joblib
    import pandas as pd
    from sklearn.model_selection import RandomizedSearchCV, cross_val_score, train_test_split

    X, y = _split_target(pd.read_csv("table.csv"))
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.2, random_state=0, stratify=y)
    search = RandomizedSearchCV(n_iter=n_trials, **_get_search_options(X)).fit(X, y)
    # `jaxhpo run` also validates, refits and tests the library's defaults, once for a study.
    if with_defaults:
        defaults, options = _create_model().set_params(n_estimators=None), _get_search_options(X)
        print(cross_val_score(defaults, X, y, scoring=options["scoring"], cv=options["cv"]))
        print(defaults.fit(X, y).score(X_test, y_test))
    print(search.score(X_test, y_test))
    joblib.dump(search.best_estimator_, "model.joblib")
    pd.DataFrame(search.cv_results_).to_csv("results.csv")


def resume_sklearn_script() -> None:
    run_sklearn_script(n_trials=4, with_defaults=False)


def fit_sklearn_model() -> None:
    """Fit the model for `entry_points.py predict`."""
    import joblib
    import pandas as pd

    X, y = _split_target(pd.read_csv("train.csv"))
    joblib.dump(_create_model().set_params(n_estimators=200).fit(X, y), "model.joblib")


def predict_sklearn_csv() -> None:
    import joblib
    import pandas as pd

    predictions = joblib.load("model.joblib").predict(_split_target(pd.read_csv("table.csv"))[0])
    pd.DataFrame({"prediction": predictions}).to_csv(sys.stdout, index=False)


def print_pandas_trials() -> None:
    import pandas as pd

    pd.read_csv("results.csv").to_csv(sys.stdout)


def write_pandas_report() -> None:
    import pandas as pd
    from matplotlib.figure import Figure

    results = pd.read_csv("results.csv")
    for column in ("mean_fit_time", "param_max_depth", "param_learning_rate"):
        figure = Figure()
        results.plot.scatter(column, "mean_test_score", ax=figure.subplots())
        figure.savefig(f"{column}.svg")
    results.to_html("results.html")


def fit_search_cv() -> None:
    from jaxhpo import SearchCV

    X, y = _load_arrays()
    SearchCV(n_iter=N_TRIALS, early_stop=False, **_get_search_options(X)).fit(X, y)


def fit_randomized_search() -> None:
    from sklearn.model_selection import RandomizedSearchCV

    X, y = _load_arrays()
    RandomizedSearchCV(n_iter=N_TRIALS, **_get_search_options(X)).fit(X, y)


def predict_jaxhpo_frame() -> None:
    from jaxhpo import load_model

    load_model("a").predict(_read_table())


def predict_sklearn_frame() -> None:
    import joblib

    joblib.load("model.joblib").predict(_split_target(_read_table())[0])


def print_jaxhpo_trials() -> None:
    from jaxhpo import load_trials

    load_trials("a").to_csv(sys.stdout)


def _compute_quadratic(params: Any) -> Any:
    return (params["x"] - 1) ** 2 + params["y"] ** 2


def run_tuner() -> None:
    from jaxhpo import Float, Tuner

    tuner = Tuner({name: Float(-5, 5) for name in "xy"}, seed=0)
    for _ in range(_N_EVALUATIONS):
        (trial,) = tuner.ask()
        tuner.tell(trial, _compute_quadratic(trial.params))


def run_optuna() -> None:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    optuna.create_study().optimize(
        lambda trial: _compute_quadratic({name: trial.suggest_float(name, -5, 5) for name in "xy"}),
        _N_EVALUATIONS,
    )


def run_minimize() -> None:
    import jax

    from jaxhpo import Float, minimize

    space = {name: Float(-5, 5) for name in "xy"}
    minimize(_compute_quadratic, space, jax.random.key(0)).best_value.block_until_ready()


def run_jax_random_search() -> None:
    import jax

    x, y = jax.random.uniform(jax.random.key(0), (2, 160), minval=-5, maxval=5)
    jax.vmap(_compute_quadratic)({"x": x, "y": y}).min().block_until_ready()


if __name__ == "__main__":
    for _ in range(int(sys.argv[2])):
        start_time = time.perf_counter()
        globals()[sys.argv[1]]()
    print(time.perf_counter() - start_time)
