"""The user's modules are sent with a job, so that workers run the caller's version of the code.

A module is sent as source. If its file has changed since the caller's process started, the imported
version is unknown, so its functions, classes and values are pickled too.
"""

import ast
import contextlib
import functools
import importlib
import importlib.util
import io
import pickle
import sys
import sysconfig
import threading
import uuid
import warnings
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import psutil

_EXCLUDED_PACKAGES = ("__main__", "__mp_main__", "jaxhpo", "jaxhpo_envs")
_SET_BY_IMPORT = {"__builtins__", "__cached__", "__file__", "__loader__", "__path__", "__spec__"}
_CACHE_WRAPPER_TYPE: Any = type(functools.cache(len))


class PackedModule(NamedTuple):
    """`version` changes with each reload. `contents` is the pickled namespace, if it is needed."""

    version: str
    file: str
    source: bytes
    contents: bytes | None


class OutdatedModuleError(Exception):
    """This process has imported a version of a module that the caller no longer uses."""


class _ModuleSnapshot(NamedTuple):
    spec: ModuleSpec | None
    version: str
    source: bytes
    imports: set[str]
    is_edited: bool


_snapshots: dict[str, _ModuleSnapshot] = {}
_library_specs: dict[str, Any] = {}
_packing_lock = threading.Lock()


def is_user_module(name: str | None) -> bool:
    """Return whether module `name` is an imported Python file outside installed libraries."""
    file = _get_module_attribute(name, "__file__")
    return (
        isinstance(file, str)
        and file.endswith(".py")
        and str(name).partition(".")[0] not in _EXCLUDED_PACKAGES
        and not _is_installed(file)
    )


def has_reloaded_library() -> bool:
    """Return whether an installed module has been reimported since the last call."""
    specs = {name: _get_module_attribute(name, "__spec__") for name in list(sys.modules)}
    changed_names = [
        name for name, spec in specs.items() if _library_specs.get(name, spec) is not spec
    ]
    _library_specs.update({name: spec for name, spec in specs.items() if spec})
    return any(specs[name] and not is_user_module(name) for name in changed_names)


def pack_modules(names: Iterable[str]) -> dict[str, PackedModule]:
    """Return the user's modules among `names`, and those that they import."""
    with _packing_lock:
        snapshots: dict[str, _ModuleSnapshot] = {}
        pending_names = set(names)
        while pending_names:
            if (name := pending_names.pop()) not in snapshots and is_user_module(name):
                with contextlib.suppress(OSError):
                    snapshots[name] = _get_snapshot(name)
                    pending_names |= snapshots[name].imports
        # A module may still hold objects imported from an earlier version of an edited one.
        edited_names = {name for name, snapshot in snapshots.items() if snapshot.is_edited}
        while (
            dependents := {
                name for name, snapshot in snapshots.items() if snapshot.imports & edited_names
            }
            - edited_names
        ):
            edited_names |= dependents
        return {
            name: PackedModule(
                snapshot.version,
                _get_module_attribute(name, "__file__"),
                snapshot.source,
                _pickle_contents(name, edited_names) if name in edited_names else None,
            )
            for name, snapshot in snapshots.items()
        }


def _get_module_attribute(module: str | None, name: str) -> Any:
    """Return attribute `name` of `module`, or None, without triggering a lazy import."""
    try:
        return object.__getattribute__(sys.modules.get(module or ""), "__dict__").get(name)
    except AttributeError:
        return None


@functools.cache
def _is_installed(file: str) -> bool:
    path = Path(file)
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib"))
    return is_standard or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _has_changed_since_start(file: str) -> bool:
    try:
        status = Path(file).stat()
    except OSError:
        return True
    return max(status.st_mtime, status.st_ctime) >= psutil.Process().create_time()


def _get_snapshot(name: str) -> _ModuleSnapshot:
    """Return the source and imports of module `name`, read once per import or reload."""
    spec, file = _get_module_attribute(name, "__spec__"), _get_module_attribute(name, "__file__")
    if name not in _snapshots or _snapshots[name].spec is not spec:
        # The loader can also read from an archive.
        read_source = getattr(
            _get_module_attribute(name, "__loader__"), "get_data", lambda _: Path(file).read_bytes()
        )
        source = read_source(file)
        imports = _find_imports(source, _get_module_attribute(name, "__package__")) | {
            name.rpartition(".")[0]
        }
        if is_edited := _has_changed_since_start(file):
            # The imported version may have had other imports.
            for value in list(vars(sys.modules[name]).values()):
                if isinstance(value, ModuleType) or callable(value):
                    imports.add(
                        getattr(value, "__module__", None) or getattr(value, "__name__", "")
                    )
        _snapshots[name] = _ModuleSnapshot(spec, uuid.uuid4().hex, source, imports, is_edited)
    return _snapshots[name]


