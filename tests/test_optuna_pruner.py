"""`OptunaPruner`. The tests assert only what holds for any trained weights."""

import copy
import datetime
import itertools
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import optuna
import pytest
from optuna.trial import TrialState, create_trial

from jaxhpo import JaxhpoError, OptunaPruner
from jaxhpo.policies.curve_pruner import CurvePruner

optuna.logging.set_verbosity(optuna.logging.ERROR)

RUNNING_NUMBERS = itertools.count(10_000)
STEP_COUNT = 20


def create_curve(number):
    rng = np.random.default_rng(number)
    decay = np.exp(-np.arange(STEP_COUNT) * rng.uniform(0.1, 0.5))
    return (rng.uniform(0, 2) + decay + rng.normal(0, 0.01, STEP_COUNT)).tolist()


def replay_curve(trial, sign=1):
    curve = create_curve(trial.number)
    for step, loss in enumerate(curve):
        trial.report(sign * loss, step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return sign * min(curve)


def create_study(pruner=None, **options):
    pruner = pruner or OptunaPruner(STEP_COUNT)
    return optuna.create_study(sampler=optuna.samplers.RandomSampler(0), pruner=pruner, **options)


def run_study(study, trial_count, sign=1, **options):
    study.optimize(lambda trial: replay_curve(trial, sign), trial_count, **options)
    return [(trial.state, trial.last_step) for trial in study.trials]


def create_running_trial(values):
    trial = create_trial(state=TrialState.RUNNING, intermediate_values=values)
    trial.number = next(RUNNING_NUMBERS)
    return trial


def create_complete_trial(curve, **fields):
    return create_trial(value=min(curve), intermediate_values=dict(enumerate(curve)), **fields)


def get_verdicts(pruner, study):
    curves = [create_curve(number)[:length] for number in range(40) for length in (1, 2, 5)]
    return [pruner.prune(study, create_running_trial(dict(enumerate(curve)))) for curve in curves]


@pytest.fixture(scope="module")
def expected_trials():
    return run_study(create_study(), 40)


@pytest.fixture
def added_results(monkeypatch):
    """The `result` of each call of `CurvePruner.add_trial`."""
    results, add_trial = [], CurvePruner.add_trial

    def record_result(self, steps, losses, result):
        results.append(result)
        add_trial(self, steps, losses, result)

    monkeypatch.setattr(CurvePruner, "add_trial", record_result)
    return results


@pytest.mark.parametrize("max_steps", [STEP_COUNT, None])
def test_pruning_saves_steps_and_finds_a_good_trial(max_steps):
    study = create_study(OptunaPruner(max_steps))
    trials = run_study(study, 40)
    assert trials[0] == (TrialState.COMPLETE, STEP_COUNT - 1)
    assert sum(step + 1 for _, step in trials) < 40 * STEP_COUNT / 2
    assert study.best_value <= sorted(min(create_curve(number)) for number in range(40))[8]


def test_one_pruner_serves_studies_of_one_name_and_both_directions(expected_trials):
    pruner = OptunaPruner(STEP_COUNT)
    minimized = create_study(pruner, study_name="name")
    maximized = create_study(pruner, study_name="name", direction="maximize")
    run_study(minimized, 25)
    assert run_study(maximized, 40, sign=-1) == expected_trials
    assert run_study(minimized, 15) == expected_trials


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda study: pickle.loads(pickle.dumps(study))])
def test_copied_study_continues_like_the_original(expected_trials, clone):
    study = create_study()
    run_study(study, 15)
    assert run_study(clone(study), 25) == expected_trials


def test_pickled_pruner_does_not_need_its_weights_file(eager_agent):
    data = pickle.dumps(OptunaPruner(agent=eager_agent))
    eager_agent.unlink()
    assert pickle.loads(data).prune(create_study(), create_running_trial({0: math.nan}))


@pytest.mark.slow
def test_workers_on_one_database_give_the_verdicts_of_one_study(expected_trials, tmp_path):
    options = {"storage": f"sqlite:///{tmp_path}/study.db", "study_name": "name"}
    workers = [create_study(**options, load_if_exists=True) for _ in range(2)]
    for index in range(8):
        run_study(workers[index % 2], 1)
    assert run_study(create_study(**options, load_if_exists=True), 4) == expected_trials[:12]


