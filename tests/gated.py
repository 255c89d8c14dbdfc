import time

from toys import Toy, logged


class Gated(Toy):
    """After `n_free` fits in its log, a fit waits until the file `gate` exists."""

    def __init__(self, x=0.0, log=None, ripple=0.0, gate=None, n_free=0):
        super().__init__(x, log=log, ripple=ripple)
        self.gate, self.n_free = gate, n_free

    def fit(self, X, y):
        while len(logged(self.log)) >= self.n_free and not self.gate.exists():
            time.sleep(0.01)
        return super().fit(X, y)
