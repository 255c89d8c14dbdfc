"""The pretrained agent's weights file: plain arrays in a versioned `.npz`."""

import functools
import itertools
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jaxhpo.policies.pretrained.prior import Prior
from jaxhpo_envs.curves.features import FEATURE_COUNT
from jaxhpo_envs.errors import JaxhpoError, require_format
from jaxhpo_envs.files import write_atomically
from jaxhpo_envs.replay.status import Choice

FORMAT_VERSION = 3
SHIPPED_WEIGHTS_PATH = Path(__file__).with_name("weights.npz")

# The kernel and bias of each layer of a perceptron.
type Layers = Sequence[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Weights:
    """The learned parameters of the pretrained agent.

    Attributes:
        network: The flattened parameters of the actor-critic that scores candidates.
        priors: By family, each with the names of its inputs.
        portfolio: The initial design of a blend's search, in order.
        pruner: The actor that prunes trials.
    """

    network: np.ndarray
    priors: dict[str, tuple[list[str], Prior]]
    portfolio: Sequence[Choice] = ()
    pruner: Layers = ()

    def save(self, path: Path) -> None:
        """Write the weights to `path` atomically."""
        arrays = {"format_version": np.array(FORMAT_VERSION), "network": self.network}
        arrays["portfolio"] = np.array(json.dumps(self.portfolio))
        for index, (kernel, bias) in enumerate(self.pruner):
            arrays |= {f"pruner.kernel{index}": kernel, f"pruner.bias{index}": bias}
        for family, (names, prior) in self.priors.items():
            arrays[f"{family}.names"] = np.array(names)
            arrays |= {f"{family}.{key}": value for key, value in prior._asdict().items()}
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **arrays)


def load_weights(path: Path) -> Weights:
    """Return the weights in `path`. Fields that an earlier format lacks are the shipped ones."""
    try:
        with np.load(path, allow_pickle=False) as arrays:
            require_format(path, int(arrays["format_version"]), FORMAT_VERSION)
            families = [key.removesuffix(".names") for key in arrays if key.endswith(".names")]
            priors = {
                family: (
                    arrays[f"{family}.names"].tolist(),
                    Prior(*(arrays[f"{family}.{name}"] for name in Prior._fields)),
                )
                for family in families
            }
            version, network = arrays["format_version"], arrays["network"]
            if version == 1:
                return replace(load_shipped_weights(), network=network, priors=priors)
            portfolio = [Choice(*fields) for fields in json.loads(str(arrays["portfolio"]))]
            pruner = load_shipped_weights().pruner if version == 2 else _read_pruner(arrays)
            return Weights(network, priors, portfolio, pruner)
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise JaxhpoError(f"Cannot read agent weights from {path}: {error}") from None


def _read_pruner(arrays: Mapping[str, np.ndarray]) -> Layers:
    count = sum(key.startswith("pruner.kernel") for key in arrays)
    layers = [(arrays[f"pruner.kernel{i}"], arrays[f"pruner.bias{i}"]) for i in range(count)]
    widths = [FEATURE_COUNT, *(bias.size for _, bias in layers[:-1]), 1]
    shapes = [(kernel.shape, bias.shape) for kernel, bias in layers]
    expected_shapes = [(pair, pair[1:]) for pair in itertools.pairwise(widths)]
    if shapes != expected_shapes:
        raise ValueError(f"the pruner's layers have shapes {shapes}, expected {expected_shapes}.")
    return layers


@functools.cache
def load_shipped_weights() -> Weights:
    """Return the weights that are included in the package."""
    return load_weights(SHIPPED_WEIGHTS_PATH)
