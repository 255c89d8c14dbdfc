"""Reports, generators, threads and `catch` in a `Tuner`. They hold for any trained weights."""

import _thread
import contextlib
import itertools
import math
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest

from jaxhpo import Float, Int, JaxhpoError, NoResultError, Tuner, load_trials

SPACE = {"x": Float(-5, 5)}
STEP_COUNT = 10


def generate_losses(params, step_count=STEP_COUNT):
    for step in range(step_count):
        yield (params["x"] - 1) ** 2 + 1 / (step + 1)


def describe_trials(tuner):
    return [
        (trial.params, trial.state, trial.value, trial.reported_values) for trial in tuner.trials
    ]


def create_tuner(**options):
    return Tuner(SPACE, **{"seed": 0, "agent": "random", "max_steps": STEP_COUNT} | options)


def run_first_trial(tuner, value=1.0):
    tuner.optimize(lambda params: (value for _ in range(STEP_COUNT)), 1)
    return tuner


@pytest.mark.slow
@pytest.mark.parametrize("max_steps", [STEP_COUNT, None])
def test_generator_equals_a_report_loop_in_either_direction(max_steps):
    tuner = Tuner(SPACE, seed=0, max_steps=max_steps)
    best = tuner.optimize(generate_losses, 30)
    assert best.state == "complete"
    assert best.value == best.reported_values[STEP_COUNT - 1] < 0.5
    assert sum(len(trial.reported_values) for trial in tuner.trials) < 30 * STEP_COUNT * 0.8
    maximizer = Tuner(SPACE, "maximize", 0, max_steps=max_steps)
    for expected in tuner.trials:
        (trial,) = maximizer.ask()
        losses = list(generate_losses(trial.params))
        if not any(maximizer.report(trial, step, -loss) for step, loss in enumerate(losses)):
            maximizer.tell(trial, -losses[-1])
        assert (trial.params, trial.state) == (expected.params, expected.state)
        assert trial.last_step == expected.last_step
        assert (trial.value is None) == (trial.state == "pruned")


def test_pruned_generator_is_closed_and_a_complete_one_runs_to_its_end(eager_agent):
    events = []

    def train(params):
        try:
            yield from generate_losses(params)
            events.append("ended")
        finally:
            events.append("closed")

    tuner = create_tuner(agent=eager_agent, start=[{"x": 1.0}])
    tuner.optimize(train, 2)
    assert events == ["ended", "closed", "closed"]
    assert [(trial.state, trial.last_step) for trial in tuner.trials] == [
        ("complete", STEP_COUNT - 1),
        ("pruned", 0),
    ]


def test_without_max_steps_no_trial_is_pruned_at_a_known_length_or_with_the_best_result(
    eager_agent,
):
    curves = iter([[2.0], [1.5, 1.0], [9.0], [9.0, 9.0], [9.0, 9.0, 0.5], [9.0] * 5])
    tuner = create_tuner(agent=eager_agent, max_steps=None)
    tuner.optimize(lambda params: (value for value in next(curves)), 6)
    assert [trial.value for trial in tuner.trials] == [2.0, 1.0, 9.0, 9.0, 0.5, None]
    assert tuner.trials[-1].last_step == 3


@pytest.mark.parametrize("values", [[], [1.0, math.nan]])
def test_generator_without_a_finite_last_value_fails(values):
    tuner = create_tuner()
    with pytest.raises(NoResultError):
        tuner.optimize(lambda params: (value for value in values), 1)
    assert tuner.trials[0].state == "failed"


@pytest.mark.parametrize(
    ("values", "message"), [(itertools.repeat(1.0), "max_steps=10"), ([None], "must be a number")]
)
def test_invalid_yield_fails_the_trial_and_is_never_caught(values, message):
    tuner, generator = create_tuner(), (value for value in values)
    with pytest.raises(JaxhpoError, match=message):
        tuner.optimize(lambda params: generator, 3, catch=(ValueError,))
    assert [trial.state for trial in tuner.trials] == ["failed"]
    assert generator.gi_frame is None


