"""Scopes in which the host program's JAX settings do not affect jaxref."""

import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

_PREALLOCATE_VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_DIRECTIONS = ("host_to_device", "device_to_host", "device_to_device")
# JAX's defaults, under the names of their context managers. A setting of None is the default too.
_TRACING_DEFAULTS = {
    "numpy_rank_promotion": "allow",
    "numpy_dtype_promotion": "standard",
    "default_matmul_precision": None,
    "disable_jit": False,
    **{f"transfer_guard_{direction}": "allow" for direction in _DIRECTIONS},
}
_RUNNING_SETTINGS = {
    **_TRACING_DEFAULTS,
    "enable_x64": True,
    "debug_nans": False,
    "debug_infs": False,
}


@contextmanager
def _apply_settings(settings: dict[str, Any]) -> Iterator[None]:
    # JAX reads this when it first initializes a GPU. By default it would reserve 75% of the memory,
    # which the kernel under test needs.
    os.environ.setdefault(_PREALLOCATE_VARIABLE, "false")
    with ExitStack() as stack:
        # Entering every scope would take as long as a small operator does.
        for name, value in settings.items():
            if getattr(jax.config, f"jax_{name}") not in (value, None):
                stack.enter_context(getattr(jax, name)(value))
        yield


def use_default_tracing() -> Any:
    """Trace under JAX's default rules. This is safe inside the caller's own transformations."""
    return _apply_settings(_TRACING_DEFAULTS)


def isolate_settings() -> Any:
    """Trace and run with 64-bit types, and with NaN and infinity as ordinary values.

    JAX's settings are thread-local, so each worker thread must enter this scope itself. Like
    ``use_default_tracing``, it is a context manager or a decorator.
    """
    return _apply_settings(_RUNNING_SETTINGS)


@functools.cache
def uses_accelerator() -> bool:
    """Tell whether JAX's default backend is other than the CPU."""
    with use_default_tracing():
        return jax.default_backend() != "cpu"
