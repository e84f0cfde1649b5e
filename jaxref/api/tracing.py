"""Tracing a user's function: flattening its arguments and results, and choosing the tracer."""

import inspect
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
from jax.errors import TracerArrayConversionError

from jaxref.api.nesting import flatten_leaves, flatten_results, is_tensor_like, map_leaves
from jaxref.cache import make_key
from jaxref.errors import JaxrefError, UnsupportedError, add_error_context
from jaxref.formats.base import ModelFile
from jaxref.formats.jaxpr import SymbolRecording, calls_operators, trace_jax_function
from jaxref.formats.torch import trace_torch
from jaxref.graph import Graph
from jaxref.graph.tracing import format_trace_error, trace_graph
from jaxref.passes.patterns import has_integer_division
from jaxref.passes.recognition import recognize_operators
from jaxref.passes.rewriting import rename_outputs
from jaxref.tensors import TensorSpec, as_dtype


class Call:
    """A function and its arguments, whose tensors are named. Any other argument is fixed."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self.function, self.name = function, getattr(function, "__name__", type(function).__name__)
        self.arguments = name_arguments(function, arguments, self.name)
        leaves = flatten_leaves(self.arguments, "")
        self.tensors = {name: x for name, x in leaves.items() if is_tensor_like(x)}
        self.fixed = {name: x for name, x in leaves.items() if name not in self.tensors}
        self.weak_inputs = [
            name for name, x in self.tensors.items() if getattr(x, "weak_type", False)
        ]
        self.has_failed_in_jax = False
        """Whether a call of JAX or ``jaxref.ops`` raised an error on PyTorch tensors."""

    def replace_tensors(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """Return the named arguments with ``tensors`` for their tensors."""
        named = dict(zip(self.tensors, tensors, strict=True))
        return map_leaves(named.get, self.arguments, "")

    def call_flat(self, *tensors: Any) -> dict[str, Any]:
        """Call the function with other ``tensors``, and return its flattened results."""
        if not (results := flatten_results(self.function(*self.replace_tensors(tensors).values()))):
            raise JaxrefError(f"{self.name} returns no tensor")
        return results

    def list_specs(self) -> list[TensorSpec]:
        """Return the name, shape and type of each tensor."""
        return [_create_input_spec(name, x) for name, x in self.tensors.items()]


class TracedFile(ModelFile):
    """A traced graph, which takes tensors nested as the function's arguments and results are."""

    def __init__(
        self,
        graph: Graph,
        call: Call,
        trace_backward: Callable[[Sequence[str] | None], Graph] | None = None,
        recognizes: bool = True,
    ) -> None:
        super().__init__(recognize_operators(graph) if recognizes else graph)
        self._spelled_graph = graph if recognizes else None
        self.trace_backward = trace_backward
        """Builds the backward graph for ``wrt``, if the function has a custom derivative."""
        self._parameters, self._fixed = list(call.arguments), call.fixed
        self._is_flat = list(call.tensors) == self._parameters

    def build_differentiable_file(self) -> ModelFile:
        """Return the file whose gradients are rounded as the function's own are."""
        if self._spelled_graph is None:
            return self
        return ModelFile(recognize_operators(self._spelled_graph, merges_casts=False))

    def flatten_tensors(self, tensors: Any, role: str) -> Any:
        """Return nested inputs, or nested actual tensors, by name, and others unchanged."""
        is_input = role == "input"
        if (is_input and self._is_flat) or not _is_nested(tensors):
            return tensors
        if not is_input:
            return flatten_results(tensors)
        if not isinstance(tensors, Mapping):
            if len(tensors) != len(self._parameters):
                raise JaxrefError(f"expected a value for each argument of {self._parameters}")
            tensors = dict(zip(self._parameters, tensors, strict=True))
        leaves = flatten_leaves(tensors, "")
        for name, expected in self._fixed.items():
            if make_key(value := leaves.pop(name, expected)) != make_key(expected):
                raise JaxrefError(f"{name} is {value!r}, but was {expected!r} when it was traced")
        return leaves


def trace_function(function: Callable[..., Any], examples: Sequence[Any]) -> TracedFile:
    """Trace a function of ``jaxref.ops``, JAX or PyTorch, or a ``torch.nn.Module``."""
    call = Call(function, examples)
    if _is_torch_module(function):
        return _trace_torch(call)
    has_torch_tensors = any(hasattr(x, "detach") for x in call.tensors.values())
    recording = SymbolRecording(call.call_flat)
    try:
        graph = trace_graph(recording.call_function, call.list_specs(), call.name)
    except JaxrefError as error:
        # A JAX transformation may give an operator a tracer beside a closed-over symbol.
        has_tracer = isinstance(error.__cause__, TracerArrayConversionError)
        if not has_tracer and (not has_torch_tensors or _calls_operators(call)):
            raise
    except Exception:
        # Symbols support only jaxref.ops. The next tracer reports an error of the function's own.
        pass
    else:
        # Python's operators follow autocast on PyTorch tensors.
        is_ambiguous = recording.has_only_python_operators() and (
            has_torch_tensors or _differs_in_jax(call, graph, recording)
        )
        if not is_ambiguous or _calls_operators(call):
            return TracedFile(graph, call, recognizes=False)
    if not has_torch_tensors:
        return _trace_jax(call)
    try:
        return _trace_torch(call)
    except JaxrefError:
        # Methods such as `std` and `repeat` exist in both libraries, with different meanings.
        if call.has_failed_in_jax:
            with suppress(JaxrefError):
                return _trace_jax(call)
        raise


