import math
import pickle

import numpy as np
import optuna
import pytest
from optuna.testing import pytest_samplers

from jaxhpo import Categorical, Float, Int, JaxhpoError, OptunaSampler
from jaxhpo.search.inferred_space import InferredSpace, TrialSuggestions

optuna.logging.set_verbosity(optuna.logging.ERROR)

pytestmark = pytest.mark.slow


class TestOptunasOwnCases(
    pytest_samplers.BasicSamplerTestCase,
    pytest_samplers.RelativeSamplerTestCase,
    pytest_samplers.MultiObjectiveSamplerTestCase,
):
    @pytest.fixture
    def sampler(self):
        return lambda: OptunaSampler(seed=0)


def compute_quadratic(trial):
    x, y = trial.suggest_float("x", -5, 5), trial.suggest_float("y", -5, 5)
    return (x - 1) ** 2 + (y + 2) ** 2


def compute_discrete_loss(trial, high=4):
    return trial.suggest_int("n", 1, high) + len(trial.suggest_categorical("s", ["", "a", "bb"]))


def create_study(**options):
    return optuna.create_study(sampler=OptunaSampler(seed=0), **options)


def run_study(objective, n_trials, **options):
    study = create_study(**options)
    study.optimize(objective, n_trials, catch=ArithmeticError)
    return study


def get_configurations(study):
    return [tuple(sorted(trial.params.items())) for trial in study.trials]


def test_both_directions_find_the_same_minimum():
    low, high = (
        run_study(compute_quadratic, 30),
        run_study(lambda trial: -compute_quadratic(trial), 30, direction="maximize"),
    )
    assert get_configurations(low) == get_configurations(high)
    assert low.best_value < 0.01


def test_a_conditional_space_with_every_kind_of_range():
    def objective(trial):
        if trial.suggest_categorical("model", [None, "tree"]) is None:
            return 1 + trial.suggest_float("alpha", 0, 1, step=0.1)
        rate = trial.suggest_float("rate", 1e-5, 1, log=True)
        return (
            abs(trial.suggest_int("depth", 2, 20, step=2) - 14) / 10 + (math.log10(rate) + 3) ** 2
        )

    study = run_study(objective, 45)
    assert study.best_value < 0.01
    others = [params for params in get_configurations(study) if ("model", None) in params]
    assert len(others) == len(set(others))


def test_conditions_are_inferred_from_complete_trials():
    ranges = {"kind": Categorical(range(2)), "layers": Int(1, 3), "third": Float(0, 1)}

    def create_suggestions(is_complete=True, **values):
        return TrialSuggestions({name: ranges[name] for name in values}, values, is_complete)

    trials = [
        create_suggestions(kind=1, layers=3, third=0.5),
        create_suggestions(kind=0),
        create_suggestions(kind=1, layers=2),
    ]
    inferred = InferredSpace([*trials, create_suggestions(False, kind=1)])
    conditions = [axis.dimension.when for axis in inferred.space.axes]
    assert conditions == [{}, {"kind": [1]}, {"layers": [3]}]
    assert all(map(inferred.is_consistent_with, [*trials, create_suggestions(kind=1, layers=1)]))
    assert not any(
        map(
            inferred.is_consistent_with,
            [create_suggestions(kind=1), create_suggestions(kind=1, layers=1, third=0.5)],
        )
    )


def test_a_range_that_depends_on_another_value():
    def objective(trial):
        low = trial.suggest_float("low", 0, 5)
        return (low - 2) ** 2 + (trial.suggest_float("high", low, 10) - 7) ** 2

    assert run_study(objective, 40).best_value < 0.02


def test_an_edited_range_keeps_the_earlier_trials():
    study = run_study(compute_discrete_loss, 12)
    study.optimize(lambda trial: compute_discrete_loss(trial, 5), 4)
    assert len(set(get_configurations(study))) == 15


def test_sampler_avoids_failures_and_violated_constraints():
    def objective(trial):
        value = compute_quadratic(trial)
        if trial.params["x"] < -1:
            raise ArithmeticError
        trial.set_constraint("y", -1 - trial.params["y"])
        return math.inf if trial.params["x"] > 4 else value

    study = run_study(objective, 60)
    assert 1 <= study.best_value < 1.5
    assert sum(trial.state.name == "FAIL" for trial in study.trials) < 18


