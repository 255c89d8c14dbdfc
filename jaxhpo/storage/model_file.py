"""The saved model: a skops archive, from which loading builds only the types listed here."""

import contextlib
import copy
import dataclasses
import importlib
import io
import itertools
import json
import re
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.exceptions import InconsistentVersionWarning
from sklearn.pipeline import Pipeline

from jaxhpo.ensemble.adjustment import Adjustment
from jaxhpo.ensemble.averaging import Averaged
from jaxhpo.ensemble.blend import Blend
from jaxhpo.ensemble.intervals import Residuals
from jaxhpo.storage.database import DATABASE_FILE, MODEL_FILE, Study
from jaxhpo.storage.model_migrations import (
    migrate_estimator,
    migrate_final_estimator,
    migrate_manifest,
    migrate_node,
)
from jaxhpo.storage.table_model import TableModel
from jaxhpo_envs.errors import JaxhpoError, require_format
from jaxhpo_envs.evaluation.models import LabelEncoded, Rescaled, TargetWrapper
from jaxhpo_envs.families import get_estimator_family
from jaxhpo_envs.families.catboost import CatBoost
from jaxhpo_envs.files import write_atomically
from jaxhpo_envs.network import NetworkClassifier, NetworkRegressor
from jaxhpo_envs.preprocessing.column_formats import ColumnFormat
from jaxhpo_envs.preprocessing.encoding import TableEncoder
from jaxhpo_envs.preprocessing.ngrams import TextNgrams
from jaxhpo_envs.preprocessing.schema import Schema
from jaxhpo_envs.preprocessing.target_statistics import TargetStatistics
from jaxhpo_envs.preprocessing.target_transform import RegressionPipeline, TargetTransform
from jaxhpo_envs.preprocessing.text import TextTopics

FORMAT_VERSION = 4

_MANIFEST, _STRUCTURE = "jaxhpo.json", "schema.json"
# Files store these class names under `_STORED_MODULE`, so the classes can move between modules.
_STORED_MODULE = "part"
_STORED_CLASSES = {
    "Averaged": Averaged,
    "Blend": Blend,
    "LabelEncoded": LabelEncoded,
    "NetworkClassifier": NetworkClassifier,
    "NetworkRegressor": NetworkRegressor,
    "RegressionPipeline": RegressionPipeline,
    "Rescaled": Rescaled,
    "TableEncoder": TableEncoder,
    "TargetStatistics": TargetStatistics,
    "TargetTransform": TargetTransform,
    "TextNgrams": TextNgrams,
    "TextTopics": TextTopics,
}
# The module and name of each. CatBoost's are imported only to load a model that has them.
_CLASS_PATHS = {
    **{name: (cls.__module__, cls.__name__) for name, cls in _STORED_CLASSES.items()},
    **{name: (CatBoost.library, name) for name in CatBoost.classes},
}
# Types that skops does not trust by default.
_TRUSTED = [
    *map(".".join, _CLASS_PATHS.values()),
    "collections.OrderedDict",
    "functools.partial",
    "lightgbm.basic.Booster",
    "lightgbm.sklearn.LGBMClassifier",
    "lightgbm.sklearn.LGBMRegressor",
    "numpy.dtype",
    "sklearn.model_selection._split.KFold",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.tree._tree.Tree",
    "sklearn.utils.validation.check_array",
    "xgboost.sklearn.XGBClassifier",
    "xgboost.sklearn.XGBRegressor",
]
_LIBRARIES = {"sklearn": "scikit-learn"} | {n: n for n in ("xgboost", "lightgbm", "catboost")}