def _find_imports(source: bytes, package: str | None) -> set[str]:
    names = set()
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                with contextlib.suppress(ImportError):
                    relative_name = "." * node.level + (node.module or "")
                    base = importlib.util.resolve_name(relative_name, package)
                    names |= {base, *(f"{base}.{alias.name}" for alias in node.names)}
    return names


def _pickle_contents(name: str, edited_names: set[str]) -> bytes | None:
    module = sys.modules[name]
    contents = {key: value for key, value in vars(module).items() if key not in _SET_BY_IMPORT}
    # Pickled as references to the worker's objects: modules, namespaces, locks and open files.
    references: dict[int, tuple[str, str | None]] = {
        id(value): (name, key) for key, value in contents.items() if not _can_pickle(value)
    }
    pickler = _ReferencePickler(file := io.BytesIO())
    pickler.module, pickler.references = name, references
    for edited_name in edited_names:
        namespace = vars(sys.modules[edited_name])
        references |= {
            id(sys.modules[edited_name]): (edited_name, None),
            id(namespace): (edited_name, "__dict__"),
        }
        pickler.globals_ref[id(namespace)] = namespace
    with contextlib.ExitStack() as stack:
        if name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            pickler.dump(contents)
        except Exception as error:
            _warn_file_fallback(name, error)
            return None
    return file.getvalue()


def _can_pickle(value: Any) -> bool:
    with contextlib.suppress(Exception):
        return bool(cloudpickle.dumps(value, protocol=5, buffer_callback=lambda _: None))
    return False


def _warn_file_fallback(name: str, error: Exception) -> None:
    warnings.warn(
        f"The module {name} cannot be copied to the workers ({error}), so they run its file."
        " If you have edited that, reload it.",
        stacklevel=2,
    )


class _ReferencePickler(cloudpickle.Pickler):
    module: str
    references: dict[int, tuple[str, str | None]]

    def persistent_id(self, value: Any) -> Any:
        return self.references.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        # A cached function would be pickled by name, and resolve to the file's version.
        if isinstance(value, _CACHE_WRAPPER_TYPE) and value.__module__ == self.module:
            return _wrap_in_cache, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _wrap_in_cache(function: Any, settings: dict[str, Any]) -> Any:
    return functools.lru_cache(**settings)(function)


class _ReferenceUnpickler(pickle.Unpickler):
    def persistent_load(self, reference: tuple[str, str | None]) -> Any:
        module = importlib.import_module(reference[0])
        return module if reference[1] is None else getattr(module, reference[1])


class Importer:
    """In a worker, imports the modules that came with its job."""

    def __init__(self) -> None:
        self._inherited = set(sys.modules)
        self._modules: dict[str, PackedModule] = {}
        self._versions: dict[str, str] = {}
        self._search_path = list(sys.path)
        sys.meta_path.insert(0, self)

    def set_modules(self, modules: dict[str, PackedModule]) -> None:
        """Serve later imports from `modules`.

        Raises `OutdatedModuleError` if another version is already imported, as a module cannot be
        unloaded.
        """
        for name in sys.modules.keys() - self._inherited:
            if name in modules:
                if self._versions.get(name) != modules[name].version:
                    raise OutdatedModuleError
            # A module that only a fit imports comes from the disk.
            elif (name not in self._versions and is_user_module(name)) and (
                sys.path != self._search_path
                or _has_changed_since_start(_get_module_attribute(name, "__file__"))
            ):
                raise OutdatedModuleError
        self._modules, self._search_path = modules, list(sys.path)
        importlib.invalidate_caches()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        file = self._modules[name].file
        if not Path(file).exists():
            # Another machine may keep the module, and the files beside it, at another path.
            specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
            file = next((spec.origin for spec in specs if spec and spec.origin), file)
        self._versions[name] = self._modules[name].version
        loader = _Loader(name, file)
        loader.packed_module = self._modules[name]
        return importlib.util.spec_from_file_location(name, file, loader=loader)  # type: ignore[arg-type, unused-ignore]


class _Loader(SourceFileLoader):
    packed_module: PackedModule

    def exec_module(self, module: ModuleType) -> None:
        source, contents = self.packed_module.source, self.packed_module.contents
        # A partly edited source may raise, and then only the pickled `contents` are used.
        with contextlib.suppress(Exception) if contents else contextlib.nullcontext():
            exec(self.source_to_code(source, self.path), vars(module))
        if contents:
            try:
                vars(module).update(_ReferenceUnpickler(io.BytesIO(contents)).load())
            except Exception as error:
                _warn_file_fallback(self.name, error)
