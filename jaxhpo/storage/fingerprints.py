"""Any object as a tree of hashes, which is the same for the same program in any process.

The user's own functions and classes count by their code and by the values that it reads. Those of
installed libraries count by name and by the parameters that the user has set, so that a study
outlives an upgrade.
"""

import copyreg
import dis
import functools
import hashlib
import inspect
import random
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from jaxhpo.storage.defaults import find_legacy_class, get_constructor_defaults, get_legacy_defaults
from jaxhpo_envs.imports import LAZY_IMPORT_TYPE
from jaxhpo_envs.pools.modules import is_user_module

# A hash, a list of trees, or a dict of trees. Each such dict has a "<class>", which separates
# the types. A key that only one side has counts only if it is a parameter that the user has set.
Tree = Any

# The key of an object's entry from `summarize_parameters`, which is metadata and not a tree.
PARAMETERS = "<parameters>"

_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes, range, type(...))
# Their state changes with each use, or is seeded differently in each process.
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
# Another Python compiles the same source to other instructions.
_CODE_KEY = f"<{sys.implementation.cache_tag} code>"


def compute_fingerprint(value: Any) -> Tree:
    """Return the tree of hashes of `value`."""
    return _FingerprintVisitor().visit(value)


def find_change(stored: Tree, current: Tree) -> list[str] | None:
    """Return the key path of the first difference of `stored` and `current`, or None."""
    if isinstance(stored, dict) and isinstance(current, dict):
        pairs = [
            (key, stored.get(key), current.get(key))
            for key in _select_keys_to_compare(stored, current)
        ]
    elif isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        pairs = [("<item>", *pair) for pair in zip(stored, current, strict=True)]
    else:
        return None if stored == current else []
    for key, old, new in pairs:
        if (path := find_change(old, new)) is not None:
            return path if key.startswith("<") else [key, *path]
    return None


def get_estimator_params(estimator: Any) -> dict[str, Any]:
    """Return `get_params(deep=False)`, with any generator that XGBoost replaces by a new draw."""
    params, attributes = estimator.get_params(deep=False), getattr(estimator, "__dict__", {})
    return params | {
        name: attributes[name] for name in params if isinstance(attributes.get(name), _GENERATORS)
    }


