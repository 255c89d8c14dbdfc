"""Extra trees, which share work exactly as random forests do."""

from jaxhpo_envs.families.random_forest import RandomForest


class ExtraTrees(RandomForest):
    name = "extra_trees"
    classes = ("ExtraTreesClassifier", "ExtraTreesRegressor")
    prior_mean_score, cell_seconds = -0.2, 6e-8


FAMILY = ExtraTrees()
