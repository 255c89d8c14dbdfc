import base64
import html
import math
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from jaxhpo import Float, Tuner
from jaxhpo.report import curve_charts, curves, write_report
from jaxhpo.storage.database import Study
from jaxhpo.storage.store import StudyStore
from jaxhpo_envs.evaluation.records import Measurement, Trial, TrialState

STORED = Path(__file__).with_name("stored")
PRUNED = TrialState.PRUNED


def create_trial(
    number, losses=(), split_losses=(), sample_losses=(), state=TrialState.COMPLETE, **params
):
    """Return a trial whose scores are the negated losses: by iteration, by split and by sample."""
    means = np.cumsum(split_losses) / np.arange(1, len(split_losses) + 1)
    path = [-float(loss) for loss in (*sample_losses, *means)]
    splits = [Measurement(-loss, {}, {}, 0.1, 0.1) for loss in split_losses]
    curve = [(iteration, -float(loss)) for iteration, loss in enumerate(losses, 1)]
    reward = path[-1] if path else curve[-1][1]
    return Trial(number, params, state, reward, splits, path=path, curve=curve)


def store_trials(directory, trials, **metadata):
    metadata = {"maker": "SearchCV", "metric": "neg_log_loss"} | metadata
    with Study.open_or_create(directory, **metadata)[0] as study:
        StudyStore(study).put_trials(trials)
    return directory


@pytest.fixture
def plot_study(monkeypatch):
    """Return a function that gives a study's figures by x axis, without rendering them."""
    monkeypatch.setattr(curves, "plot_curves", curve_charts.plot_curves.__wrapped__)

    def plot(directory, sign=1):
        with Study.open(directory) as study:
            section = curves.describe_curves(study, sign)
        return {axis: chart.image for axis, chart in section.charts.items()} if section else {}

    return plot


def get_points(axes, label):
    return [line.get_xydata().tolist() for line in axes.lines if line.get_label() == label]


def test_pruned_trial_is_marked_only_in_the_chart_where_it_ended(plot_study, tmp_path):
    trials = [
        create_trial(0, [8, 6, 5], [5, 7, 6]),
        create_trial(1, [8, 4, 2], [2, 4, 3]),
        create_trial(2, [8, 7], state=PRUNED),
        create_trial(3, [8, 5, 4], [4, 7], state=PRUNED),
    ]
    figures = plot_study(store_trials(tmp_path, trials))
    (by_iteration,), (by_fit,) = figures["iteration"].axes, figures["fit"].axes
    assert get_points(by_iteration, "best trial") == [[[1, 8], [2, 4], [3, 2]]]
    assert get_points(by_iteration, "complete") == [[[1, 8], [2, 6], [3, 5]]]
    assert len(get_points(by_iteration, "pruned")) == 2
    assert get_points(by_iteration, "pruned here") == [[[2, 7]]]
    assert get_points(by_fit, "pruned") == [[[1, 4], [2, 5.5]]]
    assert get_points(by_fit, "pruned here") == [[[2, 5.5]]]
    assert (by_fit.get_ylabel(), by_iteration.get_xscale()) == ("log_loss", "linear")


def test_splits_align_for_trials_with_and_without_row_samples(plot_study, tmp_path):
    trials = [
        create_trial(0, split_losses=[2, 2], sample_losses=[5, 3]),
        create_trial(1, sample_losses=[4], state=PRUNED),
        create_trial(2, split_losses=[3, 3]),
    ]
    figures = plot_study(store_trials(tmp_path, trials))
    assert list(figures) == ["fit"]
    (axes,) = figures["fit"].axes
    assert get_points(axes, "best trial") == [[[-1, 5], [0, 3], [1, 2], [2, 2]]]
    assert get_points(axes, "complete") == [[[1, 3], [2, 3]]]
    assert get_points(axes, "pruned here") == [[[-1, 4]]]
    assert axes.xaxis.get_major_formatter().format_ticks([-1, 0, 1]) == ["S1", "S2", "1"]


@pytest.mark.parametrize("loss", [1e6, 1e308, math.inf, math.nan])
@pytest.mark.parametrize("first_loss", [0.6, None])
def test_diverging_curve_is_marked_at_the_edge_of_the_y_range(
    plot_study, tmp_path, loss, first_loss
):
    trials = [
        create_trial(0, [0.7, 0.5, 0.4], [0.4]),
        create_trial(1, [first_loss or loss, loss], state=PRUNED),
    ]
    figures = plot_study(store_trials(tmp_path, trials))
    assert list(figures) == ["iteration"]
    (axes,) = figures["iteration"].axes
    low, high = axes.get_ylim()
    assert 0.35 < low < 0.4 and 0.7 < high < 0.75
    assert get_points(axes, "pruned here") == [[[2, high]]]


def test_y_range_includes_the_best_trial_when_later_splits_are_harder(plot_study, tmp_path):
    trials = [create_trial(0, split_losses=[1.1, 1.1, 4]), create_trial(1, split_losses=[1, 2, 4])]
    (axes,) = plot_study(store_trials(tmp_path, trials))["fit"].axes
    assert axes.get_ylim()[0] < 1 and 7 / 3 < axes.get_ylim()[1] < 2.5


def test_y_range_omits_the_best_trials_divergence_after_its_best_iteration(plot_study, tmp_path):
    trials = [create_trial(0, [0.7, 0.4, 1e6], [0.4]), create_trial(1, [0.7, 0.6, 0.5], [0.5])]
    (axes,) = plot_study(store_trials(tmp_path, trials))["iteration"].axes
    assert 0.7 < axes.get_ylim()[1] < 0.75


