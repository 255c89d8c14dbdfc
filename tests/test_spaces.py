import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxhpo import Categorical, Float, Int, JaxhpoError
from jaxhpo_envs.evaluation.names import check_model_names
from jaxhpo_envs.families import FAMILY_NAMES, get_family
from jaxhpo_envs.spaces import as_space, load_space
from jaxhpo_envs.spaces.history import History

RANGES = [
    Float(-5, 5),
    Float(1e-5, 10, log=True),
    Float(1000, 1000.001),
    Float(0.05, 1.0, step=0.01),
    Float(2, 2),
    Int(-3, 7),
    Int(2, 100, step=4),
    Int(1, 5000, log=True),
    Categorical([0.5, 1.5, 7.0]),
]


def get_grid_values(dimension):
    return [dimension.decode(unit) for unit in dimension.grid()]


def test_steps_are_exact():
    assert get_grid_values(Float(0.8, 1.0, step=0.1)) == [0.8, 0.9, 1.0]
    assert get_grid_values(Int(2, 12, step=4)) == [2, 6, 10]
    assert get_grid_values(Int(1, 9, log=True)) == list(range(1, 10))


@pytest.mark.parametrize("dimension", RANGES, ids=repr)
def test_values_stay_in_range_round_trip_and_match_under_jax(dimension):
    units = np.float32([0, 1, *np.random.default_rng(0).random(100)])
    traced = [float(dimension.trace(jnp.float32(unit), jnp)) for unit in units[:20]]
    decoded = [dimension.decode(unit) for unit in units.tolist()]
    assert traced == pytest.approx(decoded[:20], rel=1e-4, abs=1e-4)
    for value in decoded:
        assert dimension.decode(dimension.encode(value)) == value
    if not isinstance(dimension, Categorical):
        assert min(decoded) == dimension.low <= max(decoded) <= dimension.high


def test_log_scale_gives_each_decade_equal_probability():
    assert [Float(1e-4, 1, log=True).decode(unit) for unit in (0.25, 0.5, 0.75)] == [
        1e-3,
        1e-2,
        1e-1,
    ]


@pytest.mark.parametrize(
    ("create_space", "message"),
    [
        (lambda: Float(2, 1), "range is empty"),
        (lambda: Float(0, 1, log=True), "above 0"),
        (lambda: Float(0, float("inf")), "finite"),
        (lambda: Float(1, 2, log=True, step=0.5), "not both"),
        (lambda: Int(0.5, 3), "integers"),
        (lambda: Int(0, 3, step=0), "step must be above 0"),
        (lambda: Categorical([]), "empty"),
        (lambda: as_space({"kernel": "rbf"}), "kernel: Choices must be a list"),
        (lambda: as_space({"a": Int(0, 1, when={"b": [1]})}), "defined before"),
        (lambda: as_space({"b": [1], "a": Int(0, 1, when={"b": [2]})}), "not one of"),
    ],
)
def test_invalid_ranges_raise_specific_errors(create_space, message):
    with pytest.raises(JaxhpoError, match=message):
        create_space()


def test_conditions_omit_inactive_hyperparameters():
    space = as_space({"kernel": ["linear", "poly"], "degree": Int(2, 3, when={"kernel": "poly"})})
    assert [space.decode(point) for point in space.grid()] == [
        {"kernel": "linear"},
        {"kernel": "poly", "degree": 2},
        {"kernel": "poly", "degree": 3},
    ]


def test_lists_of_dicts_and_scipy_distributions():
    space = as_space([{"a": stats.randint(1, 3)}, {"a": [1, 1.0], "b": stats.loguniform(1, 100)}])
    assert space.names == ["a", "b"]
    grid = [space.decode(point) for point in space.grid()]
    assert grid[:2] == [{"a": 1}, {"a": 2}]
    assert {type(params["a"]) for params in grid[2:]} == {int, float}
    assert space.decode(space.encode({"a": 1.0, "b": 10})) == {"a": 1.0, "b": pytest.approx(10)}


def test_history_returns_each_configuration_once():
    space = as_space({"a": Int(1, 40, log=True), "b": [[1], [2], None]})
    history = History(space, np.random.default_rng(0))
    claims = [history.reserve_nearest(np.float32([0.1, 0.1])) for _ in range(121)]
    assert claims[-1] is None
    assert len({repr(params) for _, params in claims[:-1]}) == 120


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_built_in_spaces_name_real_hyperparameters(name):
    family = get_family(name)
    for task, estimator in zip(("classification", "regression"), family.classes, strict=True):
        if estimator:
            space = load_space(family.get_space_file(), task)
            check_model_names(family.create_estimator(task, 0), space)
            assert space.start() is not None


