"""An agent's name, weights and prior."""

from dataclasses import dataclass
from pathlib import Path

from jaxhpo.policies import AGENTS
from jaxhpo.policies.pretrained.prior import Prior
from jaxhpo.policies.pretrained.weights import Layers, Weights, load_shipped_weights, load_weights
from jaxhpo_envs.errors import create_unknown_name_error


@dataclass(frozen=True)
class PolicySpec:
    """Only the pretrained agent has `weights`, and a `prior` only in a space that it knows.

    With `is_fit`, it takes the rewards for validation scores.
    """

    name: str
    weights: Weights | None = None
    prior: Prior | None = None
    is_fit: bool = False

    @property
    def pruner(self) -> Layers:
        """The pruner's actor: that of `weights`, or else the shipped one."""
        return (self.weights or load_shipped_weights()).pruner

    @classmethod
    def load(cls, agent: str | Path) -> PolicySpec:
        """`agent` is a name, or the path of weights from `jaxhpo train`."""
        if str(agent).endswith(".npz"):
            return cls("pretrained", load_weights(Path(agent)))
        if agent not in AGENTS:
            raise create_unknown_name_error("agent", agent, AGENTS)
        return cls(str(agent), load_shipped_weights() if agent == "pretrained" else None)
