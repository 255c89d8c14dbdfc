"""Proposals for any number of running trials, from a policy that can resume a stored study."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxhpo.policies.protocol import StopConfig
from jaxhpo.policies.spec import PolicySpec
from jaxhpo.search.initial_design import generate_initial_points
from jaxhpo.search.proposer import Proposer
from jaxhpo_envs.spaces import Params, Space

EVENTS_PER_CHECKPOINT = 32
_MAX_REPLAYED_EVENTS = 2 * EVENTS_PER_CHECKPOINT


class Event(NamedTuple):
    """One ask or tell of trial `number`. `reward` is None for an ask, and NaN for a failure."""

    number: int
    params: Params
    point: np.ndarray
    is_proposed: bool
    reward: float | None


class TrialProposer:
    """Assigns numbered trials to the slots of a `Proposer`.

    Attributes:
        checkpoint_index: The number of events that the latest checkpoint covers.
    """

    def __init__(
        self, agent: str, space: Space, n_envs: int, seed: int | None, stop: StopConfig
    ) -> None:
        spec = PolicySpec.load(agent)
        initial_design = functools.partial(generate_initial_points, spec, space, n_envs)
        self.proposer = Proposer(spec, space, n_envs, seed, stop, initial_design)
        self.checkpoint_index = 0
        self._settings = f"agent={agent} n_envs={n_envs} seed={seed}"
        self._slots: dict[int, int] = {}

    def propose_trial(self, number: int) -> tuple[Params, np.ndarray] | None:
        """Return an untried configuration and its point, or None if the space is exhausted."""
        if self.proposer.busy.all():
            # The oldest trial releases its slot, and will be told as an external result.
            slot = self._slots.pop(next(iter(self._slots)))
        else:
            # A policy gives its first choice to the lowest free slot.
            slot = int(self.proposer.busy.argmin())
        if (params := self.proposer.ask(slot)) is None:
            return None
        self._slots[number] = slot
        return params, self.proposer.points[slot].copy()

    def tell_reward(self, number: int, point: np.ndarray, reward: float) -> None:
        if (slot := self._slots.pop(number, None)) is not None:
            self.proposer.tell(slot, reward)
        else:
            self.proposer.tell_point(point, reward)

    def create_checkpoint(self, event_count: int) -> dict[str, np.ndarray]:
        """Return the arrays from which `resume_events` continues after `event_count` events."""
        self.checkpoint_index = event_count
        header = {"settings": self._settings, "index": event_count, "slots": [*self._slots.items()]}
        return self.proposer.create_checkpoint() | {"header": np.array(json.dumps(header))}

    def resume_events(self, events: Sequence[Event], checkpoint: Mapping[str, np.ndarray]) -> None:
        """Bring the policy to the end of `events`, in a bounded number of steps.

        Replaying the events after `checkpoint` gives exactly the state of the earlier run. A long
        study with no usable checkpoint is told to the policy as a backlog of results.
        """
        self._restore_checkpoint(checkpoint, len(events))
        replay_index = self.checkpoint_index
        if len(events) - replay_index > _MAX_REPLAYED_EVENTS:
            replay_index = len(events)
            self._tell_backlog(events)
        asks = [event for event in events[:replay_index] if event.reward is None]
        self.proposer.skip_initial_design(sum(event.is_proposed for event in asks))
        for event in asks:
            self.proposer.history.add(event.params)
        for event in events[replay_index:]:
            if event.reward is not None:
                self.tell_reward(event.number, event.point, event.reward)
            elif event.is_proposed:
                self.proposer.script.append(event.point)
                self.propose_trial(event.number)
            else:
                self.proposer.history.add(event.params)

    def _restore_checkpoint(self, checkpoint: Mapping[str, np.ndarray], event_count: int) -> None:
        if not checkpoint:
            return
        header = json.loads(str(checkpoint["header"]))
        is_recent = event_count - header["index"] <= _MAX_REPLAYED_EVENTS
        is_usable = is_recent and header["settings"] == self._settings
        if is_usable and self.proposer.restore_checkpoint(checkpoint):
            self.checkpoint_index, self._slots = header["index"], dict(header["slots"])

    def _tell_backlog(self, events: Sequence[Event]) -> None:
        results = [(event.reward, event.point) for event in events if event.reward is not None]
        for reward, point in results:
            self.proposer.tell_point(point, reward)
