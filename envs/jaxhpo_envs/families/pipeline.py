"""A family's estimator with the preprocessing for a raw table."""

from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from jaxhpo_envs.families.base import Family
from jaxhpo_envs.preprocessing.encoding import TableEncoder


def build_pipeline(family: Family, task: str, seed: int, text: tuple[str, ...] = ()) -> Pipeline:
    """Return a `TableEncoder` followed by `family`'s default estimator for `task`.

    `seed` is the estimator's `random_state`, and `text` names the text columns.
    """
    model = family.create_estimator(task, seed)
    if uses_ngrams := bool(text) and family.ngram_settings is not None:
        model.set_params(**family.ngram_settings or {})
    if task == "regression" and family.needs_scaled_target:
        model = TransformedTargetRegressor(model, transformer=StandardScaler())
    encoder = TableEncoder(family.encoding, task, text, ngrams=uses_ngrams)
    return Pipeline([("encode", encoder), ("model", model)])
