"""The default policy: a prior from other tables, a Gaussian process, and a meta-trained actor.

`prior` and `weights` need only NumPy, so that the first trials can be chosen before JAX loads.
"""
