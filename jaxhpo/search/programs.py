"""The sampler as compiled programs, stored so that no later process traces or compiles them.

JAX's own cache would still trace, and is a global setting that a library must not change.
"""

import contextlib
import functools
import hashlib
import os
import pickle
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib
import numpy as np
import optax
from jax.experimental import topologies
from jax.extend.backend import get_compile_options

from jaxhpo import agent, policies
from jaxhpo.search import compile_cache
from jaxhpo_envs import curves, moves
from jaxhpo_envs.jax_support import settings
from jaxhpo_envs.pools.forks import is_jax_inherited
from jaxhpo_envs.pools.remote import call_in_subprocess

# XLA's older CPU emitter compiles several times faster. `compiler_options` cannot set the map that
# selects it, so this is the entry as a serialized `CompileOptionsProto`, with the field path
# executable_build_options (3), debug_options (3), xla_backend_extra_options (500).
_LEGACY_EMITTER_OPTIONS = (
    b"\x1a\x30\x1a\x2e\xa2\x1f\x2b\x0a\x23xla_cpu_disable_new_fusion_emitters\x12\x04true"
)

_loaded_programs: dict[Hashable, Callable[..., Any]] = {}


def get_host_device() -> Any:
    """Return the CPU, which is fastest for a loop on the host, or JAX's default device if set."""
    platforms = jax.config.values["jax_platforms"]
    return get_default_device("cpu" if not platforms or "cpu" in platforms else None)


def get_default_device(platform: str | None = None) -> Any:
    """Return `jax_default_device` if it is set, or else the first device of `platform`."""
    device = jax.config.values["jax_default_device"] or platform
    return jax.local_devices(backend=device)[0] if isinstance(device, str | None) else device


@contextlib.contextmanager
def isolate_from_caller() -> Iterator[None]:
    """Leave the caller's JAX settings and mesh, to compile or run a program on one device."""
    # `set_mesh` is refused inside any transformation, even one that traces none of the arguments.
    with jax.core.eval_context(), jax.set_mesh(None), settings.override_jax_config():
        yield


def load_program(
    function: Callable[..., Any],
    static_args: tuple,
    args: tuple,
    device: Any,
    is_optimized: bool = False,
    on_compile: Callable[[], None] = lambda: None,
) -> Callable[..., Any]:
    """Return `function` with `static_args` bound, compiled for arguments shaped like `args`.

    With `is_optimized` it runs about twice as fast, and takes about three times as long to compile.
    `on_compile` is called before compiling, if the cache does not have the program.
    """
    if is_jax_inherited():
        # JAX deadlocks in a forked process.
        return functools.partial(
            call_in_subprocess, _run_on_cpu, function, static_args, is_optimized
        )
    leaves, structure = jax.tree.flatten(args)
    shapes = tuple((leaf.shape, leaf.dtype.name) for leaf in leaves)
    key = function, static_args, is_optimized, structure, shapes, device
    if key not in _loaded_programs:
        description = *key[1:3], shapes, _describe_device(device), _describe_environment()
        digest = hashlib.sha256(repr(description).encode()).hexdigest()[:32]
        file_name = f"{function.__name__}-{digest}{compile_cache.PROGRAM_SUFFIX}"
        path = compile_cache.get_cache_directory() / file_name
        with isolate_from_caller():
            if not (program := _read_program(path, device)):
                on_compile()
                bound_function = functools.partial(function, *static_args)
                program = _compile_program(bound_function, args, device, is_optimized)
                _write_program(path, *program)
        compile_cache.prune_cache()
        _loaded_programs[key] = functools.partial(_execute_program, *program, device)
    return _loaded_programs[key]


def run_program(function: Callable[..., Any], static_args: tuple, args: tuple) -> Any:
    """Call the optimized program of `function` on JAX's default device, and return NumPy arrays."""
    # NumPy arrays belong to no device, so they suit both this program and the caller's mesh.
    args = fetch_arrays(args)
    program = load_program(function, static_args, args, get_default_device(), is_optimized=True)
    return fetch_arrays(program(*args))


def fetch_arrays[Tree](tree: Tree) -> Tree:
    """Return `tree` with NumPy arrays as its leaves."""
    with jax.transfer_guard("allow"):
        return jax.tree.map(np.asarray, tree)


def _run_on_cpu(
    function: Callable[..., Any], static_args: tuple, is_optimized: bool, *args: Any
) -> Any:
    jax.config.update("jax_platforms", "cpu")
    return fetch_arrays(
        load_program(function, static_args, args, get_host_device(), is_optimized)(*args)
    )


def _execute_program(executable: Any, output_structure: Any, device: Any, *args: Any) -> Any:
    leaves = jax.tree.leaves(args)
    with isolate_from_caller():
        inputs = [x if isinstance(x, jax.Array) else jax.device_put(x, device) for x in leaves]
        outputs = executable.execute_sharded(inputs).disassemble_into_single_device_arrays()
    return jax.tree.unflatten(output_structure, [shards[0] for shards in outputs])


def _describe_device(device: Any) -> tuple:
    """Return what machine code for `device` depends on. A CPU's topology lists its features."""
    is_cpu = device.platform == "cpu"
    topology = topologies.TopologyDescription([device]).serialize() if is_cpu else None
    return device.device_kind, device.id, device.client.platform_version, topology


@functools.cache
def _describe_environment() -> tuple:
    """Return the source code, library versions and XLA flags that a compiled program depends on."""
    sources = [Path(__file__), Path(moves.__file__), Path(settings.__file__)]
    for package in (agent, policies, curves):
        sources += sorted(Path(package.__path__[0]).rglob("*.py"))
    return (
        hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest(),
        [library.__version__ for library in (jax, jaxlib, flax, optax)],
        os.environ.get("XLA_FLAGS"),
    )


def _read_program(path: Path, device: Any) -> tuple[Any, Any] | None:
    """Return the executable and output structure, or None if `path` is absent or unusable."""
    with contextlib.suppress(Exception):
        code, output_structure = pickle.loads(path.read_bytes())
        options = _create_compile_options(device)
        return device.client.deserialize_executable(code, [device], options), output_structure
    return None


def _write_program(path: Path, executable: Any, output_structure: Any) -> None:
    # A read-only directory or a full disk costs only the next process's time.
    with contextlib.suppress(Exception):
        compile_cache.write_program(path, pickle.dumps((executable.serialize(), output_structure)))


def _compile_program(
    function: Callable[..., Any], args: tuple, device: Any, is_optimized: bool
) -> tuple[Any, Any]:
    """Return the executable of `function`, which takes every leaf of `args`, and its structure."""
    with jax.default_device(device):
        lowered = jax.jit(function, keep_unused=True).lower(*args)
    options = _create_compile_options(device, is_optimized)
    # Concatenating serialized protocol buffers merges them.
    options = options.ParseFromString(options.SerializeAsString() + _LEGACY_EMITTER_OPTIONS)
    return device.client.compile_and_load(lowered.as_text(), [device], options), lowered.out_tree


def _create_compile_options(device: Any, is_optimized: bool = False) -> Any:
    overrides = {"xla_backend_optimization_level": int(is_optimized or device.platform != "cpu")}
    return get_compile_options(1, 1, np.array([[device.id]]), env_options_overrides=overrides)
