"""The parts of the report that depend on the type of the final model's `EnsembleSpec`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxhpo.ensemble.average_spec import AverageSpec
from jaxhpo.ensemble.blend import describe_plan_members
from jaxhpo.ensemble.blend_spec import BlendSpec
from jaxhpo.ensemble.final_model import get_spec_type
from jaxhpo.report.code import generate_model_code
from jaxhpo.storage.database import Study
from jaxhpo_envs.spaces import Params


class View(NamedTuple):
    """A template that extends `page.html`, and its variables.

    Attributes:
        selected_number: The trial that became the model, if one did.
        code: Python source that rebuilds the model, if there is any.
    """

    template_name: str
    selected_number: int | None = None
    code: str | None = None
    weighted_members: Sequence[dict[str, Any]] = ()


def create_view(
    study: Study, outcome: Mapping[str, Any], members: list[Params], best_number: int | None
) -> View:
    """Return the view of the model in the search `outcome`, which is empty until the search ends.

    Args:
        members: The model's configurations, without the study's prefix.
        best_number: The number of the search's winning trial.
    """
    return _VIEW_FACTORIES[get_spec_type(outcome)](study, outcome, members, best_number)


def _create_average_view(
    study: Study, outcome: Mapping[str, Any], members: list[Params], best_number: int | None
) -> View:
    code = generate_model_code(study, members) if members else None
    return View("average.html", best_number, code)


def _create_blend_view(
    study: Study, outcome: Mapping[str, Any], members: list[Params], best_number: int | None
) -> View:
    return View("blend.html", weighted_members=describe_plan_members(outcome["plan"]))


_VIEW_FACTORIES: dict[type, Callable[..., View]] = {
    AverageSpec: _create_average_view,
    BlendSpec: _create_blend_view,
}
