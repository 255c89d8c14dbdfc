"""The action and observation types of `ReplayEnv`. Importing them does not load JAX."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import jax


class Choice(NamedTuple):
    """The configuration at index `rank` of `model`'s initial design, with `effort` times its work.

    A higher `effort` is, for example, a lower learning rate with more iterations.
    """

    model: str
    rank: int
    effort: float


class SearchStatus(NamedTuple):
    """The state of a blend's search. The first ten fields are arrays `[C]`, indexed by choice.

    A trial's seconds are its CPU time divided by the number of workers. A loss is the logarithm of
    the ratio of a validation loss to that of a constant prediction.

    Attributes:
        family: The index of the choice's model, in alphabetical order.
        expected_seconds: The static estimate; infinite for a choice that was not recorded.
        ended_at: When the trial finished. Until then it is infinite, and `seconds`, `loss` and
            `blend_loss` are 0.
        blend_loss: The blend's loss immediately after the trial finished.
        weight: The trial's current weight in the blend.
        now, budget: Seconds from the start of the search.
        price: The penalty for using the whole `budget`, in log test loss.
        shape: `[3]`, the numbers of training rows, features and classes.
    """

    family: jax.Array
    rank: jax.Array
    effort: jax.Array
    expected_seconds: jax.Array
    is_started: jax.Array
    ended_at: jax.Array
    seconds: jax.Array
    loss: jax.Array
    blend_loss: jax.Array
    weight: jax.Array
    now: jax.Array
    budget: jax.Array
    price: jax.Array
    shape: jax.Array