def summarize_parameters(cls: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return which of `values`, the parameters of an instance of `cls`, equal their defaults."""
    defaults, accepts_kwargs = get_constructor_defaults(cls)
    default_names = [
        name
        for name, value in values.items()
        if name in defaults and _is_same_value(value, defaults[name])
    ]
    return {
        "default": default_names,
        "explicit": [name for name in values if name not in default_names],
        "generators": [name for name, value in values.items() if isinstance(value, _GENERATORS)],
        "accepts_kwargs": accepts_kwargs,
        "legacy_class": find_legacy_class(cls),
    }


def hash_text(text: str) -> str:
    """Return the fingerprint of the scalar or flat list whose `ascii` is `text`."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_same_value(value: Any, default: Any) -> bool:
    return type(value) is type(default) and compute_fingerprint(value) == compute_fingerprint(
        default
    )


def _select_keys_to_compare(stored: dict[str, Tree], current: dict[str, Tree]) -> list[str]:
    """Omit the keys that a library's new release can have added, removed or given a new default."""
    keys = [key for key in current if key in stored and key != PARAMETERS]
    if (summary := current.get(PARAMETERS)) is None:
        return keys
    if PARAMETERS in stored:
        default_names = set(stored[PARAMETERS]["default"])
    else:
        # An older study can hold a number that was drawn from the generator.
        keys = [key for key in keys if key not in summary["generators"]]
        legacy_defaults = get_legacy_defaults(summary["legacy_class"])
        default_names = {
            name
            for name, texts in legacy_defaults.items()
            if stored.get(name) in [hash_text(text) for text in texts]
        }
    keys = [key for key in keys if not (key in default_names and key in summary["default"])]
    keys += [name for name in summary["explicit"] if name in current and name not in stored]
    if summary["accepts_kwargs"]:
        # The constructor would still accept these names, so it is the user who removed them.
        keys += [
            key for key in sorted(stored.keys() - current.keys() - default_names) if key[0] != "<"
        ]
    return keys


class _FingerprintVisitor:
    def __init__(self) -> None:
        self._active_ids: set[int] = set()
        self._definitions: list[Any] = []
        self._is_in_code = False

    def visit(self, value: Any) -> Tree:
        value = value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value
        if type(value) in _SCALAR_TYPES:
            return _hash_value(value)
        if isinstance(value, ModuleType):
            return _hash_value(value.__name__)
        if isinstance(value, type | FunctionType):
            return self._visit_definition(value)
        if id(value) in self._active_ids or isinstance(value, _GENERATORS):
            return _hash_value(type(value).__name__)
        self._active_ids.add(id(value))
        try:
            return self._visit_object(value)
        # An object that cannot be reduced, such as a lock or a connection, is hashed by class.
        except Exception:
            return self.visit(type(value))
        finally:
            self._active_ids.discard(id(value))

    def _visit_object(self, value: Any) -> Tree:
        if type(value) in (list, tuple):
            is_flat = all(type(item) in _SCALAR_TYPES for item in value)
            return _hash_value(list(value)) if is_flat else list(map(self.visit, value))
        if isinstance(value, set | frozenset):
            return _hash_value(sorted(repr(compute_fingerprint(item)) for item in value))
        if isinstance(value, dict):
            if all(isinstance(key, str) and key.isidentifier() for key in value):
                return {"<class>": "dict", **self._visit_mapping(value)}
            return self.visit(
                sorted(value.items(), key=lambda item: repr(compute_fingerprint(item[0])))
            )
        if isinstance(value, np.ndarray):
            return self._visit_array(value)
        if isinstance(value, MethodType):
            return [self.visit(value.__func__), self.visit(value.__self__)]
        if isinstance(value, property):
            return self.visit([value.fget, value.fset])
        if isinstance(value, functools.cached_property):
            return self.visit(value.func)
        if (wrapped := _get_wrapped_function(value)) is not None:
            return self.visit(wrapped)
        return {"<class>": self.visit(type(value)), **self._visit_state(value)}

    def _visit_state(self, value: Any) -> dict[str, Tree]:
        cls = type(value)
        if cls.__module__.startswith("pandas") and hasattr(value, "to_numpy"):
            labels = [list(getattr(value, name, ())) for name in ("index", "columns")]
            return {"<labels>": self.visit(labels), "<values>": self.visit(value.to_numpy())}
        if hasattr(cls, "__array_namespace__"):
            return {"<values>": self.visit(np.asarray(value))}
        # A search fits clones, so fitted state counts only where it survives cloning.
        includes_fitted_state = self._is_in_code or cls.__name__ == "FrozenEstimator"
        if hasattr(cls, "get_params") and not includes_fitted_state:
            return self._visit_parameters(value)
        reduce: Any = copyreg.dispatch_table.get(cls)
        parts = reduce(value) if reduce else value.__reduce_ex__(2)
        if isinstance(parts, str):
            return {"<name>": _hash_value(parts)}
        arguments, state, items = parts[1], dict(enumerate(parts)).get(2), parts[3:]
        was_in_code, self._is_in_code = self._is_in_code, True
        try:
            attributes = state if isinstance(state, dict) else {"<state>": state}
            contents = [list(iterator) for iterator in items if isinstance(iterator, Iterator)]
            tree = {
                "<arguments>": self.visit([arguments, contents]),
                **self._visit_attributes(attributes),
            }
            defaults = get_constructor_defaults(cls)[0]
            parameters = {name: attributes[name] for name in defaults if name in attributes}
            # Attributes can be internal state, so one that is added or removed is no change.
            summary = summarize_parameters(cls, parameters)
            summary |= {"explicit": [], "accepts_kwargs": False}
            return tree | {PARAMETERS: summary} if parameters else tree
        finally:
            self._is_in_code = was_in_code

    def _visit_parameters(self, estimator: Any) -> dict[str, Tree]:
        """Hash the parameters of `estimator`, whose `get_params` may omit those that are None."""
        defaults = get_constructor_defaults(type(estimator))[0]
        values = {name: None for name, default in defaults.items() if default is None}
        values |= get_estimator_params(estimator)
        summary = summarize_parameters(type(estimator), values)
        return {**self._visit_attributes(values), PARAMETERS: summary}

    def _visit_attributes(self, values: Mapping[Any, Any]) -> dict[str, Tree]:
        return {
            str(name): self.visit(values[name])
            for name in sorted(values, key=str)
            if name not in ("n_jobs", "_sklearn_version", "__doc__")
        }

    def _visit_mapping(self, values: Mapping[str, Any]) -> dict[str, Tree]:
        names = sorted(values)
        return {name: self.visit(values[name]) for name in names} | {"<names>": _hash_value(names)}

    def _visit_array(self, array: np.ndarray) -> Tree:
        if array.dtype.names:
            return [self._visit_array(array[name]) for name in array.dtype.names]
        if array.dtype.hasobject:
            return self.visit([array.shape, array.ravel().tolist()])
        return _hash_value((array.shape, array.dtype.str, hashlib.sha256(array.tobytes()).digest()))

    def _visit_definition(self, value: Any) -> Tree:
        is_function = isinstance(value, FunctionType)
        # A decorator may have given its wrapper the module of the function that it wraps.
        module = value.__globals__.get("__name__") if is_function else value.__module__
        is_user_defined = _is_user_code(module)
        is_local = is_function and "<locals>" in value.__code__.co_qualname
        name = _hash_value((str(value.__module__).partition(".")[0], value.__qualname__))
        if not is_user_defined and not (
            is_local and ("<" in value.__qualname__ or _is_user_code(value.__module__))
        ):
            return name
        for index, definition in enumerate(self._definitions):
            if definition is value:
                return _hash_value(index)
        self._definitions.append(value)
        was_in_code, self._is_in_code = self._is_in_code, True
        try:
            if not is_function:
                return {
                    "<class>": _hash_value(value.__name__),
                    value.__name__: self._visit_class(value),
                }
            if not is_user_defined:
                return {"<class>": name, **self._visit_attributes(_get_closure_values(value))}
            return self._visit_function(value)
        finally:
            self._is_in_code = was_in_code

    def _visit_class(self, cls: type) -> Tree:
        members = _select_declared_members(vars(cls))
        return {"<bases>": self.visit(cls.__bases__), **self._visit_mapping(members)}

    def _visit_function(self, function: FunctionType) -> Tree:
        codes = list(_iterate_code_objects(function.__code__))
        instructions = [item for code in codes for item in dis.get_instructions(code)]
        names = {
            item.argval for item in instructions if item.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        }
        values = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
        values |= {
            name: value.resolve()
            for name, value in values.items()
            if isinstance(value, LAZY_IMPORT_TYPE)
        }
        values |= _get_closure_values(function)
        modules: list[Any] = [item for item in values.values() if isinstance(item, ModuleType)]
        modules += [
            sys.modules.get(item.argval) for item in instructions if item.opname == "IMPORT_NAME"
        ]
        attributes = {name for code in codes for name in code.co_names}
        # The list grows, to follow `package.module.name`.
        for module in modules:
            for name in (
                attributes & vars(module).keys()
                if module and is_user_module(module.__name__)
                else ()
            ):
                values[f"{module.__name__}.{name}"] = member = vars(module)[name]
                if isinstance(member, ModuleType) and member not in modules:
                    modules.append(member)
        tree = {
            "<class>": "function",
            _CODE_KEY: _hash_value(list(map(_normalize_instructions, codes))),
            "<defaults>": self.visit([function.__defaults__, function.__kwdefaults__]),
            **{name: self.visit(values[name]) for name in sorted(values)},
        }
        # The function that evaluates a class's annotations closes over its whole namespace.
        if isinstance(namespace := tree.get("__classdict__"), dict):
            members = _select_declared_members(values["__classdict__"])
            tree["__classdict__"] = {name: namespace[name] for name in members}
        return tree


def _select_declared_members(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Omit what Python and scikit-learn add to a class `namespace`, such as its line number."""
    return {
        name: member
        for name, member in namespace.items()
        if isinstance(member, FunctionType)
        or not (name.startswith(("__", "_abc_")) or _is_added_by_sklearn(name))
    }


def _is_user_code(module: str | None) -> bool:
    """Return whether `module` is the main script, a notebook, a user's module or from `exec`."""
    return module == "__main__" or module not in sys.modules or is_user_module(module)


def _is_added_by_sklearn(name: str) -> bool:
    return name.startswith("set_") and name.endswith("_request")


def _get_wrapped_function(value: Any) -> Any:
    """Return the function that `value` wraps, as `staticmethod`, a cache or `jit` does, or None."""
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    wrapped = inspect.getattr_static(value, "__wrapped__", None)
    is_library_wrapper = isinstance(wrapped, FunctionType) and not _is_user_code(
        type(value).__module__
    )
    return wrapped if is_library_wrapper else None


def _get_closure_values(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:
            continue
    return values


def _iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code_objects(constant)


def _normalize_instructions(code: CodeType) -> list[Any]:
    """Return the instructions of `code`, independent of its docstring and line layout."""
    instructions = list(dis.get_instructions(code))
    retained = [
        instruction
        for instruction in instructions
        if instruction.opname not in ("NOP", "EXTENDED_ARG")
    ]
    offsets = [instruction.offset for instruction in retained]

    def normalize_argument(instruction: dis.Instruction) -> Any:
        if instruction.opcode in dis.hasjrel:
            return int(np.searchsorted(offsets, instruction.argval))
        value = (
            code.co_consts[instruction.arg or 0]
            if instruction.opcode in dis.hasconst
            else instruction.argval
        )
        if isinstance(value, frozenset):
            return sorted(map(repr, value))
        return value.co_name if isinstance(value, CodeType) else value

    return [
        code.co_argcount,
        *((instruction.opname, normalize_argument(instruction)) for instruction in retained),
    ]


def _hash_value(value: Any) -> str:
    """Return the hash of `value`, which is never stored as plaintext as it may be a password."""
    return hash_text(ascii(value))
