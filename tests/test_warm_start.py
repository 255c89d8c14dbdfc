"""Starting from an earlier study: its configurations go first, and its rows are not tested."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import loguniform
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jaxhpo import (
    AutoClassifier,
    Float,
    Int,
    JaxhpoError,
    SearchCV,
    Tuner,
    load_trials,
)
from jaxhpo.policies import stopping
from jaxhpo.policies.protocol import StopConfig
from jaxhpo.storage.database import Study
from jaxhpo.storage.identity import to_json_params
from jaxhpo.storage.param_matching import ParamMatcher, StoredConfiguration
from jaxhpo.storage.used_rows import create_records, hash_features
from jaxhpo.storage.warm_start import create_warm_design, load_warm_design
from jaxhpo_envs.evaluation.model_set import join_spaces
from jaxhpo_envs.families import get_auto_families, get_family
from jaxhpo_envs.preprocessing.splits import make_holdout_split
from jaxhpo_envs.spaces import as_space, load_space

STORED = Path(__file__).parent / "stored"
QUICK_OPTIONS = "--model", "logistic_regression", "--agent", "random", "--cv", 2, "--workers", 1
SEARCH_OPTIONS = {"agent": "random", "cv": 2, "n_jobs": 1, "random_state": 0}


def match_params(spec, params):
    space = as_space(spec)
    match = ParamMatcher(space, "").find_match(StoredConfiguration(None, to_json_params(params)))
    return match and space.decode(match.point)


@pytest.mark.parametrize(
    ("spec", "params", "expected"),
    [
        ({"a": Int(1, 5), "b": Float(0, 1, start=0.25)}, {"a": 9, "c": 1}, {"a": 5, "b": 0.25}),
        ({"svc__C": [1, 10, 100]}, {"model__C": 20.0}, {"svc__C": 10}),
        ({"a": [1, 1.0, True, None]}, {"a": 1.0}, {"a": 1.0}),
        ({"a": [1, True, None, 2]}, {"a": True}, {"a": True}),
        ({"sizes": [(8,), (8, 8), (4,)]}, {"sizes": (4,)}, {"sizes": (4,)}),
        ({"x__n": Int(0, 9), "y__n": Int(0, 9)}, {"x__n": 1, "y__n": 2}, {"x__n": 1, "y__n": 2}),
        ({"x__n": Int(0, 9), "y__n": Int(0, 9)}, {"n": 1}, None),
        ([{"k": ["a"]}, {"k": ["b"], "n": Int(0, 9)}], {"k": "b", "n": 7}, {"k": "b", "n": 7}),
        ([{"n": Int(0, 3)}, {"n": Int(5, 9)}, {"n": [20]}], {"n": 7}, {"n": 7}),
        ({"a": Float(0, 1)}, {"a": "sqrt"}, None),
        ({"a": Float(0, 1)}, {"a": math.nan}, None),
    ],
)
def test_a_configuration_matches_the_nearest_point(spec, params, expected):
    assert repr(match_params(spec, params)) == repr(expected)


def test_a_distribution_is_inverted():
    assert match_params({"C": loguniform(0.1, 10)}, {"C": 3.0})["C"] == pytest.approx(3.0)


def create_auto_space():
    families = map(get_family, get_auto_families("classification"))
    spaces = {f.name: load_space(f.get_blend_space_file(), "classification") for f in families}
    return join_spaces(spaces | {"random_forest": as_space({"max_depth": Int(1, 9)})})


def test_any_configuration_of_a_blend_matches_itself():
    space = create_auto_space()
    matcher = ParamMatcher(space, None)
    for point in np.random.default_rng(0).random((100, space.n_dims), np.float32):
        expected = space.decode(point)
        params = {
            name.partition("__")[2]: value for name, value in expected.items() if "__" in name
        }
        configuration = StoredConfiguration(expected["model"], to_json_params(params))
        assert space.decode(matcher.find_match(configuration).point) == pytest.approx(expected)
        assert matcher.is_same_point(configuration, point)


def read_files(directory):
    files = {path.name: path.read_bytes() for path in directory.iterdir()}
    return files, directory.stat().st_mtime_ns


@pytest.mark.parametrize("directory", sorted(STORED.glob("format*")), ids=lambda path: path.name)
def test_a_study_of_each_format_gives_its_winner_first(directory):
    before = read_files(directory)
    with Study.open(directory, is_copy=True) as study:
        if directory.name == "format1_tuner":
            space = as_space({"x": Float(-5, 5)})
            design = create_warm_design(study, space, "", "value")
            ((number,),) = study.fetch_rows(
                "SELECT number FROM trials ORDER BY -score DESC LIMIT 1"
            )
            assert space.decode(np.array(design.points[0])) == study.get_trial_params(number)
        else:
            space, outcome = create_auto_space(), study.get_metadata("ending")
            design = create_warm_design(study, space, None, "neg_log_loss")
            first = space.decode(np.array(design.points[0]))
            assert first["model"] == study.get_metadata("settings")["model"].partition("+")[0]
            winner = {name.partition("__")[2]: v for name, v in outcome["members"][0].items()}
            assert first[f"{first['model']}__max_depth"] == winner["max_depth"]
            assert design.trial_count == 0
    assert read_files(directory) == before


def count_trials_to_converge(incumbent, rewards):
    config, state = StopConfig(n_trials_no_change=24, tolerance=0.1), stopping.init()
    for count, reward in enumerate([*rewards, *[0.0] * 99], 1):
        arrays = np.array([reward]), np.ones(1, bool)
        state, status = stopping.check(config, state, *arrays, incumbent=incumbent)
        if status:
            return count
    return None


@pytest.mark.parametrize(
    ("earlier_count", "rewards", "expected"),
    [
        (0, [1.0], 25),
        (10, [1.0], 15),
        (500, [1.0], 9),
        (500, [1.0, 1.05], 9),
        (500, [1.0, 1.2], 26),
    ],
)
def test_earlier_trials_count_until_the_incumbent_is_beaten(earlier_count, rewards, expected):
    assert count_trials_to_converge(stopping.Incumbent(1.0, earlier_count), rewards) == expected


def test_a_holdout_takes_the_groups_of_the_lowest_rank_first():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        groups, ranks = rng.integers(100, size=300), rng.choice(3, 300, p=[0.6, 0.2, 0.2])
        train, test = make_holdout_split(np.zeros(300, int), groups, 0.2, seed, ranks)
        group_ranks = pd.Series(ranks).groupby(groups).transform("max").to_numpy()
        assert group_ranks[test].max() <= group_ranks[train].min()
        assert not set(groups[train]) & set(groups[test])
        assert len(test) == pytest.approx(60, abs=8)


def test_a_row_is_recognized_after_a_change_of_dtype_or_case():
    dates = pd.to_datetime(["2020-01-01", None, "2021-05-06"])
    old = pd.DataFrame({"n": [1, 2, 3], "c": ["a", None, "b"], "d": dates.as_unit("s")})
    new = pd.DataFrame(
        {"d": dates.as_unit("ns"), "c": pd.Categorical(["A", None, "b"]), "n": [1, 2, 3 + 1e-12]}
    )
    assert hash_features(old, old).tolist() == hash_features(new[::-1], old)[::-1].tolist()


def test_equal_rows_match_only_as_often_as_they_were_used():
    (record,) = create_records(pd.DataFrame({"x": [1, 1, 2]}), {"x": "number"})
    hashes = hash_features(pd.DataFrame({"x": [3, 1, 2, 1, 1, 2]}), ["x"])
    assert record.find_rows(hashes).tolist() == [False, True, True, True, False, False]


@pytest.fixture(scope="module")
def customers():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=400), "z": rng.normal(size=400)})
    frame["town"], frame["label"] = rng.choice(["a", "b", "c"], 400), np.arange(400) % 2
    frame["x"] += frame["label"]
    return frame


@pytest.fixture
def run_month(jaxhpo, tmp_path):
    """Overwrite one file with `frame` and tune on it. Return the result and both parts' labels."""

    def run(name, frame, *options):
        frame.to_csv(path := tmp_path / "table.csv", index=False)
        options = "--target", "label", "--max-trials", 2, "--json", *QUICK_OPTIONS, *options
        result = jaxhpo("run", path, "--out", tmp_path / name, *options)
        assert result.exit_code == 0, result.stderr
        with Study.open(tmp_path / name) as study:
            tuning_rows, test_rows = study.read_arrays("test_split").values()
        return json.loads(result.stdout), set(frame.index[tuning_rows]), set(frame.index[test_rows])

    return run