@pytest.mark.slow
def test_processes_share_a_journal_without_importing_jax(script, tmp_path):
    source = f"""
        import sys
        import optuna
        from optuna.storages.journal import JournalFileBackend, JournalStorage
        from jaxhpo import OptunaPruner

        def objective(trial):
            for step in range(10):
                trial.report(loss := trial.number + 1 / (step + 1), step)
                if trial.should_prune():
                    raise optuna.TrialPruned
            return loss

        storage = JournalStorage(JournalFileBackend({str(tmp_path / "journal")!r}))
        options = dict(storage=storage, study_name="name", load_if_exists=True)
        study = optuna.create_study(pruner=OptunaPruner(10), **options)
        study.optimize(objective, 10)
        print("jax" in sys.modules, study.best_trial.number, study.trials[-1].state.name)
    """
    with ThreadPoolExecutor(2) as pool:
        outputs = [output.split() for output in pool.map(script, [source] * 2)]
    assert [output[0] for output in outputs] == ["False"] * 2
    assert ["False", "0", "PRUNED"] in outputs


def test_threads_leave_the_state_that_a_new_pruner_derives():
    study = create_study()
    states = {state for state, _ in run_study(study, 60, n_jobs=4)}
    assert states == {TrialState.COMPLETE, TrialState.PRUNED}
    assert get_verdicts(study.pruner, study) == get_verdicts(OptunaPruner(STEP_COUNT), study)


def test_a_trial_that_asks_only_at_some_steps_is_judged(eager_agent):
    study = create_study()
    study.add_trial(create_complete_trial([1.0] * 200))
    pruner = OptunaPruner(200, agent=eager_agent)
    trials = (create_running_trial(dict.fromkeys(range(count), 2.0)) for count in range(100, 110))
    assert all(pruner.prune(study, trial) for trial in trials)


def test_each_finished_trial_is_added_once(added_results):
    run_study(create_study(), 30)
    assert len(added_results) == 29


@pytest.mark.parametrize(("later_count", "added_count"), [(3, 4), (31, 32), (32, 51), (50, 51)])
def test_late_trial_is_inserted_by_its_completion_time(added_results, later_count, added_count):
    study, start = create_study(), datetime.datetime(2020, 1, 1)
    for number, seconds in enumerate([*range(50), 49.5 - later_count]):
        study.pruner.prune(study, create_running_trial({0: 1.0}))
        added_results.clear()
        trial = create_complete_trial(create_curve(number))
        trial.datetime_start = trial.datetime_complete = start + datetime.timedelta(0, seconds)
        study.add_trial(trial)
    verdicts, replayed_results = get_verdicts(study.pruner, study), added_results.copy()
    assert verdicts == get_verdicts(OptunaPruner(STEP_COUNT), study)
    assert replayed_results == added_results[-added_count:]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, False),
        ({0: 5.0}, True),
        ({0: 0.5}, False),
        ({0: math.nan}, True),
        ({0: -math.inf}, True),
        ({7: 5.0, 0: 6.0, 3: math.nan}, True),
        ({7: 5.0, 0: 6.0, 3: 0.5}, False),
        ({9: 5.0, 0: 6.0}, False),
        ({10: 5.0}, False),
    ],
)
def test_best_trial_and_last_step_are_never_pruned(eager_agent, values, expected):
    study = create_study(OptunaPruner(10, agent=eager_agent))
    study.add_trial(create_complete_trial([2.0, math.nan, *[1.0] * 8]))
    assert study.pruner.prune(study, create_running_trial(values)) is expected


def test_only_a_complete_finite_feasible_trial_is_the_one_to_beat(eager_agent):
    study = create_study(OptunaPruner(10, agent=eager_agent))
    for options in (
        {"state": TrialState.FAIL},
        {"state": TrialState.PRUNED},
        {"values": math.inf},
        {"values": 0.0},
    ):
        trial = study.ask()
        trial.report(0.0, 0)
        trial.set_constraint("size", float(options == {"values": 0.0}))
        study.tell(trial, **options)
    assert not study.pruner.prune(study, create_running_trial({0: 5.0}))


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_patient_pruner_delays_the_verdict(eager_agent):
    study = create_study(optuna.pruners.PatientPruner(OptunaPruner(agent=eager_agent), 2))
    study.add_trial(create_complete_trial([1.0] * 10))
    trial, verdicts = study.ask(), []
    for step in range(4):
        trial.report(2.0 + step, step)
        verdicts.append(trial.should_prune())
    assert verdicts == [False, False, False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_steps": 0}, "max_steps"), ({"max_steps": 2.5}, "max_steps"), ({"agent": "x"}, "agent")],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(JaxhpoError, match=message):
        OptunaPruner(**options)
