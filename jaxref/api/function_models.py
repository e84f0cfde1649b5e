"""The models of functions that are passed to ``check``, which are traced and compiled once."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from typing import Any

from jaxref.api.fingerprint import compute_fingerprint, digest_array
from jaxref.api.model import Model
from jaxref.api.nesting import is_tensor_like
from jaxref.api.streams import is_stream
from jaxref.api.tracing import Call, TracedFile, get_signature, trace_function
from jaxref.cache import MemoryCache, make_key
from jaxref.errors import JaxrefError

# A model holds a copy of its weights, and its compiled programs.
_MAX_MODELS = 16
_SLOTS_BY_STATE, _MODELS_BY_GRAPH = MemoryCache(_MAX_MODELS), MemoryCache(_MAX_MODELS)


def bind_function(function: Callable[..., Any], inputs: Any) -> tuple[Model, dict[str, Any]]:
    """Return the model of ``function`` for the arguments ``inputs``, and their tensors by name."""
    call = Call(function, _list_arguments(function, inputs))
    return _get_model(call), call.tensors


def _list_arguments(function: Callable[..., Any], inputs: Any) -> Sequence[Any]:
    if is_tensor_like(inputs):
        return [inputs]
    if isinstance(inputs, tuple | list):
        return inputs
    if isinstance(inputs, Mapping):
        try:
            bound = get_signature(function).bind(**inputs)
        except TypeError as error:
            raise JaxrefError(f"a dict of `inputs` must name the parameters: {error}") from None
        if not bound.kwargs:
            return bound.args
        raise JaxrefError(f"bind the keyword arguments {list(bound.kwargs)} with functools.partial")
    remedy = "; for batches, pass jaxref.trace(function, ...)" if is_stream(inputs) else ""
    raise JaxrefError(
        f"`inputs` must list the function's arguments, but is {type(inputs).__name__}{remedy}"
    )


def _get_model(call: Call) -> Model:
    state = _compute_call_key(call)
    if state is not None and (slot := _get_slot(state)):
        return slot[0]
    model = _trace_model(call)
    if state is None or (later_state := _compute_call_key(call)) is None:
        return model
    # Tracing had a side effect, such as filling a cache or counting calls. The model is valid for
    # the later state only if tracing from that state gives the same graph.
    if later_state != state:
        state = _compute_call_key(call) if _trace_model(call).graph is model.graph else None
    if state is not None:
        _get_slot(state)[:] = [model]
    return model


def _get_slot(state: Hashable) -> list[Model]:
    """Return the list that holds the model for ``state``, which is empty if there is none."""
    return _SLOTS_BY_STATE.get_or_compute(_Key(state), list)


def _compute_call_key(call: Call) -> Hashable | None:
    descriptions = list(map(_describe_tensor, call.tensors.values()))
    return compute_fingerprint(call.function, call.replace_tensors(descriptions))


def _describe_tensor(x: Any) -> tuple[Any, ...]:
    """Return everything about an argument that tracing can observe."""
    torch_state = (str(x.device), x.stride(), x.requires_grad) if hasattr(x, "detach") else ()
    return tuple(x.shape), str(x.dtype), getattr(x, "weak_type", False), torch_state


def _trace_model(call: Call) -> Model:
    """Trace ``call``, and share the compiled programs of an earlier model with the same graph."""
    file = trace_function(call.function, list(call.arguments.values()))
    earlier = _MODELS_BY_GRAPH.get_or_compute(_Key(_compute_graph_key(file)), lambda: Model(file))
    file.graph, model = earlier.graph, copy(earlier)
    model.file = file
    return model


def _compute_graph_key(file: TracedFile) -> Hashable:
    graph = file.graph
    nodes = [(x.operator, x.inputs, x.attributes, x.outputs, x.source) for x in graph.nodes]
    constants = {name: digest_array(x) for name, x in graph.constants.items()}
    interface = graph.name, graph.inputs, graph.outputs, graph.tensors, sorted(graph.hidden)
    return make_key((interface, nodes, constants, graph.requirements, graph.allow))


class _Key:
    """A finished key, which ``make_key`` does not traverse again."""

    def __init__(self, key: Hashable) -> None:
        self._key = key

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self._key == other._key