@pytest.mark.slow
def test_a_chain_of_retrains_tests_on_rows_that_none_tuned_on(
    jaxhpo, run_month, customers, tmp_path
):
    first, first_rows, _ = run_month("first", customers[:200])
    before = read_files(tmp_path / "first")
    # The second table has other rows, in another order, with one more column and one dropped.
    frame = customers[100:300].sample(frac=1, random_state=0).assign(extra=np.arange(200) % 7)
    options = "--warm-start", tmp_path / "first", "--drop", "z"
    second, second_rows, test_rows = run_month("second", frame, *options)
    assert not test_rows & first_rows and len(test_rows) == pytest.approx(40, abs=2)
    assert second["warm_start"]["n_used_rows"] == len(first_rows & set(frame.index))
    assert load_trials(tmp_path / "second")["param_C"][0] == first["best_params"]["C"]
    assert read_files(tmp_path / "first") == before

    shutil.rmtree(tmp_path / "first")
    assert jaxhpo("resume", tmp_path / "second", "--max-trials", 3).exit_code == 0
    frame = customers.assign(extra=frame["extra"].reindex(customers.index, fill_value=0))
    third, _, test_rows = run_month("third", frame, "--warm-start", tmp_path / "second")
    assert not test_rows & (first_rows | second_rows)
    assert third["warm_start"]["n_used_rows"] == len(first_rows | second_rows)

    result, *_ = run_month(
        "fourth", customers.drop(columns="x"), "--warm-start", tmp_path / "third"
    )
    assert result["warm_start"]["n_used_rows"] is None


