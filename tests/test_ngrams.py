"""Hashed n-grams of text columns, for the linear models."""

import functools
import re
import zipfile
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from sklearn.utils import murmurhash3_32

from jaxhpo import JaxhpoError, TableEncoder, load_model
from jaxhpo.io.dataset import Roles, build_dataset
from jaxhpo.storage.database import MODEL_FILE
from jaxhpo.storage.model_file import save_model
from jaxhpo.storage.table_model import TableModel
from jaxhpo_envs.evaluation.setup import make_problem
from jaxhpo_envs.families import get_family
from jaxhpo_envs.families.pipeline import build_pipeline
from jaxhpo_envs.preprocessing import ngrams
from jaxhpo_envs.preprocessing.column_table import ColumnTable
from jaxhpo_envs.preprocessing.raw_table import RawTable, ReadOptions


def create_reviews(row_count=200):
    """Return a table whose label depends only on the order of two words."""
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=row_count)
    phrases = np.array(["helpful not harmful", "harmful not helpful"])[labels]
    notes = [f"visit {rng.integers(1000)} was {phrase}" for phrase in phrases]
    return pd.DataFrame({"note": notes, "clinic": rng.integers(40, size=row_count), "y": labels})


def count_buckets(text, token_type):
    tokens = re.findall(r"\w\w+", text.lower()) if token_type == "word" else text.lower()
    hashes = [murmurhash3_32(token, positive=True) for token in tokens]

    def extend_bucket(bucket, token_hash):
        return (bucket * ngrams.HASH_MULTIPLIER + token_hash) % ngrams.BUCKET_COUNT

    return Counter(
        functools.reduce(extend_bucket, hashes[start : start + length], 0)
        for length in ngrams.NGRAM_LENGTHS[token_type]
        for start in range(len(hashes) - length + 1)
    )


def test_features_match_their_definition_in_any_batch(monkeypatch):
    monkeypatch.setattr(ngrams, "_BATCH_ROWS", 7)
    rng, alphabet = np.random.default_rng(0), list("aabbAÉİ 語😀.")
    texts = ["".join(rng.choice(alphabet, rng.integers(25))) for _ in range(120)]
    X = pd.DataFrame({"a": [None, *texts[1:60]], "b": texts[60:]})
    encoder = ngrams.TextNgrams(("a", "b"))
    actual = encoder.fit_transform(ColumnTable.from_frame(X)).toarray()
    for index, row in X.fillna("").iterrows():
        expected = []
        for (token_type, columns), buckets, idf in zip(
            encoder.blocks_, encoder.buckets_, encoder.idf_, strict=True
        ):
            counts = sum((count_buckets(row[name], token_type) for name in columns), Counter())
            block = idf * [counts[bucket] and 1 + np.log(counts[bucket]) for bucket in buckets]
            expected += list(ngrams.BLOCK_NORM * block / (np.linalg.norm(block) or 1))
        np.testing.assert_allclose(actual[index], expected, rtol=1e-5)
        if index < 10:
            np.testing.assert_array_equal(
                encoder.transform(ColumnTable.from_frame(X.loc[[index]])).toarray()[0],
                actual[index],
            )


@pytest.mark.parametrize("texts", [["", None], ["one text", "differs"], ["same words"] * 2])
def test_text_alone_is_encoded(texts):
    encoder = TableEncoder("scaled", text=("note",), ngrams=True)
    X = pd.DataFrame({"note": texts})
    expected_shape = 2, len(encoder.fit(X).get_feature_names_out())
    assert encoder.transform(X).shape == expected_shape
    assert encoder.transform(X[:0]).shape[0] == 0


@pytest.mark.parametrize(
    ("family", "task"), [("logistic_regression", "classification"), ("ridge", "regression")]
)
def test_saved_linear_model_learns_word_order_and_holds_no_words(family, task, tmp_path):
    frame = create_reviews()
    dataset = build_dataset(RawTable.from_frame(frame[:150]), Roles(task=task), ReadOptions())
    pipeline = build_pipeline(get_family(family), task, 0, dataset.schema.text)
    pipeline.set_params(encode__statistics="pairs").fit(dataset.X, dataset.y)
    save_model(TableModel(pipeline, dataset.schema, dataset.classes), tmp_path)
    model, test = load_model(tmp_path), frame[150:]
    np.testing.assert_array_equal(model.predict(test).round(), test["y"])
    np.testing.assert_allclose(
        model.core().predict(model.encode(test)), model.predict(test), atol=1e-5
    )
    with zipfile.ZipFile(tmp_path / MODEL_FILE) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert not any("harmful".encode(codec) in content for codec in ("utf-8", "utf-32-le"))


def test_cost_estimate_grows_with_the_length_of_the_text():
    frame = create_reviews()
    pipeline = build_pipeline(get_family("ridge"), "regression", 0, ("note",))
    expected = pipeline[0].fit_transform(frame[["note"]]).nnz / len(frame)
    actual = make_problem(pipeline, frame[["note"]], frame["y"]).shape[1]
    assert actual == pytest.approx(expected, rel=0.3)


def test_ngrams_require_the_scaled_encoding():
    with pytest.raises(JaxhpoError, match="ngrams=True requires encoding='scaled'"):
        TableEncoder("codes", text=("note",), ngrams=True).fit(create_reviews())