def save_model(model: TableModel, study_directory: Path) -> None:
    """Write `model` atomically to the model file in `study_directory`."""
    import skops.io

    payloads: list[bytes] = []
    libraries = {"sklearn"}

    def detach_payload(estimator: Any) -> Any:
        libraries.add((family := get_estimator_family(estimator)).name)
        estimator, payload = family.detach(estimator)
        payloads.append(payload)
        return estimator

    skops_buffer = io.BytesIO(
        skops.io.dumps(_map_final_estimators(model.estimator, detach_payload))
    )
    manifest = {
        "format_version": FORMAT_VERSION,
        "schema": dataclasses.asdict(model.schema),
        "classes": None if model.classes is None else model.classes.tolist(),
        "label_texts": list(model.label_texts),
        "positive": model.positive,
        "threshold": model.threshold,
        "residuals": model.residuals and dataclasses.asdict(model.residuals),
        "adjustment": model.adjustment and dataclasses.asdict(model.adjustment),
        "versions": {
            name: _get_installed_version(name) for name in sorted(libraries & _LIBRARIES.keys())
        },
    }
    with (
        write_atomically(study_directory / MODEL_FILE) as temporary_path,
        zipfile.ZipFile(temporary_path, "w") as archive,
    ):
        _copy_structure(zipfile.ZipFile(skops_buffer), archive, _convert_to_stored_name)
        archive.writestr(_MANIFEST, json.dumps(manifest))
        for index, payload in enumerate(payloads):
            archive.writestr(f"member{index}.bin", payload)


def load_model(folder: str | Path) -> TableModel:
    """Load a saved model without executing code from the file.

    Args:
        folder: A study directory, or the path of its model file.

    Returns:
        The fitted model, which predicts from DataFrames.

    Raises:
        JaxhpoError: If the file is absent, invalid or incompatible with the installed libraries.
    """
    path = Path(folder) if Path(folder).is_file() else Path(folder) / MODEL_FILE
    if not path.is_file():
        raise _make_missing_model_error(Path(folder))
    mismatch = ""
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            require_format(path, manifest["format_version"], FORMAT_VERSION)
            manifest = migrate_manifest(manifest, archive.read(_STRUCTURE))
            mismatch = _describe_version_mismatch(manifest["versions"])
            with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
                model = _read_model(archive, manifest)
        if mismatch:
            # Another version's model often loads, and fails only when it is used.
            with warnings.catch_warnings(action="ignore"):
                model.predict(pd.DataFrame(dict.fromkeys(model.schema.kinds, (None,))))
            warnings.warn(
                f"The model works, but its library does not promise so.{mismatch}", stacklevel=2
            )
    except Exception as error:
        cause = str(error).partition("Stack trace:")[0].strip().rstrip(".")
        raise JaxhpoError(f"Cannot load {path}: {cause}.{mismatch}") from None
    return model


def _read_model(archive: zipfile.ZipFile, manifest: dict[str, Any]) -> TableModel:
    import skops.io

    with zipfile.ZipFile(file := io.BytesIO(), "w") as renamed:
        _copy_structure(archive, renamed, lambda node: migrate_node(_convert_to_import_name(node)))
    payloads = (archive.read(f"member{index}.bin") for index in itertools.count())

    def attach_payload(final_estimator: Any) -> Any:
        get_estimator_family(final_estimator).attach(
            final_estimator, migrate_final_estimator(final_estimator, next(payloads))
        )
        return final_estimator

    estimator = _map_final_estimators(
        skops.io.loads(file.getvalue(), trusted=_TRUSTED), attach_payload
    )
    migrate_estimator(estimator, manifest["format_version"])
    formats = {name: ColumnFormat(**fields) for name, fields in manifest["schema"]["forms"].items()}
    schema = Schema(**manifest["schema"] | {"forms": formats})
    classes = manifest["classes"] and np.array(manifest["classes"])
    # Files that lack the key use the last class as the positive one.
    positive = manifest.get("positive", 1 if len(manifest["label_texts"]) == 2 else None)
    residuals = manifest.get("residuals") and Residuals(**manifest["residuals"])
    adjustment = manifest.get("adjustment") and Adjustment(**manifest["adjustment"])
    decision = positive, manifest.get("threshold"), residuals, adjustment
    return TableModel(estimator, schema, classes, manifest["label_texts"], *decision)