@pytest.mark.slow
def test_used_rows_are_tested_only_for_lack_of_others(run_month, customers, tmp_path):
    _, tuning_rows, old_test_rows = run_month("first", customers[:200], "--refit-all")
    _, _, test_rows = run_month("second", customers[:220], "--warm-start", tmp_path / "first")
    assert set(range(200, 220)) <= test_rows and not test_rows & tuning_rows

    frame = customers.loc[[*tuning_rows, *sorted(old_test_rows)[:10]]]
    result, _, test_rows = run_month("third", frame, "--warm-start", tmp_path / "first")
    assert result["warm_start"]["n_used_test_rows"] == len(test_rows) - 10


@pytest.mark.slow
def test_a_study_without_hashes_is_recognized_in_a_table_that_grew(jaxhpo, tmp_path):
    lines = (STORED / "table.csv").read_text().splitlines()
    new_lines = [f"2030{line[4:]}" for line in lines[1:20] if line.startswith("202")]
    (tmp_path / "table.csv").write_text("\n".join(lines + new_lines))
    options = "--max-trials", 2, "--cv", 2, "--workers", 1, "--json", "--out", tmp_path / "new"
    earlier = STORED / "format1_refined"
    result = jaxhpo("run", tmp_path / "table.csv", "--warm-start", earlier, *options)
    with Study.open(earlier, is_copy=True) as study:
        row_count = len(study.read_arrays("test_split")["0"])
    description = json.loads(result.stdout)["warm_start"]
    assert (description["n_used_rows"], description["n_used_test_rows"]) == (row_count, 0)


@pytest.mark.slow
def test_the_command_refuses_an_unusable_directory(jaxhpo, table, tmp_path):
    for directory, message in [
        (tmp_path, "There is no study in"),
        (STORED / "format2", "it tuned xgboost, and this search tunes logistic_regression"),
    ]:
        options = "--warm-start", directory, "--out", tmp_path / "new", *QUICK_OPTIONS
        result = jaxhpo("run", table, *options)
        assert result.exit_code != 0 and message in result.stderr
        assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_an_unbeaten_start_ends_sooner_and_resumes_alone(binary, tmp_path):
    def search(space, **options):
        return SearchCV(LogisticRegression(), space, **SEARCH_OPTIONS, **options).fit(*binary)

    space, old, new = {"C": Float(0.1, 10, log=True)}, tmp_path / "old", tmp_path / "new"
    cold = search(space, storage=old)
    warm = search(space, warm_start=old, storage=new)
    assert warm.cv_results_["params"][0] == cold.best_params_
    assert warm.stop_reason_ == "converged"
    assert 2 * len(warm.cv_results_["params"]) < len(cold.cv_results_["params"])
    with Study.open(new) as study:
        assert load_warm_design(study).trial_count == len(cold.cv_results_["params"])
        wider = as_space({"C": Float(0.1, 1000, log=True)})
        assert create_warm_design(study, wider, "logistic_regression", "score").trial_count == 0

    shutil.rmtree(old)
    resumed = search(space, warm_start=old, storage=new)
    assert resumed.cv_results_["params"] == warm.cv_results_["params"]