def test_pruned_trial_is_never_the_best_and_takes_no_further_call(eager_agent, tmp_path):
    tuner = create_tuner(agent=eager_agent, storage=tmp_path)
    tuner.optimize(lambda params: (value for value in [0.5, 1.0]), 1)
    (trial,) = tuner.ask()
    assert not tuner.report(trial, 0, 0.0)
    assert tuner.report(pickle.loads(pickle.dumps(trial)), 3, 7.0) is True
    assert (trial.state, trial.value, tuner.best_value) == ("pruned", None, 1.0)
    assert load_trials(tmp_path)["score"].tolist() == [1.0, 1.0]
    with pytest.raises(JaxhpoError, match="pruned at step 3"):
        tuner.report(trial, 4, 1.0)
    with pytest.raises(JaxhpoError, match="pruned at step 3"):
        tuner.tell(trial, 1.0)
    with pytest.raises(JaxhpoError, match="already told"):
        tuner.report(tuner.best_trial, 4, 1.0)


@pytest.mark.parametrize(
    ("step", "value", "message"),
    [
        (2, 1.0, "must exceed 2"),
        (1, 1.0, "must exceed 2"),
        (STEP_COUNT, 1.0, "none above 9"),
        *((step, 1.0, "whole number") for step in (-1, 3.0, "3", True, None, np.arange(3))),
        *((3, value, "must be a number") for value in ("1", None, [1.0], np.ones(2), 10**400)),
    ],
    ids=lambda value: str(value)[:16],
)
def test_invalid_report_raises_and_changes_nothing(step, value, message):
    tuner = create_tuner()
    (trial,) = tuner.ask()
    tuner.report(trial, 2, 5.0)
    with pytest.raises(JaxhpoError, match=message):
        tuner.report(trial, step, value)
    assert (trial.state, trial.reported_values) == ("running", {2: 5.0})


def test_array_scalars_are_numbers():
    tuner = create_tuner()
    (trial,) = tuner.ask()
    tuner.report(trial, np.int8(0), np.float16(2))
    tuner.report(trial, jnp.int32(1), jnp.bfloat16(1))
    assert repr(trial.reported_values) == "{0: 2.0, 1: 1.0}"


@pytest.mark.parametrize(
    "options", [{"n_jobs": 0}, {"n_jobs": 1.5}, {"catch": "ValueError"}, {"catch": BaseException}]
)
def test_invalid_options_raise(options):
    with pytest.raises(JaxhpoError, match=next(iter(options))):
        create_tuner().optimize(generate_losses, 1, **options)
    with pytest.raises(JaxhpoError, match="max_steps"):
        create_tuner(max_steps=0)


@pytest.mark.slow
def test_early_stop_counts_the_training_of_pruned_trials(eager_agent):
    values = itertools.chain([1.0], itertools.repeat(2.0))
    tuner = create_tuner(agent=eager_agent)
    tuner.optimize(lambda params: (value for value in [next(values)] * 4))
    assert tuner.stop_reason == "converged"
    assert 40 <= sum(len(trial.reported_values) for trial in tuner.trials) / 4 < 45


@pytest.mark.parametrize("catch", [(KeyError, ValueError), ValueError])
def test_catch_fails_only_the_trial(catch, caplog, tmp_path):
    errors = iter([ValueError("too large"), None, ValueError("too large"), OSError()])

    def train(params):
        yield -float(len(tuner.trials))
        if error := next(errors):
            raise error

    tuner = create_tuner(storage=tmp_path)
    with pytest.raises(NoResultError, match="ValueError: too large"):
        tuner.optimize(train, 1, catch=catch)
    with pytest.raises(OSError, match=r"^$"):
        tuner.optimize(train, 9, catch=catch)
    assert [trial.state for trial in tuner.trials] == ["failed", "complete", "failed", "failed"]
    assert caplog.messages[0] == "Trial 0 raised ValueError: too large"
    assert load_trials(tmp_path)["error"][2] == tuner.trials[2].error == "ValueError: too large"


def test_threads_run_trials_concurrently_and_store_them_all(tmp_path):
    barrier = threading.Barrier(4, timeout=60)

    def train(params):
        barrier.wait()
        yield from generate_losses(params)

    with contextlib.closing(create_tuner(storage=tmp_path)) as tuner:
        tuner.optimize(train, 40, n_jobs=4)
    assert (len(tuner.trials), tuner.stop_reason) == (40, "max_trials")
    assert {trial.state for trial in tuner.trials} == {"complete", "pruned"}
    assert describe_trials(create_tuner(storage=tmp_path)) == describe_trials(tuner)


