"""Search spaces, and the map between their values and the unit cube."""

from jaxhpo_envs.spaces.dimensions import Categorical, Dimension, Float, Int
from jaxhpo_envs.spaces.files import load_space
from jaxhpo_envs.spaces.space import Params, Space, as_space

__all__ = ["Categorical", "Dimension", "Float", "Int", "Params", "Space", "as_space", "load_space"]
