"""Turning a Python function of ``jaxref.ops`` calls into a graph."""

import linecache
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxref.errors import JaxrefError
from jaxref.graph.builder import GraphBuilder, Symbol
from jaxref.graph.structure import Graph
from jaxref.ops.core.settings import use_default_tracing
from jaxref.tensors import TensorSpec

_LIBRARIES = ("contextlib", "flax", "jax", "jaxlib", "jaxref", "numpy", "torch")


@use_default_tracing()
def trace_graph(
    function: Callable[..., Mapping[str, Any]], specs: Sequence[TensorSpec], name: str
) -> Graph:
    """Record the operators that ``function`` calls on symbols. It returns its results by name."""
    builder, outputs = GraphBuilder(validating=True), []
    for output_name, result in function(*map(builder.add_input, specs)).items():
        if not isinstance(result, Symbol) and hasattr(result, "dtype"):
            raise TypeError(f"result {output_name!r} is not a symbol")
        if not isinstance(result, Symbol):
            raise JaxrefError(f"{name}: result {output_name!r} does not depend on the arguments")
        outputs.append(builder.name(result, output_name))
    builder.name_results()
    return builder.finish(outputs, name=name, format="jaxref")


def format_trace_error(error: Exception) -> str:
    """Return an error message that quotes the innermost failing expression in user code."""
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    frames = zip(traceback.extract_tb(error.__traceback__), packages, strict=True)
    user_frames = [frame for frame, package in frames if package not in _LIBRARIES]
    cause = f"{type(error).__name__}: " + str(error).partition("\n")[0]
    if not user_frames:
        return f"cannot be traced: {cause}"
    frame = user_frames[-1]
    end = frame.end_colno if frame.end_lineno == frame.lineno else None
    line = linecache.getline(frame.filename, frame.lineno or 0).encode()
    expression = f"`{line[frame.colno : end].decode().strip()}`" if line else "the expression"
    return f"cannot trace {expression} at {frame.filename}:{frame.lineno}: {cause}"