def test_user_threads_share_a_tuner():
    tuner = Tuner({"x": Int(1, 60)}, agent="grid")

    def run_trials(_):
        for (trial,) in iter(tuner.ask, []):
            if not tuner.report(trial, 0, trial.params["x"]):
                tuner.tell(trial, trial.params["x"])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_trials, range(4)))
    assert [trial.number for trial in tuner.trials] == list(range(60))
    assert (len({trial.params["x"] for trial in tuner.trials}), tuner.best_value) == (60, 1)


def test_error_in_one_thread_stops_the_search_and_leaves_no_trial_running():
    def evaluate(params):
        return 1 / params["x"]

    tuner = create_tuner(start=[{"x": 1.0}, {"x": 0.0}])
    with pytest.raises(ZeroDivisionError):
        tuner.optimize(evaluate, timeout=600, early_stop=False, n_jobs=3)
    states = [trial.state for trial in tuner.trials]
    assert (states.pop(1), set(states)) == ("failed", {"complete"})


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_ctrl_c_closes_generators_and_their_trials_restart(n_jobs):
    barrier, closed_params = threading.Barrier(n_jobs, _thread.interrupt_main, 60), []

    def train(params):
        try:
            yield 5.0
            barrier.wait()
            while True:
                threading.Event().wait(0.01)
                yield 5.0
        finally:
            closed_params.append(params)

    tuner = create_tuner(max_steps=None)
    with pytest.raises(KeyboardInterrupt):
        tuner.optimize(train, n_jobs=n_jobs)
    assert [trial.state for trial in tuner.trials] == ["running"] * len(closed_params)
    tuner.optimize(lambda params: (value for value in [1.0]), n_jobs)
    assert [trial.reported_values for trial in tuner.trials] == [{0: 1.0}] * n_jobs


@pytest.mark.slow
def test_killed_study_retains_its_reports_and_continues_exactly(tmp_path):
    source = f"""
from jaxhpo import Float, Tuner

def train(params):
    for step in range({STEP_COUNT}):
        if len(tuner.trials) > 20 and step == 2:
            print(flush=True)
            input()
        yield (params["x"] - 1) ** 2 + 1 / (step + 1)

tuner = Tuner({{"x": Float(-5, 5)}}, seed=0, max_steps={STEP_COUNT}, storage={str(tmp_path)!r})
tuner.optimize(train, 100)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], **pipes) as process:
        process.stdout.readline()
        process.kill()
    tuner = create_tuner(agent="pretrained", storage=tmp_path)
    assert (tuner.trials[-1].state, tuner.trials[-1].last_step) == ("running", 1)
    tuner.optimize(generate_losses, 15)
    expected = create_tuner(agent="pretrained")
    expected.optimize(generate_losses, len(tuner.trials), early_stop=False)
    assert describe_trials(tuner) == describe_trials(expected)


@pytest.mark.parametrize(("step", "expected_steps"), [(0, [0]), (2, [0, 1, 2]), (5, [0, 1, 3, 5])])
def test_reopened_trial_continues_or_restarts_once(tmp_path, step, expected_steps):
    with contextlib.closing(create_tuner(storage=tmp_path)) as tuner:
        (trial,) = tuner.ask()
        for stored_step, value in {0: 0.1, 1: math.nan, 3: -math.inf}.items():
            tuner.report(trial, stored_step, value)
    with contextlib.closing(create_tuner(storage=tmp_path)) as tuner:
        (trial,) = tuner.ask()
        assert repr(trial.reported_values) == "{0: 0.1, 1: nan, 3: -inf}"
        tuner.report(trial, step, 0.0)
        with pytest.raises(JaxhpoError, match="must exceed"):
            tuner.report(trial, step, 0.0)
    assert list(trial.reported_values) == expected_steps
    assert list(create_tuner(storage=tmp_path).trials[0].reported_values) == expected_steps


@pytest.mark.slow
def test_commands_show_pruned_trials(jaxhpo, eager_agent, tmp_path):
    tuner = run_first_trial(create_tuner(agent=eager_agent, storage=tmp_path))
    for trial, value in zip(tuner.ask(2), [3.0, math.nan], strict=True):
        assert tuner.report(trial, 0, value)
    rows = jaxhpo("trials", tmp_path).stdout.splitlines()[1:]
    assert [row.split(",")[1:3] for row in rows] == [
        ["complete", "1.0"],
        ["pruned", "3.0"],
        ["pruned", ""],
    ]
    assert jaxhpo("report", tmp_path).exit_code == 0
    page = (tmp_path / "report.html").read_text()
    assert "2 pruned" in page
    assert "Trial 0 won" in page
