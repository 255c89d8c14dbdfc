"""The default values of constructor parameters, now and when an older study was written.

A study records which parameters had their defaults. For studies that predate that record,
`legacy_defaults.json` has the defaults in scikit-learn 1.9 and 1.10, XGBoost 3.2 and 3.5, and
LightGBM 4.7. It needs no entries for later releases.
"""

import functools
import inspect
import json
from annotationlib import Format
from pathlib import Path
from types import FunctionType
from typing import Any


def get_constructor_defaults(cls: type) -> tuple[dict[str, Any], bool]:
    """Return the defaults of the parameters of `cls`, and whether it accepts `**kwargs`.

    If it does, the defaults of the base classes, to which it can forward them, are included.
    """
    defaults: dict[str, Any] = {}
    accepts_kwargs = False
    for base in cls.__mro__:
        if not isinstance(constructor := vars(base).get("__init__"), FunctionType):
            continue
        parameters = inspect.signature(constructor, annotation_format=Format.FORWARDREF).parameters
        for name, parameter in parameters.items():
            if parameter.default is not parameter.empty:
                defaults.setdefault(name, parameter.default)
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
            break
        accepts_kwargs = True
    return defaults, accepts_kwargs


def find_legacy_class(cls: type) -> str | None:
    """Return the key in `load_legacy_defaults` of `cls` or its nearest base class, if any."""
    keys = (f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__)
    return next((key for key in keys if key in load_legacy_defaults()), None)


def get_legacy_defaults(legacy_class: str | None) -> dict[str, list[str]]:
    """Return the former defaults of the class that `find_legacy_class` named, by parameter."""
    return load_legacy_defaults()[legacy_class] if legacy_class else {}


@functools.cache
def load_legacy_defaults() -> dict[str, dict[str, list[str]]]:
    """Map "library.Class" and a parameter to the `repr` of its defaults, with tuples as lists."""
    return json.loads(Path(__file__).with_name("legacy_defaults.json").read_text())