@pytest.mark.slow
def test_configurations_pass_between_front_ends(binary, tmp_path):
    options = SEARCH_OPTIONS | {"max_trials": 2}
    tuner = Tuner({"n_neighbors": Int(1, 30)}, agent="random", storage=tmp_path / "tuner")
    (trial,) = tuner.ask()
    tuner.tell(trial, 1.0)
    tuner.close()
    space = {"kneighborsclassifier__n_neighbors": Int(1, 40)}
    pipeline = make_pipeline(StandardScaler(), KNeighborsClassifier())
    search = SearchCV(
        pipeline, space, **options, warm_start=tmp_path / "tuner", storage=tmp_path / "search"
    ).fit(*binary)
    assert list(search.cv_results_["params"][0].values()) == [trial.params["n_neighbors"]]

    models = ["logistic_regression", (KNeighborsClassifier(), {"n_neighbors": Int(1, 50)})]
    options |= {"max_trials": 5}
    auto = AutoClassifier(models, **options, warm_start=tmp_path / "search", storage=tmp_path / "a")
    first = auto.fit(*binary).cv_results_["params"][0]
    assert first == {"model": "kneighborsclassifier", **search.best_params_}

    blend = AutoClassifier(models, **options, warm_start=tmp_path / "a").fit(*binary)
    for member, params in zip(auto.members_, blend.cv_results_["params"], strict=False):
        prefixed = {f"{member['model']}__{name}": v for name, v in member["params"].items()}
        assert params == {"model": member["model"], **prefixed}


def test_an_estimator_refuses_an_unusable_warm_start(binary, tmp_path):
    Tuner({"x": Float(0, 1)}, storage=tmp_path / "empty").close()
    shutil.copytree(STORED / "format1_tuner", tmp_path / "tuner")
    for options, message in [
        ({"warm_start": True}, "must be the directory of a study, got True"),
        ({"warm_start": tmp_path / "absent"}, "There is no study in"),
        ({"warm_start": tmp_path / "empty"}, "no complete trial"),
        ({"warm_start": tmp_path / "tuner"}, "no range for its values of x"),
        ({"warm_start": tmp_path / "tuner", "storage": tmp_path / "tuner"}, "are both"),
        ({"warm_start": tmp_path / "empty", "storage": tmp_path / "tuner"}, "began without"),
    ]:
        with pytest.raises(JaxhpoError, match=message):
            SearchCV(LogisticRegression(), **SEARCH_OPTIONS, **options).fit(*binary)


@pytest.mark.extended
def test_a_refined_winner_is_refined_again(jaxhpo, table, tmp_path):
    options = "--target", "price", "--cv", 2, "--json"
    jaxhpo("run", table, *options, "--max-trials", 12, "--out", tmp_path / "old")
    old = load_trials(tmp_path / "old").iloc[-1]
    with Study.open(tmp_path / "old", writable=True) as study:
        outcome = {"winner": int(old["number"]), "winner_kind": "refinement"}
        study.set_metadata(ending=study.get_metadata("ending") | outcome)
    options += "--warm-start", tmp_path / "old", "--out", tmp_path / "new"
    jaxhpo("run", table, *options, "--max-trials", 2)
    new = load_trials(tmp_path / "new").iloc[-1]
    assert new["parent"] == 0
    assert new["param_learning_rate"] == old["param_learning_rate"] < 0.1


@pytest.mark.extended
def test_the_members_of_a_stored_blend_are_the_first_trials(jaxhpo, tmp_path):
    earlier, models = STORED / "format3_blend", ("--model", "xgboost", "--model", "svc")
    options = "--max-trials", 3, "--cv", 2, "--warm-start", earlier, "--out", tmp_path / "new"
    assert jaxhpo("run", STORED / "table.csv", *models, *options).exit_code == 0
    with Study.open(earlier, is_copy=True) as study:
        members = study.get_metadata("ending")["plan"]["members"]
    members.sort(key=lambda member: -member["weight"])
    expected = [member["model"] for member in members if member["model"] != "mlp"]
    assert load_trials(tmp_path / "new")["param_model"][: len(expected)].tolist() == expected
