"""Real implementations that a model can be run on. Each runs in a child process.

A target is a module of this package that defines ``TARGET``, and an entry of ``TARGET_NAMES``.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np

from jaxref.errors import JaxrefError

# The child processes import this module, and must not import JAX.
if TYPE_CHECKING:
    from jaxref.formats.base import Case, ModelFile
    from jaxref.graph import Graph

TARGET_NAMES = ("onednn", "onnxruntime", "tosa")

_TIMEOUT_VARIABLE = "JAXREF_TARGET_TIMEOUT"
_DEFAULT_TIMEOUT = 1800
# The operating system takes a timeout as a 32-bit number of milliseconds.
_MAX_TIMEOUT = 1_000_000


class TargetCrashError(JaxrefError):
    """The implementation under test crashed or timed out."""


@dataclass(frozen=True)
class Target:
    """An implementation of one format.

    Its functions raise ``UnsupportedError`` for a graph that it cannot run on this machine. They
    kill a call that exceeds ``get_timeout()``, and raise ``create_timeout_error(seconds)``.
    """

    name: str
    format: str
    run: Callable[
        ["ModelFile", "Graph", Sequence[Mapping[str, np.ndarray]], Sequence[str]],
        list[dict[str, np.ndarray]],
    ]
    """Given samples and tensor names, returns each sample's outputs and those of the named
    intermediate tensors that the implementation can expose."""
    probe: Callable[["ModelFile"], None] = lambda _file: None
    """Raises as ``run`` would for an unsupported graph, without inputs. Ignores other formats."""
    rejects_case: Callable[["Case"], bool] | None = None
    """Returns whether the implementation reports a negative test's graph as illegal."""

    def validate_format(self, format: str) -> None:
        """Raise unless the target runs models of ``format``."""
        if format != self.format:
            raise JaxrefError(f"target {self.name} runs {self.format} models, not {format} ones")


def load_target(name: str) -> Target:
    """Import the target ``name``. This needs none of its optional dependencies."""
    if name not in TARGET_NAMES:
        raise JaxrefError(f"unknown target {name!r}; the targets are {', '.join(TARGET_NAMES)}")
    return import_module(f"{__name__}.{name}").TARGET


def get_timeout() -> float:
    """Return the timeout of one call to a target, in seconds."""
    text = os.environ.get(_TIMEOUT_VARIABLE)
    try:
        seconds = float(text or _DEFAULT_TIMEOUT)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _MAX_TIMEOUT:
        raise JaxrefError(
            f"{_TIMEOUT_VARIABLE} is {text!r}; it must be a number of seconds,"
            f" above 0 and at most {_MAX_TIMEOUT}"
        )
    return seconds


def create_timeout_error(seconds: float) -> TargetCrashError:
    """Return the error for a call that was killed after ``seconds``."""
    return TargetCrashError(
        f"the target did not finish in {seconds:g} s, and was killed;"
        f" {_TIMEOUT_VARIABLE} sets the timeout"
    )