def test_paper_spaces_have_expected_sizes_and_bounds():
    def summarize_grid(name):
        space = load_space(get_family(name).get_space_file("paper"))
        bounds = {
            axis.name: (get_grid_values(axis.dimension)[0], get_grid_values(axis.dimension)[-1])
            for axis in space.axes
        }
        return bounds, int(np.prod([axis.dimension.levels for axis in space.axes])), space

    bounds, size, space = summarize_grid("random_forest")
    assert size == 135_000
    assert bounds["min_samples_leaf"] == bounds["min_samples_split"] == (2, 98)
    assert space.decode(space.start())["min_samples_leaf"] == 2
    bounds, size, space = summarize_grid("svc")
    assert (size, bounds["C"]) == (120, (0.1, 2.0))
    assert space.decode(space.start()) == {"C": 1.0, "kernel": "rbf", "gamma": "scale"}
    bounds, size, space = summarize_grid("xgboost")
    assert size == 6 * 6 * 96 * 10 * 23 * 5 * 111 * 10 * 100 * 6
    assert space.decode(space.start()) == {name: low for name, (low, _) in bounds.items()}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[C]\ntype = 'float'\nlow = 2\nhigh = 1", r"\[C\].*range is empty"),
        ("[C]\ntype = 'float'\nlow = 1\nhihg = 2", "Did you mean 'high'"),
        ("[C]\ntype = 'float'\nlow = 1", "'high' is missing"),
        ("[C]\nlow = 1\nhigh = 2", "Give type"),
        ("[C", "not valid TOML"),
        ("[n]\ntype = 'int'\nlow = 1\nhigh = 2\nauto_size = 'no'", "must be true or false"),
        ("[k]\nchoices = ['a', 'A']\nstart = 'a.'", "not one of"),
        ("", "no hyperparameters"),
    ],
)
def test_invalid_files_raise_specific_errors(tmp_path, text, message):
    (tmp_path / "space.toml").write_text(text)
    with pytest.raises(JaxhpoError, match=message):
        load_space(tmp_path / "space.toml")


def test_file_shorthands(tmp_path):
    (tmp_path / "space.toml").write_text("\ufeffa = 3\nb = ['None', 2]\r\n", encoding="utf-8")
    space = load_space(tmp_path / "space.toml")
    assert [space.decode(point) for point in space.grid()] == [
        {"a": 3, "b": None},
        {"a": 3, "b": 2},
    ]


def test_loosely_formatted_file_gives_the_same_space(tmp_path):
    text = """```toml
tol\N{NO-BREAK SPACE}= "1e-3"
code = ["007", "true"]
[kernel]
choices = ["linear", "rbf"]
start = "RBF."
[n]
type = "Int"
low = "1"
high = "9"
log = "False"
```
"""
    (tmp_path / "space.toml").write_text(text, encoding="utf-8")
    space = load_space(tmp_path / "space.toml")
    assert space.decode(space.start()) == {"tol": 0.001, "code": True, "kernel": "rbf", "n": 5}
    assert space.axes[1].dimension.choices == ("007", True)
    (tmp_path / "space.toml").write_text(text, encoding="utf-16")
    with pytest.raises(JaxhpoError, match="save it as UTF-8"):
        load_space(tmp_path / "space.toml")


LARGE_RANGES = [
    Int(0, 2**63 - 1),
    Int(-(2**63), 2**63 - 1),
    Int(np.int64(-(2**62)), np.int64(2**62), step=np.int64(3)),
    Int(1, 2**63 - 1, log=True),
    Int(0, 2**64 - 1),
    Int(2**62, 2**62 + 9),
    Int(2**62, 2**62 + 9, log=True),
    Int(-(2**63), -(2**63) + 70, step=7),
    Int(0, 2**32 - 1),
    Int(-(2**31), 2**31 - 1, step=5),
    Int(1, 2**31 - 1, log=True),
    Int(2**31 - 10, 2**31 - 1, log=True),
]


def assert_levels_span_range(dimension, numbers):
    low, high, step = dimension.low, dimension.high, dimension.step
    assert numbers == sorted(numbers)
    assert numbers[0] == low
    assert high - step - (high - low) // 10**5 < numbers[-1] <= high
    assert all((number - low) % step == 0 for number in numbers)
    assert len(set(numbers)) >= 10


@pytest.mark.parametrize("dimension", [*LARGE_RANGES, Int(-(10**40), 10**40, step=3)], ids=repr)
def test_large_integers_are_decoded_in_range(dimension):
    numbers = [dimension.decode(unit) for unit in np.linspace(0, 1, 41).tolist()]
    assert_levels_span_range(dimension, numbers)
    for number in numbers:
        error = dimension.decode(dimension.encode(number)) - number
        assert abs(error) <= (dimension.high - dimension.low) // 10**12


@pytest.mark.parametrize("dimension", LARGE_RANGES, ids=repr)
def test_large_integers_are_traced_in_range_or_rejected(dimension):
    units = np.linspace(0, 1, 41, dtype=np.float32)
    needs_x64 = dimension.low < -(2**31) or dimension.high >= 2**32
    if needs_x64:
        with pytest.raises(JaxhpoError, match="jax_enable_x64"):
            dimension.trace(units, jnp)
    with jax.enable_x64(needs_x64):
        numbers = jax.jit(lambda units: dimension.trace(units, jnp))(units).tolist()
    assert_levels_span_range(dimension, numbers)
