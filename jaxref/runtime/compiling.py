"""XLA's options, and the cache that keeps compiled programs from one process to the next."""

import functools
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax import export

from jaxref import cache

_QUICK_COMPILE_OPTIONS = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}
_FAST_CODE_OPTIONS = {"xla_cpu_prefer_vector_width": 512}
_CACHE_BYTES = 1 << 30
_CACHE_FILE = re.compile(r"traces|\.lockfile|jit_.*-[0-9a-f]{64}-(cache|atime)")


def get_compiler_options(quick: bool) -> dict[str, Any]:
    """Return XLA's options for compiling quickly, or for fast code."""
    return _select_supported_options(quick) if jax.default_backend() == "cpu" else {}


@functools.cache
def _select_supported_options(quick: bool) -> dict[str, Any]:
    """Return the options without those that this XLA lacks: they vary between releases."""
    options: dict[str, Any] = dict(_QUICK_COMPILE_OPTIONS if quick else _FAST_CODE_OPTIONS)
    while True:
        try:
            jax.jit(lambda: ()).lower().compile(options)
        except jax.errors.JaxRuntimeError as error:
            unknown = [name for name in options if name in str(error)]
            if not unknown:
                raise
            del options[unknown[0]]
        else:
            return options


def lower_function(function: Callable[..., Any], arguments: Any, key: Any) -> jax.stages.Lowered:
    """Trace ``function``, unless an earlier process did for the same ``key`` and arguments."""
    jitted, entry = jax.jit(function), None
    if key is not None:
        specs = jax.tree.map(lambda x: (x.shape, x.dtype), arguments)
        entry = cache.get_entry_path(("program", jax.default_backend(), key, specs))
    if entry is not None:
        serialized = cache.read_or_compute(
            entry, lambda: bytes(export.export(jitted)(*arguments).serialize())
        )
        jitted = jax.jit(export.deserialize(bytearray(serialized)).call)
    return jitted.lower(*arguments)


def _create_program_directory(cache_directory: Path) -> Path:
    """Return a directory for JAX's cache that holds no other files, since JAX evicts by suffix."""
    names = [path.name for path in cache_directory.iterdir()]
    if not names or ("traces" in names and all(map(_CACHE_FILE.fullmatch, names))):
        (cache_directory / "traces").mkdir(mode=0o700, exist_ok=True)
        return cache_directory
    (cache_directory / "jaxref-programs").mkdir(mode=0o700, exist_ok=True)
    return cache_directory / "jaxref-programs"


def enable_disk_cache() -> None:
    """Enable JAX's persistent cache. That affects the whole process, so only jaxref's own do it.

    It is in ``JAXREF_CACHE``, which disables it when empty, or in the user's cache directory.
    """
    base = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    directory = os.environ.get("JAXREF_CACHE", str(Path(base, "jaxref")))
    if not directory:
        return
    try:
        # The entries are machine code, so nobody else may write them.
        Path(directory).mkdir(mode=0o700, parents=True, exist_ok=True)
        program_directory = _create_program_directory(Path(directory))
    except OSError:
        return
    cache.set_directory(Path(directory, "traces"))
    # A corrupt or read-only entry is compiled again, so the user needs no warning.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    jax.config.update("jax_compilation_cache_dir", str(program_directory))
    jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