def name_arguments(
    function: Callable[..., Any], arguments: Sequence[Any], function_name: str
) -> dict[str, Any]:
    """Return positional ``arguments`` by their parameters' names. ``*args`` gives ``args_0``."""
    signature = get_signature(function)
    try:
        bound = signature.bind(*arguments)
    except TypeError as error:
        raise JaxrefError(f"{function_name}: {error}") from None
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        is_variadic = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        named |= {f"{name}_{i}": x for i, x in enumerate(value)} if is_variadic else {name: value}
    return named


def get_signature(function: Any) -> inspect.Signature:
    """Return the signature of a function or of a module's ``forward``, or else ``(*inputs)``."""
    if not callable(function):
        raise JaxrefError(f"expected a function or a module, not {type(function).__name__}")
    with suppress(ValueError):
        return inspect.signature(function.forward if _is_torch_module(function) else function)
    return inspect.signature(lambda *inputs: None)


def _trace_jax(call: Call) -> TracedFile:
    try:
        graph, trace_backward = trace_jax_function(
            call.call_flat, call.list_specs(), call.name, call.weak_inputs
        )
    except JaxrefError:
        raise
    except Exception as error:
        raise JaxrefError(f"{call.name}: {format_trace_error(error)}") from error
    return TracedFile(graph, call, trace_backward)


def _trace_torch(call: Call) -> TracedFile:
    output_names: list[str] = []

    def list_results(*tensors: Any) -> list[Any]:
        try:
            results = call.call_flat(*tensors)
        except Exception as error:
            call.has_failed_in_jax = _is_raised_in_jax(error)
            raise
        output_names[:] = results
        return list(results.values())

    # Through this the tracer finds the modules and weights that it names.
    list_results.__wrapped__ = call.function  # type: ignore[attr-defined]
    examples = tuple(call.tensors.values())
    graph, gradient_error = trace_torch(
        list_results, examples, input_names=tuple(call.tensors), name=call.name
    )

    def reject_backward(_wrt: Sequence[str] | None) -> Graph:
        raise UnsupportedError(f"vjp cannot differentiate {call.name}: {gradient_error}")

    trace_backward = reject_backward if gradient_error else None
    return TracedFile(rename_outputs(graph, output_names), call, trace_backward)


def _differs_in_jax(call: Call, graph: Graph, recording: SymbolRecording) -> bool:
    """Tell whether ``graph``, of Python's operators, differs from the function on JAX arrays."""
    has_jax_arrays = any(isinstance(x, jax.Array) for x in call.tensors.values())
    # In JAX `/` never truncates, and a Python number is never kept in float32.
    if has_integer_division(graph) or (has_jax_arrays and recording.has_rounded_scalar()):
        return True
    if recording.matches_jax(call.list_specs(), call.weak_inputs):
        return False
    # Symbols keep 64-bit types, so a function that reads `dtype` may match only with those.
    with jax.enable_x64(True):
        return not recording.matches_jax(call.list_specs(), call.weak_inputs)


def _is_raised_in_jax(error: Exception) -> bool:
    """Tell whether ``error`` was raised inside a call of JAX or ``jaxref.ops``."""
    frames = traceback.walk_tb(error.__traceback__)
    modules = (f"{frame.f_globals.get('__name__')}." for frame, _ in frames)
    # Where JAX removes its frames from a traceback, it says so in a note or in the cause.
    remarks = [*getattr(error, "__notes__", ()), str(error.__cause__)]
    is_filtered = any("JAX" in x and "frames" in x for x in remarks)
    return is_filtered or any(x.startswith(("jax.", "jaxref.ops.")) for x in modules)


def _calls_operators(call: Call) -> bool:
    return calls_operators(call.call_flat, call.list_specs())


def _is_torch_module(function: Any) -> bool:
    return "torch" in sys.modules and isinstance(function, sys.modules["torch"].nn.Module)


def _is_nested(tensors: Any) -> bool:
    """Tell whether ``tensors`` is other than an array, or a flat sequence or dict of arrays."""
    if is_tensor_like(tensors) or not (leaves := flatten_leaves(tensors, "")):
        return False
    if not any(map(is_tensor_like, leaves.values())):
        return False
    if isinstance(tensors, Mapping):
        return not leaves.keys() <= set(map(str, tensors))
    return not isinstance(tensors, tuple | list) or not all(map(is_tensor_like, tensors))


def _create_input_spec(name: str, example: Any) -> TensorSpec:
    if isinstance(example, TensorSpec):
        return replace(example, name=example.name or name)
    dtype = (
        str(example.dtype).removeprefix("torch.") if hasattr(example, "detach") else example.dtype
    )
    with add_error_context(f"tensor {name!r}"):
        return TensorSpec(name, tuple(example.shape), as_dtype(dtype))
