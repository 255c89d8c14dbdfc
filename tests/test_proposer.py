"""The host's side of the policy: the stop rule on NumPy, and the queue of results."""

import numpy as np
import pytest

from jaxhpo import Float
from jaxhpo.policies.protocol import StopConfig, StopStatus
from jaxhpo.policies.spec import PolicySpec
from jaxhpo.search.proposer import Proposer
from jaxhpo_envs.spaces import as_space

SPACE = as_space({"x": Float(0, 1), "y": Float(0, 1)})


def create_proposer(stop, n_initial_points=40):
    def draw_initial_design(rng):
        return iter(rng.random((n_initial_points, 2), np.float32))

    return Proposer(PolicySpec.load("pretrained"), SPACE, 4, 0, stop, draw_initial_design, True)


def test_initial_design_and_stop_rule_do_not_import_jax(script):
    source = """
        import sys
        from jaxhpo import Float
        from jaxhpo.policies.protocol import StopConfig
        from jaxhpo.policies.spec import PolicySpec
        from jaxhpo.search.proposer import Proposer
        from jaxhpo_envs.spaces import as_space

        spec, space = PolicySpec.load("pretrained"), as_space({"x": Float(0, 1)})
        stop = StopConfig(n_trials_no_change=9)
        proposer = Proposer(spec, space, 4, 0, stop, lambda rng: iter(rng.random((40, 1))))
        while not proposer.check_stop():
            proposer.ask(0)
            proposer.tell(0, 0.5)
        assert proposer.get_update_metrics() is None and proposer.get_network_weights().any()
        print("jax" in sys.modules)
    """
    assert script(source).strip() == "False"


def test_step_feeds_queued_results_to_the_sampler_without_recounting_them():
    proposer = create_proposer(StopConfig(n_trials_no_change=16))
    for index in range(11):
        proposer.ask(0)
        proposer.tell(0, 0.9 - index / 100)
        assert proposer.check_stop() is StopStatus.RUNNING
    assert proposer.step() is StopStatus.RUNNING
    assert np.asarray(proposer.state.sampler_state.posterior.observed.filled).sum() == 11


def test_load_time_does_not_change_proposals():
    def run_search(load_index):
        proposer, history = create_proposer(StopConfig(), n_initial_points=6), []
        for index in range(10):
            if index == load_index:
                proposer.load()
            params = proposer.ask(index % 2)
            proposer.tell(index % 2, -params["x"])
            history.append((params, proposer.check_stop(), proposer.get_update_metrics()))
        return history

    expected = run_search(None)
    assert expected[-1][2]["entropy"] >= 0
    assert run_search(0) == run_search(8) == expected


@pytest.mark.parametrize(
    ("noise", "expected"), [(None, StopStatus.RUNNING), (0.02, StopStatus.CONVERGED)]
)
def test_noise_of_the_best_reward_is_the_stop_tolerance(noise, expected):
    proposer = create_proposer(StopConfig(n_trials_no_change=2))
    for reward, reward_noise in [(0.9, None), (0.1, 1e-9), (0.91, noise)]:
        proposer.ask(0)
        proposer.tell(0, reward, reward_noise)
        status = proposer.check_stop()
    assert status is expected