def test_constant_scores_keep_their_sign_and_lie_within_the_y_range(plot_study, tmp_path):
    trials = [create_trial(0, split_losses=[-1, -1])]
    (axes,) = plot_study(store_trials(tmp_path, trials, metric="accuracy"))["fit"].axes
    assert get_points(axes, "best trial") == [[[1, 1], [2, 1]]]
    assert axes.get_ylim()[0] < 1 < axes.get_ylim()[1]


@pytest.mark.parametrize("metadata", [{"maker": "Auto"}, {"maker": "run", "models": ["svc"]}])
def test_blend_has_a_panel_and_a_best_trial_for_each_family(plot_study, tmp_path, metadata):
    trials = [
        create_trial(0, [3, 2], [2, 2], model="xgboost"),
        create_trial(1, [3, 1], [1, 1], model="xgboost"),
        create_trial(2, split_losses=[4, 4], model="svc"),
    ]
    figures = plot_study(store_trials(tmp_path, trials, **metadata))
    titles = {
        axis: [axes.get_title("left") for axes in figure.axes] for axis, figure in figures.items()
    }
    assert titles == {
        "iteration": ["xgboost, best: trial 1"],
        "fit": ["svc, best: trial 2", "xgboost, best: trial 1"],
    }


def test_downsampled_curve_keeps_its_first_best_and_last_points(plot_study, tmp_path):
    losses = 1 + abs(np.arange(1, 5001) - 3333)
    (axes,) = plot_study(store_trials(tmp_path, [create_trial(0, losses, [1])]))["iteration"].axes
    (points,) = get_points(axes, "best trial")
    assert len(points) <= 50 and axes.get_xscale() == "log"
    assert points[0] == [1, 3333] and [3333, 1] in points and points[-1] == [5000, 1668]


def test_large_study_has_bounded_charts_that_keep_each_familys_best_trial(plot_study, tmp_path):
    trials = [
        create_trial(number, split_losses=[1 + abs(number - 777)] * 2, model="mlp")
        for number in range(2000)
    ]
    trials += [create_trial(2000 + index, split_losses=[1, 2], model="svc") for index in range(3)]
    figure = plot_study(store_trials(tmp_path, trials, maker="Auto"))["fit"]
    assert [len(get_points(axes, "complete")) for axes in figure.axes] == [146, 2]
    assert figure.axes[0].get_title("left") == "mlp, best: trial 777"


@pytest.mark.slow
def test_page_states_what_is_left_out_and_keeps_names_as_text(tmp_path):
    name = "a--><script>$\\frac$</script>"
    losses = np.random.default_rng(0).random((400, 200))
    trials = [create_trial(number, row, [row[-1]], model=name) for number, row in enumerate(losses)]
    page = write_report(store_trials(tmp_path, trials, maker="Auto", metric=name)).read_text()
    section = page.partition("<h2>Curves and pruning")[2].partition("<h2>")[0]
    assert "Only 150 of 400 trials" in section and "at most 50 points" in section
    assert len(section) < 400_000
    assert "<script" not in page and name in html.unescape(section)
    (image,) = re.findall(r'base64,([^"]*)', section)
    svg = ElementTree.fromstring(base64.b64decode(image))
    assert not svg.findall(".//{*}script")


@pytest.mark.parametrize("name", ["format1", "format2_ensemble", "format3"])
def test_older_study_plots_pruned_trials_from_their_splits(plot_study, tmp_path, name):
    figures = plot_study(directory := shutil.copytree(STORED / name, tmp_path / name))
    with Study.open(directory) as study:
        trials = [trial for trial in StudyStore(study).trials() if trial.kind.is_counted]
    assert list(figures) == ["fit"]
    (axes,) = figures["fit"].axes
    losses = [-trial.splits[0].value for trial in trials if trial.state is PRUNED]
    assert get_points(axes, "pruned here") == [
        [[1, min(loss, axes.get_ylim()[1])] for loss in losses]
    ]


def test_study_without_curves_has_no_section(tmp_path):
    directory = shutil.copytree(STORED / "format1_tuner", tmp_path / "study")
    assert "Curves and pruning" not in write_report(directory).read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("direction", "sign"), [("minimize", -1), ("maximize", 1)])
def test_tuner_plots_its_reported_values(plot_study, tmp_path, direction, sign):
    tuner = Tuner({"x": Float(0, 1)}, direction, seed=0, agent="random", storage=tmp_path)
    for trial in tuner.ask(12):
        values = [-sign * (trial.number + 1 / (step + 1)) for step in range(30)]
        if not any(tuner.report(trial, step, value) for step, value in enumerate(values)):
            tuner.tell(trial, values[-1])
    tuner.report(tuner.ask()[0], 0, math.nan)
    figures = plot_study(tmp_path, sign)
    assert list(figures) == ["step"]
    (axes,) = figures["step"].axes
    assert axes.get_xscale() == "symlog"
    assert get_points(axes, "best trial") == [
        list(map(list, tuner.best_trial.reported_values.items()))
    ]
    pruning_steps = [trial.last_step for trial in tuner.trials if trial.state == "pruned"]
    assert [step for step, _ in get_points(axes, "pruned here")[0]] == pruning_steps
    assert 'id="curves-by-step"' in write_report(tmp_path).read_text()
