"""The shipped priors, and the initial design that uses them."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier

from jaxhpo import Float
from jaxhpo.policies.pretrained.conditioning import create_family_prior
from jaxhpo.policies.pretrained.prior import MetaFeatures
from jaxhpo.policies.pretrained.weights import load_shipped_weights
from jaxhpo.policies.spec import PolicySpec
from jaxhpo.search.model_design import ModelDesign
from jaxhpo_envs.evaluation.cost_model import CostModel
from jaxhpo_envs.evaluation.model_set import ModelSet
from jaxhpo_envs.evaluation.setup import make_problem
from jaxhpo_envs.families import get_family
from jaxhpo_envs.pools import LocalPool
from jaxhpo_envs.spaces import as_space, load_space


def test_prior_depends_on_meta_features_and_requires_the_wide_ranges():
    family = get_family("svc")
    wide_space = load_space(family.get_space_file())

    def get_prior(space, n_features=10):
        meta_features = MetaFeatures(2000, n_features, 2, "accuracy")
        return create_family_prior(load_shipped_weights(), family, "", space, meta_features)

    def find_best_gamma(n_features):
        unit_points = np.linspace(0, 1, 50)[:, None]
        gamma_space = wide_space.fix_params({"C": 1, "class_weight": None})
        return unit_points[get_prior(gamma_space, n_features).predict(unit_points)[0].argmax()]

    assert find_best_gamma(200) < find_best_gamma(5)
    assert get_prior(as_space({"C": Float(1, 2)})) is None


def test_svc_cost_prior_increases_with_c_and_the_row_count():
    family = get_family("svc")
    space = load_space(family.get_space_file(), "regression")

    def predict_seconds(n_rows, C):
        prior = create_family_prior(
            load_shipped_weights(), family, "", space, MetaFeatures(n_rows, 10, 0, "r2")
        )
        point = space.encode({"C": C, "gamma": 0.2, "epsilon": 0.03})
        return np.exp(prior.predict(point[None])[1][0])

    assert predict_seconds(4000, 500) > 4 * predict_seconds(4000, 1)
    ratio = predict_seconds(20_000, 1) / predict_seconds(10_000, 1)
    assert ratio == pytest.approx(2**family.time_exponent, 1e-3)


@pytest.mark.parametrize(("seconds", "is_subsampled"), [(5, True), (5000, False)])
def test_initial_design_subsamples_a_forest_under_a_small_budget(seconds, is_subsampled):
    X, y = np.zeros((400_000, 20), np.float32), np.arange(400_000) % 2
    problem = make_problem(RandomForestClassifier(), X, y, scoring="neg_log_loss", cv="holdout")
    space = load_space(problem.family.get_space_file())
    factory, costs = ModelSet(problem, space).factories[""], CostModel(problem, LocalPool(2))
    spec, rng = PolicySpec.load("pretrained"), np.random.default_rng(0)
    first = ModelDesign(spec, factory, costs, seconds, rng).get_point(rank=0)
    assert (space.decode(first).get("max_samples") == 0.3) == is_subsampled
