"""Latent semantic analysis of free-text columns."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.sparsefuncs_fast import inplace_csr_row_normalize_l2

from jaxhpo_envs.caching import IdentityCache
from jaxhpo_envs.preprocessing.column_table import ColumnTable

N_TOPICS, _N_BUCKETS, _MAX_FIT_ROWS = 24, 2**13, 20_000
# By `directions_`, its transpose in C order, to which each sparse product would copy it.
_projections = IdentityCache[np.ndarray]()


class TextTopics(BaseEstimator):
    """Encodes each text as its log length and its projections on the top TF-IDF components."""

    def fit_transform(self, table: ColumnTable, name: Any) -> np.ndarray:
        from sklearn.feature_extraction.text import TfidfTransformer
        from sklearn.utils.extmath import randomized_svd

        counts = _count_words(table, name)
        self.weighting_ = TfidfTransformer(sublinear_tf=True)
        weighted = self.weighting_.fit_transform(counts[:: 1 + len(table) // _MAX_FIT_ROWS])
        self.directions_ = randomized_svd(weighted, N_TOPICS, n_iter=3, random_state=0)[2]
        return self._project_counts(counts)

    def transform(self, table: ColumnTable, name: Any) -> np.ndarray:
        return self._project_counts(_count_words(table, name))

    def _project_counts(self, counts: Any) -> np.ndarray:
        # `weighting_.transform`, without its input validation.
        weighted = counts.copy()
        weighted.data = np.log(weighted.data) + 1
        weighted.data *= self.weighting_.idf_[weighted.indices]
        inplace_csr_row_normalize_l2(weighted)
        topics = weighted @ _projections.get(self.directions_, lambda rows: rows.T.copy())
        return np.column_stack([np.log1p(counts @ np.ones(counts.shape[1], counts.dtype)), topics])


def _count_words(table: ColumnTable, name: Any) -> Any:
    from sklearn.feature_extraction.text import HashingVectorizer

    # Hashed, so that a saved model holds no list of the users' words.
    counter = HashingVectorizer(
        n_features=_N_BUCKETS, alternate_sign=False, norm=None, dtype=np.float32
    )
    return table.get_cached(("words", name), lambda: counter.transform(table.get_texts(name)))