def read_saved_labels(study_directory: Path) -> list[str] | None:
    """Return the labels of the model in `study_directory` without loading it, or None."""
    with (
        contextlib.suppress(OSError, KeyError, ValueError, zipfile.BadZipFile),
        zipfile.ZipFile(study_directory / MODEL_FILE) as archive,
    ):
        return json.loads(archive.read(_MANIFEST))["label_texts"]
    return None


def _make_missing_model_error(study_directory: Path) -> JaxhpoError:
    if not (study_directory / DATABASE_FILE).is_file():
        return JaxhpoError(f"There is no model in {study_directory}, and no study.")
    with Study.open(study_directory) as study:
        created_by = study.get_metadata("maker")
    if created_by == "run":
        return JaxhpoError(
            f"There is no model in {study_directory}. If its run did not end, resume it."
        )
    return JaxhpoError(
        f"There is no model in {study_directory}: a study made by {created_by} holds only"
        " trials. Predict from Python, or tune with `jaxhpo run`."
    )


def _get_installed_version(library: str) -> str:
    return importlib.import_module(library).__version__


def _describe_version_mismatch(versions: dict[str, str]) -> str:
    mismatches = {
        name: version
        for name, version in versions.items()
        if name in _LIBRARIES and version != _get_installed_version(name)
    }
    if not mismatches:
        return ""
    saved = " and ".join(f"{_LIBRARIES[name]} {version}" for name, version in mismatches.items())
    installed = " and ".join(map(_get_installed_version, mismatches))
    return (
        f" It was saved with {saved}, and this is {installed}. Install what saved it, or delete"
        f" {MODEL_FILE} and refit it with `jaxhpo resume`."
    )


def _copy_structure(
    source: zipfile.ZipFile, destination: zipfile.ZipFile, rename: Callable
) -> None:
    """Copy skops' entries from `source` to `destination`, applying `rename` to each schema node."""
    for name in source.namelist():
        if name == _STRUCTURE:
            destination.writestr(
                name, json.dumps(json.loads(source.read(name), object_hook=rename))
            )
        elif not re.fullmatch(rf"member\d+\.bin|{_MANIFEST}", name):
            destination.writestr(name, source.read(name))


def _convert_to_stored_name(node: dict[str, Any]) -> dict[str, Any]:
    if not str(node.get("__module__")).startswith("jaxhpo"):
        return node
    (name,) = [name for name, path in _CLASS_PATHS.items() if path[1] == node["__class__"]]
    return node | {"__module__": _STORED_MODULE, "__class__": name}


def _convert_to_import_name(node: dict[str, Any]) -> dict[str, Any]:
    """Return `node` with the current module of its class. Formats before 3 stored a real module."""
    if not re.fullmatch(rf"{_STORED_MODULE}|jaxhpo_envs\..*", str(node.get("__module__"))):
        return node
    module, class_name = _CLASS_PATHS[node["__class__"]]
    return node | {"__module__": module, "__class__": class_name}


def _map_final_estimators(model: Any, function: Callable[[Any], Any]) -> Any:
    """Return a shallow copy of `model` with `function` applied to each final estimator."""
    if isinstance(model, list | tuple):
        return [_map_final_estimators(member, function) for member in model]
    model_copy = copy.copy(model)
    if isinstance(model, Averaged | Blend):
        model_copy.estimators = _map_final_estimators(model.estimators, function)
    elif isinstance(model, Pipeline):
        *earlier_steps, (name, final_step) = model.steps
        model_copy.steps = [*earlier_steps, (name, _map_final_estimators(final_step, function))]
    elif isinstance(model, TargetWrapper):
        model_copy.estimator_ = function(model.estimator_)
    else:
        return function(model)
    return model_copy