@pytest.mark.parametrize(
    "pruner", [optuna.pruners.MedianPruner(), optuna.pruners.HyperbandPruner(1, 9)]
)
def test_pruned_trials_inform_the_search(pruner):
    def objective(trial):
        value = compute_quadratic(trial)
        for step in range(9):
            # Early values overestimate a trial.
            trial.report(value - 100 / (step + 1), step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return value

    study = run_study(objective, 45, pruner=pruner, study_name="fixes the brackets")
    assert any(trial.state.name == "PRUNED" for trial in study.trials)
    assert study.best_value < 0.05


def test_enqueued_values_are_kept_and_learned_from():
    study = create_study()
    for params in [{"x": 1.1, "y": -2.1}, {"x": 4.0}, {"x": 99.0, "y": 0.0}]:
        study.enqueue_trial(params)
    with pytest.warns(UserWarning, match="out of range"):
        study.optimize(compute_quadratic, 25)
    assert [trial.params["x"] for trial in study.trials[:3]] == [1.1, 4.0, 99.0]
    assert study.best_value < 0.02


def test_threads_share_a_sampler():
    study = create_study()
    study.optimize(compute_quadratic, 60, n_jobs=4)
    assert len(set(get_configurations(study))) == 60
    assert study.best_value < 0.5


def test_workers_with_one_seed_never_repeat_each_others_running_trials():
    storage = optuna.storages.InMemoryStorage()
    workers = [create_study(storage=storage, study_name="s", load_if_exists=True) for _ in range(3)]
    workers[0].optimize(compute_discrete_loss, 1)
    for worker in (workers * 4)[:11]:
        compute_discrete_loss(worker.ask())
    assert len(set(get_configurations(workers[0]))) == 12
    workers[1].optimize(compute_discrete_loss, 2)
    assert len(workers[0].trials) == 14


def test_a_reloaded_study_resumes_from_its_results(tmp_path):
    def open_storage():
        journal = optuna.storages.journal.JournalFileBackend(str(tmp_path / "log"))
        return optuna.storages.JournalStorage(journal)

    sampler = pickle.loads(
        pickle.dumps(
            run_study(compute_quadratic, 20, storage=open_storage(), study_name="s").sampler
        )
    )
    study = optuna.load_study(study_name="s", storage=open_storage(), sampler=sampler)
    study.optimize(compute_quadratic, 4)
    assert min(trial.value for trial in study.trials[20:]) < 0.1


def test_a_sampler_can_serve_another_study_of_the_same_name():
    first = run_study(compute_quadratic, 12, study_name="s")
    second = optuna.create_study(sampler=first.sampler, study_name="s")
    second.optimize(compute_quadratic, 12)
    assert get_configurations(second) == get_configurations(first)


def test_several_objectives_spread_along_the_front_in_any_units():
    def objective(trial):
        x, y = trial.suggest_float("x", -5, 5), trial.suggest_float("y", -5, 5)
        return x**2 + y**2, -1e6 * ((x - 2) ** 2 + y**2)

    study = run_study(objective, 44, directions=["minimize", "maximize"])
    xs = [trial.params["x"] for trial in study.trials if abs(trial.params["y"]) < 0.25]
    assert np.histogram(xs, 2, (0, 2))[0].min() >= 3


def test_bad_arguments_are_named():
    for options, message in [({"seed": -1}, "seed"), ({"agent": "pretrain"}, "pretrained")]:
        with pytest.raises(JaxhpoError, match=message):
            OptunaSampler(**options)


def test_without_optuna_the_error_names_the_extra(script):
    source = """
        import sys
        sys.modules["optuna"] = None
        from jaxhpo import JaxhpoError, OptunaSampler
        try:
            OptunaSampler()
        except JaxhpoError as error:
            print(error)
    """
    assert "[optuna] extra" in script(source)


@pytest.mark.parametrize(
    "bounds",
    [
        {"low": 0, "high": 2**63 - 1},
        {"low": 1, "high": 2**63 - 1, "log": True},
        {"low": 1 - 2**63, "high": 2**63 - 1, "step": 7},
        {"low": 2**62 + 1, "high": 2**62 + 5000},
    ],
    ids=str,
)
@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_large_integers_are_suggested_and_stored_in_range(bounds, direction):
    numbers = []

    def objective(trial):
        numbers.append(trial.suggest_int("seed", **bounds))
        return numbers[-1] - bounds["low"]

    study = run_study(objective, 12, direction=direction)
    assert all((number - bounds["low"]) % bounds.get("step", 1) == 0 for number in numbers)
    stored_numbers = [trial.params["seed"] for trial in study.trials]
    assert all(bounds["low"] <= number <= bounds["high"] for number in numbers + stored_numbers)


@pytest.mark.parametrize("variant", ["complete", "pruned if infeasible", "two objectives"])
def test_small_feasible_region_is_found_from_the_violations(variant):
    def objective(trial):
        value = compute_quadratic(trial)
        excess = 1e-6 * (math.dist(trial.params.values(), (3, 3)) - 0.5)
        trial.set_constraint("disc", excess)
        if excess > 0 and variant == "pruned if infeasible":
            raise optuna.TrialPruned
        return (value, trial.params["x"]) if variant == "two objectives" else value

    def count_feasible_trials(sampler):
        directions = ["minimize"] * (1 + (variant == "two objectives"))
        study = optuna.create_study(sampler=sampler, directions=directions)
        study.optimize(objective, 30)
        return sum(trial.constraints["disc"] <= 0 for trial in study.trials)

    tpe_count = count_feasible_trials(optuna.samplers.TPESampler(seed=0))
    assert count_feasible_trials(OptunaSampler(seed=0)) >= max(tpe_count, 5)


def test_long_study_is_reloaded_in_a_bounded_number_of_policy_steps(policy_steps):
    study = create_study()
    distributions = dict.fromkeys("xy", optuna.distributions.FloatDistribution(-5, 5))
    for x, y in np.random.default_rng(0).uniform(-5, 5, (1000, 2)).tolist():
        trial = {"params": {"x": x, "y": y}, "value": (x - 1) ** 2 + (y + 2) ** 2}
        study.add_trial(optuna.trial.create_trial(distributions=distributions, **trial))
    study.optimize(compute_quadratic, 3)
    assert len(policy_steps) < 25
    assert min(trial.value for trial in study.trials[1000:]) < 0.1
