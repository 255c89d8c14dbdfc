"""The pretrained agent's prior for the models of a search."""

import numpy as np

from jaxhpo.policies.pretrained.conditioning import create_family_prior
from jaxhpo.policies.pretrained.joint_prior import create_joint_prior
from jaxhpo.policies.pretrained.prior import MetaFeatures, Prior
from jaxhpo.policies.spec import PolicySpec
from jaxhpo_envs.evaluation.cost_model import estimate_static_seconds
from jaxhpo_envs.evaluation.fit_specs import FitSpecFactory
from jaxhpo_envs.evaluation.model_set import ModelSet
from jaxhpo_envs.evaluation.models import find_final_estimator


def create_model_set_prior(spec: PolicySpec, models: ModelSet) -> Prior:
    """Return one prior over the space of `models`, whose first dimension selects the model."""
    parts = []
    for name, factory in models.factories.items():
        start = factory.space.start()
        start = np.full(factory.space.n_dims, 0.5, np.float32) if start is None else start
        work = factory.create_spec(factory.space.decode(start)).work
        seconds = estimate_static_seconds(factory.model.problem, work)
        prior, axis_indices = create_prior(spec, factory), models.get_axis_indices(name)
        parts.append((prior, axis_indices, factory.family.prior_mean_score, seconds))
    return create_joint_prior(parts, models.space.n_dims)


def create_prior(spec: PolicySpec, factory: FitSpecFactory) -> Prior | None:
    """Return the prior over the space of `factory`, or None if the weights of `spec` have none."""
    if spec.weights is None:
        return None
    problem = factory.model.problem
    metric = problem.scoring.objective_name or ("accuracy" if problem.n_classes else "r2")
    features = MetaFeatures(
        len(problem.splits[0][0]), problem.n_features, problem.n_classes, metric
    )
    settings = (
        find_final_estimator(problem.estimator)[1].get_params() if factory.family.name else {}
    )
    return create_family_prior(
        spec.weights, factory.family, factory.prefix, factory.space, features, settings
    )
