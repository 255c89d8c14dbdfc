"""Python source that rebuilds a study's model. Values go through `repr`, so text stays quoted."""

import pprint
from typing import Any

from jaxhpo.ensemble.averaging import assign_member_seeds
from jaxhpo.storage.database import Study
from jaxhpo_envs.evaluation.models import migrate_removed_params
from jaxhpo_envs.families import get_family
from jaxhpo_envs.spaces.space import ENCODER_PREFIX, remove_param_prefix


def generate_model_code(study: Study, members: list[dict[str, Any]]) -> str:
    """Return source that builds the model of `study` from the hyperparameters in `members`."""
    if (result := study.get_metadata("result")) is None:
        return _format_assignment(members)
    family, task = get_family(result["model"]), result["task"]
    final_estimator = family.create_estimator(task, study.get_metadata("settings")["seed"])
    fixed_params = {**family.settings}
    if "random_state" in final_estimator.get_params():
        fixed_params["random_state"] = final_estimator.get_params()["random_state"]
    encoders = [_select_params(params, for_encoder=True) for params in members]
    members = [
        fixed_params | migrate_removed_params(final_estimator, _select_params(params))
        for params in assign_member_seeds(final_estimator, members)
    ]
    name, jaxhpo_imports = type(final_estimator).__name__, ["TableEncoder"]
    model = f"{name}(**params)"
    imports, pipeline_class, options = [f"from {family.library} import {name}"], "Pipeline", ""
    if target := study.get_metadata("target"):
        pipeline_class = "RegressionPipeline"
        options = "".join(f", {key}={value!r}" for key, value in target["params"].items())
        jaxhpo_imports.append(pipeline_class)
    else:
        imports.append("from sklearn.pipeline import Pipeline")
    if task == "regression" and family.needs_scaled_target:
        imports.append("from sklearn.compose import TransformedTargetRegressor")
        imports.append("from sklearn.preprocessing import StandardScaler")
        model = f"TransformedTargetRegressor({model}, transformer=StandardScaler())"
    elif task == "regression" and study.get_metadata("scales_target"):
        model, jaxhpo_imports = f"Rescaled({model})", ["Rescaled", *jaxhpo_imports]
    kinds = {
        column: kind
        for column, kind in result["columns"].items()
        if kind not in ("constant", "identifier")
    }
    if family.ngram_settings is not None and "text" in kinds.values():
        members = [family.ngram_settings | params for params in members]
        encoders = [{"ngrams": True} | params for params in encoders]
    encoder_options = ", **encoder_params" if any(encoders) else ""
    encoder = f"TableEncoder({family.encoding!r}, {task!r}, kinds=kinds{encoder_options})"
    pipeline = (
        f'{pipeline_class}([\n    ("encode", {encoder}),\n    ("model", {model}),\n]{options})'
    )
    lines = [*sorted(imports), "", f"from jaxhpo import {', '.join(sorted(jaxhpo_imports))}", ""]
    lines += [f"kinds = {pprint.pformat(kinds, sort_dicts=False)}", _format_assignment(members)]
    loop = "params in members"
    if any(encoders):
        lines.append(_format_assignment(encoders, "encoder_"))
        loop = "params, encoder_params in zip(members, encoder_members)"
    if len(members) == 1:
        return "\n".join([*lines, f"model = {pipeline}"])
    return "\n".join([*lines, f"models = [{pipeline} for {loop}]"])


def _select_params(params: dict[str, Any], for_encoder: bool = False) -> dict[str, Any]:
    names = [name for name in params if name.startswith(ENCODER_PREFIX) == for_encoder]
    return remove_param_prefix({name: params[name] for name in names}, ENCODER_PREFIX)


def _format_assignment(members: list[dict[str, Any]], name_prefix: str = "") -> str:
    name, value = ("params", members[0]) if len(members) == 1 else ("members", members)
    return f"{name_prefix}{name} = {pprint.pformat(value, sort_dicts=False)}"
