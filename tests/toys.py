"""Estimators with known scores and known faults."""

import os
import sys
import threading
import time
import warnings

import numpy as np
from sklearn.base import BaseEstimator

ROWS = np.arange(40.0)[:, None], np.zeros(40)


class Toy(BaseEstimator):
    """Scores `-(x - 0.3)^2` plus a ripple by fold, and writes a line to `log` for each fit."""

    def __init__(self, x=0.0, seconds=0.0, fault=None, log=None, ripple=0.0, most_rows=None):
        self.x, self.seconds, self.fault, self.log, self.ripple = x, seconds, fault, log, ripple
        self.most_rows = most_rows

    def fit(self, X, y):
        if self.log:
            with open(self.log, "a") as log:  # noqa: PTH123
                print(self.x, len(X), os.getpid(), "jax" in sys.modules, file=log)
        if self.fault == "exit":
            os._exit(3)
        if self.fault == "quit":
            sys.exit(3)
        if self.fault == "memory":
            np.empty(2**50)
        if self.fault == "raise":
            raise ValueError("broken on purpose")
        if self.fault == "warn":
            warnings.warn("warned on purpose", stacklevel=1)
        if self.fault == "lock":
            self.lock_ = threading.Lock()
        hangs = self.fault == "hang" or len(X) > (self.most_rows or len(X))
        time.sleep(600 if hangs else self.seconds)
        self.n_rows_ = len(X)
        return self

    def score(self, X, y):
        if self.fault == "nan":
            return float("nan")
        return -((self.x - 0.3) ** 2) + self.ripple * np.sin(X[0, 0] + 40 * self.x)


def logged(path):
    """The fits in a Toy's log, as (x, rows, process, whether JAX was loaded)."""
    rows = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
    return [(float(x), int(n), int(pid), jax == "True") for x, n, pid, jax in rows]
