"""Learning curves as a pruner sees them. Values are losses, so lower is better.

The functions take the array namespace `xp`: NumPy on the host, and `jax.numpy` in a trace.
"""
