"""`TableEncoder`: converts a DataFrame to a model's input, fitted on the training rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, ClassVar, Literal, get_args

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import check_is_fitted

from jaxhpo_envs.caching import TransientProperty
from jaxhpo_envs.errors import JaxhpoError, create_unknown_name_error
from jaxhpo_envs.preprocessing.category_codes import build_categorical, sort_by_frequency
from jaxhpo_envs.preprocessing.column_formats import ColumnFormat
from jaxhpo_envs.preprocessing.column_matching import select_columns
from jaxhpo_envs.preprocessing.column_table import ColumnTable
from jaxhpo_envs.preprocessing.dtype_conversion import (
    convert_to_numpy_dtypes,
    read_column,
    read_columns,
)
from jaxhpo_envs.preprocessing.feature_screening import find_uninformative_columns
from jaxhpo_envs.preprocessing.missing_values import find_na_categories, restore_na_category
from jaxhpo_envs.preprocessing.ngrams import TextNgrams, estimate_ngram_count
from jaxhpo_envs.preprocessing.numeric_features import (
    extract_date_features,
    find_low_precision_columns,
)
from jaxhpo_envs.preprocessing.output_names import list_encoded_names, list_layout_names
from jaxhpo_envs.preprocessing.raw_table import RawTable, ReadOptions, to_pandas
from jaxhpo_envs.preprocessing.schema import Schema
from jaxhpo_envs.preprocessing.table_parsing import ParsedTable
from jaxhpo_envs.preprocessing.target_statistics import Statistics, TargetStatistics
from jaxhpo_envs.preprocessing.text import N_TOPICS, TextTopics

Encoding = Literal["codes", "categories", "scaled"]

# How many of a column's most frequent categories get distinct codes. The rest share one.
_MAX_CATEGORIES = {"codes": 10_000, "categories": 250, "scaled": 32}
_TASKS, _KINDS = ("classification", "regression"), ("number", "boolean", "category", "date", "text")


class TableEncoder(TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Encodes a DataFrame of numbers, categories, dates and free text.

    Parameters
    ----------
    encoding : {"codes", "categories", "scaled"}
        "codes" numbers the categories, and "categories" keeps them as pandas categoricals; both
        leave missing numbers missing. "scaled" one-hot encodes categories, standardises numbers,
        and fills in missing ones with their mean beside a column that marks them.
    task : {"classification", "regression"}
    text : tuple of str
        The columns that hold free text. Any other column of strings holds categories.
    kinds : dict, "auto" or None
        Takes only these columns, each read as the command line reads that kind: "number",
        "boolean", "category", "date" or "text". "auto" finds the kinds as the command line does,
        and leaves out identifiers and constants. None takes every column by its dtype.
    layout : dict or None
        Keeps positions and names for settings that refer to columns. Maps each input column to
        the names of its features: the first takes the column's position in the output DataFrame,
        and the others follow the last column. A column that is not read gives zeros.
    statistics : {"high_cardinality", "pairs"}
        What gets out-of-fold target means: columns of over 250 categories, or also other
        categories, repeated integers and pairs of those, with their counts. None do with `layout`.
    ngrams : bool
        Encodes text as hashed word and character n-grams instead of topics, for a linear model.
        With any text, the output is then a sparse array. Requires `encoding="scaled"`.
    """

    __metadata_request__fit: ClassVar = {"groups": True, "times": True}

    # The defaults are for encoders that earlier releases saved.
    layout: Mapping[str, Sequence[str]] | None = None
    zones_: Mapping[Any, str | None] = MappingProxyType({})
    missing_: Mapping[Any, tuple[bool, list[str]]] = MappingProxyType({})
    statistics: Statistics = "high_cardinality"
    statistics_: TargetStatistics | None = None
    ngrams = False
    ngrams_: TextNgrams | None = None

    def __init__(
        self,
        encoding: Encoding = "codes",
        task: str = "classification",
        text: tuple[str, ...] = (),
        kinds: Mapping[str, str] | Literal["auto"] | None = None,
        layout: Mapping[str, Sequence[str]] | None = None,
        statistics: Statistics = "high_cardinality",
        ngrams: bool = False,
    ) -> None:
        self.encoding, self.task, self.text, self.kinds = encoding, task, text, kinds
        self.layout, self.statistics, self.ngrams = layout, statistics, ngrams

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Earlier releases stored scikit-learn's `TargetEncoder`, fitted on category codes.
        state = dict(state)
        if categories := state.pop("crowded_", None):
            state["statistics_"] = TargetStatistics.from_target_encoder(
                categories, state.pop("means_")
            )
        super().__setstate__(state)

    def fit(
        self, X: pd.DataFrame, y: Any = None, groups: Any = None, times: Any = None
    ) -> TableEncoder:
        """Learn the encoding of `X`, with the arguments of `fit_transform`. Return `self`."""
        self.fit_transform(X, y, groups, times)
        return self

    def fit_transform(
        self, X: pd.DataFrame, y: Any = None, groups: Any = None, times: Any = None, **_: Any
    ) -> Any:
        """Fit on the DataFrame `X` and the target `y`, and return `X` encoded.

        A row's target statistics use no row with the same value in `groups`, and only rows with an
        earlier value in `times`. Without `y` there are no target statistics.
        """
        self._check_settings(X := to_pandas(X))
        self.columns_ = np.array(list(map(str, X.columns)))
        self.schema_, text = None, self.text
        if self.kinds is not None:
            if isinstance(self.kinds, str):
                parsed = parse_informative_columns(X, text)
                kinds: Mapping[str, str] = parsed.kinds
            else:
                kinds = self.kinds
                parsed = Schema(kinds, {}).conform(
                    RawTable.from_frame(X), ReadOptions(), is_training=True
                )
            X, self.schema_ = parsed.frame, Schema(kinds, parsed.formats)
            text = self.schema_.text
        X, self.zones_ = convert_to_numpy_dtypes(X)
        self.numeric_ = list(X.select_dtypes(["number", "bool"]).columns)
        self.dates_ = list(X.select_dtypes("datetime").columns)
        self.ngrams_ = TextNgrams(tuple(text)) if self.ngrams and len(text) else None
        self.topics_ = {name: TextTopics() for name in text if not self.ngrams}
        table = ColumnTable.from_frame(X)
        derived = [topics.fit_transform(table, name) for name, topics in self.topics_.items()]
        self.rescaled_ = (
            {} if self.encoding == "scaled" else find_low_precision_columns(X[self.numeric_])
        )
        categories = {
            name: sort_by_frequency(X[name])
            for name in X.columns.drop([*self.numeric_, *self.dates_, *text])
        }
        self.categories_ = {
            name: values[: _MAX_CATEGORIES[self.encoding]] for name, values in categories.items()
        }
        self.missing_ = {
            name: (X[name].hasnans, find_na_categories(np.asarray(X[name].unique(), object)))
            for name in (*self.categories_, *text)
        }
        self.statistics_ = None
        del self._formats
        if self.layout is not None:
            self.observed_ = X.notna().any().to_dict()
            return self._assemble_layout(table, self.layout)
        if y is not None:
            statistics = TargetStatistics(self.statistics, self.task, self.encoding != "scaled")
            derived += statistics.cross_fit(
                X[[*self.numeric_, *categories]], y, categories, groups, times
            )
            self.statistics_ = statistics if statistics.keys_ else None

        numbers = self._build_numeric_features(table, derived)
        missing = np.isnan(numbers)
        # An all-missing column has no information, and some estimators reject it.
        self.observed_ = ~missing.all(axis=0)
        if self.encoding == "scaled" and self.observed_.any():
            self.scaler_ = StandardScaler().fit(numbers[:, self.observed_])
            self.incomplete_ = missing[:, self.observed_].any(axis=0)
        features = self._assemble_features(table, numbers)
        if self.ngrams_:
            return _join_sparse(features, self.ngrams_.fit_transform(table))
        return self._convert_codes(features)

    def transform(self, X: Any) -> Any:
        """Return the DataFrame `X` encoded, as an array or a DataFrame according to `encoding`."""
        check_is_fitted(self, "observed_")
        table = X if isinstance(X, ColumnTable) else ColumnTable.from_frame(to_pandas(X))
        return self.encode_table(table)

    def encode_table(self, table: ColumnTable, as_codes: bool = False) -> Any:
        """Return `table` encoded. With `as_codes`, an array of codes replaces categoricals."""
        table = (
            self._conform_columns(table)
            if self.schema_ is None
            else read_columns(table.frame, self.schema_)
        )
        if self.layout is not None:
            return self._assemble_layout(table, self.layout)
        derived = [topics.transform(table, name) for name, topics in self.topics_.items()]
        derived += self.statistics_.transform(table) if self.statistics_ else []
        features = self._assemble_features(table, self._build_numeric_features(table, derived))
        if self.ngrams_:
            return _join_sparse(features, self.ngrams_.transform(table))
        return features if as_codes else self._convert_codes(features)

    @property
    def feature_names_in_(self) -> np.ndarray:
        return self.columns_.astype(object)

    @property
    def n_features_in_(self) -> int:
        return len(self.columns_)

    def estimate_text_width(self, X: pd.DataFrame) -> int:
        """Return the approximate number of non-zero features that `text` adds to a row of `X`."""
        columns = [column for name, column in X.items() if name in list(self.text)]
        return sum(map(estimate_ngram_count, columns)) if self.ngrams else N_TOPICS * len(columns)

    @TransientProperty
    def _formats(self) -> dict[Any, ColumnFormat]:
        """The format of each category and text column, which holds the index of its categories."""
        formats = {}
        for name in {**self.categories_, **self.missing_}:
            has_missing, na_categories = self.missing_.get(name, (False, []))
            formats[name] = ColumnFormat(
                categories=self.categories_.get(name),
                has_missing=has_missing,
                na_categories=na_categories,
            )
        return formats

    def _conform_columns(self, table: ColumnTable) -> ColumnTable:
        """Return `table` with the dtypes of `fit`, and with missing values written as they were."""
        if table.source_frame is not None:
            frame = self._convert_dtypes(table.source_frame)
            table = table if frame is table.source_frame else ColumnTable.from_frame(frame)
        restored_columns = {}
        for name, column_format in self._formats.items():
            # With both or neither in training, there is nothing to restore.
            if column_format.has_missing != bool(column_format.na_categories):
                column = table.get_categories(name)
                if (restored := restore_na_category(name, column, column_format)[0]) is not column:
                    restored_columns[name] = restored
        return table.replace_columns(restored_columns)

    def _convert_dtypes(self, X: pd.DataFrame) -> pd.DataFrame:
        """Return the fitted columns of `X`, converted where their dtype differs from `fit`'s."""
        text = self.ngrams_.columns if self.ngrams_ else self.topics_
        labels = [*self.numeric_, *self.dates_, *text, *self.categories_]
        X = X if set(labels) <= set(X.columns) else select_columns(X, labels)
        dtypes, parsed = dict(zip(X.columns, X.dtypes, strict=True)), {}
        for name in self.numeric_:
            if dtypes[name].kind not in "biuf":
                parsed[name] = read_column(X[name], "number")
        for name in self.dates_:
            is_naive = isinstance(dtypes[name], np.dtype) and dtypes[name].kind == "M"
            if (zone := self.zones_.get(name)) or not is_naive:
                parsed[name] = read_column(X[name], "date", ColumnFormat(zone=zone))
        X = X.copy(deep=False) if parsed else X
        for name, column in parsed.items():
            X[name] = column.frame.iloc[:, 0].array
        return X

    def _check_settings(self, X: pd.DataFrame) -> None:
        if isinstance(self.text, str):
            raise JaxhpoError(f"text must be a list of columns, got {self.text!r}.")
        if not (self.kinds is None or self.kinds == "auto" or isinstance(self.kinds, Mapping)):
            raise JaxhpoError(f"kinds must be a dict, 'auto' or None, got {self.kinds!r}.")
        if self.ngrams and (self.encoding != "scaled" or self.layout is not None):
            raise JaxhpoError(
                f"ngrams=True requires encoding='scaled' and no layout, got {self.encoding!r}."
            )
        checks: list[tuple[str, Any, Any]] = [
            ("encoding", [self.encoding], _MAX_CATEGORIES),
            ("task", [self.task], _TASKS),
            ("value of statistics", [self.statistics], get_args(Statistics)),
            ("column", self.text, X.columns),
            ("kind", self.kinds.values() if isinstance(self.kinds, Mapping) else (), _KINDS),
        ]
        for noun, values, valid_names in checks:
            for value in [value for value in values if value not in valid_names]:
                raise create_unknown_name_error(noun, value, valid_names)

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the name of each output feature. `input_features` is ignored."""
        return np.array(list_encoded_names(self), object)

    def _build_numeric_features(self, table: ColumnTable, derived: list[np.ndarray]) -> np.ndarray:
        dtype = np.float64 if self.encoding == "scaled" else np.float32
        numbers = table.get_numbers(self.numeric_, dtype)
        numbers = numbers.copy("K") if self.rescaled_ else numbers
        for name, (center, scale) in self.rescaled_.items():
            numbers[:, [self.numeric_.index(name)]] = (table.get_numbers([name]) - center) / scale
        derived = [*(_get_date_features(table, name) for name in self.dates_), *derived]
        return np.concatenate([numbers, *derived], axis=1, dtype=dtype) if derived else numbers

    def _encode_categories(self, table: ColumnTable, name: Any) -> np.ndarray:
        return table.get_categories(name).encode(self._formats[name].category_index)

    def _assemble_features(self, table: ColumnTable, numbers: np.ndarray) -> np.ndarray:
        """Return the observed `numbers`, followed by the codes or indicators of the categories."""
        numbers = numbers if self.observed_.all() else numbers[:, self.observed_]
        codes = [self._encode_categories(table, name) for name in self.categories_]
        if self.encoding != "scaled":
            if not codes:
                return np.ascontiguousarray(numbers)
            return np.concatenate([numbers.T, codes], dtype=np.float32).T
        parts = [numbers]
        if numbers.shape[1]:
            if np.isinf(numbers).any():
                raise JaxhpoError("X contains infinity, which encoding='scaled' cannot encode.")
            is_missing = np.isnan(numbers)
            scaled = (numbers - self.scaler_.mean_) / self.scaler_.scale_
            np.copyto(scaled, 0.0, where=is_missing)
            parts = [scaled, is_missing[:, self.incomplete_]]
        if codes:
            offsets = np.cumsum([0, *(len(values) + 2 for values in self.categories_.values())])
            parts.append(indicators := np.zeros((len(table), offsets[-1]), bool))
            indicators[np.arange(len(table)), np.array(codes) + offsets[:-1, None]] = True
        return np.concatenate(parts, axis=1, dtype=np.float64)

    def _convert_codes(self, features: np.ndarray) -> Any:
        """Return `features`, as a DataFrame with categoricals if `encoding` gives any."""
        if self.encoding != "categories" or not self.categories_:
            return features
        numbers, codes = np.split(features.T, [features.shape[1] - len(self.categories_)])
        # A view would retain the codes as floats too.
        columns: dict[str, Any] = {f"n{index}": row for index, row in enumerate(numbers.copy())}
        for index, (row, values) in enumerate(zip(codes, self.categories_.values(), strict=True)):
            columns[f"c{index}"] = build_categorical(row.astype(np.int16), len(values) + 2)
        return pd.DataFrame(columns, copy=False)

    def _assemble_layout(self, table: ColumnTable, layout: Mapping[str, Sequence[str]]) -> Any:
        first_features, derived_features = [], []
        for name, feature_names in layout.items():
            features: list[Any] = []
            if name in self.categories_:
                codes, levels = self._encode_categories(table, name), self.categories_[name]
                is_categorical = self.encoding == "categories"
                features = [build_categorical(codes, len(levels) + 2) if is_categorical else codes]
            elif name in self.topics_:
                features = list(self.topics_[name].transform(table, name).T)
            elif self.observed_.get(name) and name in self.dates_:
                features = list(_get_date_features(table, name).T)
            elif self.observed_.get(name):
                features = list(table.get_numbers([name]).T)
            features += [np.zeros(len(table))] * (len(feature_names) - len(features))
            first_features.append(features[0])
            derived_features += features[1 : len(feature_names)]
        names = list_layout_names(layout)
        return pd.DataFrame(dict(zip(names, first_features + derived_features, strict=True)))


def parse_informative_columns(X: Any, text: tuple[str, ...] = ()) -> ParsedTable:
    """Parse `X` without its constant and identifier columns. `text` names the free-text columns."""
    table, text_kinds = RawTable.from_frame(X), dict.fromkeys(text, "text")
    try:
        parsed = table.parse_columns(list(table.columns), ReadOptions(kinds=text_kinds))
    except JaxhpoError as error:
        raise JaxhpoError(
            f"{error} Those options are the command line's: in Python, give the column its"
            " dtype, as with pandas.to_datetime, pandas.to_numeric or astype, or drop it."
        ) from None
    ignored = find_uninformative_columns(parsed.frame, parsed.kinds, text_kinds)
    kinds = {name: kind for name, kind in parsed.kinds.items() if name not in ignored}
    return replace(parsed, table=ColumnTable.from_frame(parsed.frame[list(kinds)]), kinds=kinds)


def estimate_encoded_bytes(X: pd.DataFrame, encoding: Encoding) -> int:
    """Return the approximate size in bytes of `X` under `encoding`."""
    return (8 if encoding == "scaled" else 4) * len(X) * estimate_encoded_width(X, encoding)


def estimate_encoded_width(X: pd.DataFrame, encoding: Encoding) -> int:
    """Return the approximate number of features of `X` under `encoding`."""
    counts = [len(dtype.categories) for dtype in X.dtypes if isinstance(dtype, pd.CategoricalDtype)]
    one_hot = sum(min(count, _MAX_CATEGORIES["scaled"]) + 1 for count in counts)
    return X.shape[1] + one_hot * (encoding == "scaled")


def has_categories(X: Any) -> bool:
    return isinstance(X, pd.DataFrame) and not all(map(pd.api.types.is_numeric_dtype, X.dtypes))


def _get_date_features(table: ColumnTable, name: Any) -> np.ndarray:
    return table.get_cached(("dates", name), lambda: extract_date_features(table.get_dates(name)))


def _join_sparse(features: np.ndarray, ngrams: sparse.csr_array) -> sparse.csr_array:
    return sparse.hstack([sparse.csr_array(features, dtype=np.float32), ngrams], format="csr")
