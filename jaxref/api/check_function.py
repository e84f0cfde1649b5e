"""``make_check_function``: the first stage of ``check``, for use inside the user's JAX program."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from os import PathLike
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxref.api.batch_check import apply_allowances, resolve_actual_tensors, validate_allowances
from jaxref.api.checking import validate_model
from jaxref.api.model import Model, Tensors
from jaxref.errors import JaxrefError, UnsupportedError, add_error_context
from jaxref.graph import Graph
from jaxref.ops.core.arguments import copy_array
from jaxref.ops.core.rounding import require_available
from jaxref.ops.core.settings import isolate_settings, use_default_tracing
from jaxref.ops.core.validation import is_traced
from jaxref.passes.profile import Profile
from jaxref.runtime.batch import Batch
from jaxref.runtime.isolation import isolate_function
from jaxref.runtime.policy import list_large_constants
from jaxref.runtime.rows import split_array
from jaxref.tensors import TensorSpec, bit_width
from jaxref.verify.actual_tensors import get_actual_key, get_tensor_name
from jaxref.verify.sample_check import SampleResult, compute_sample_result


def make_check_function(
    model: Model,
    *,
    allow: Iterable[str] = (),
    profile: Profile | str | PathLike[str] | None = None,
) -> Callable[[Tensors, Tensors], SampleResult]:
    """Return ``check_sample(inputs, actual)``, a pure function for ``jit``, ``vmap`` and the like.

    It checks one sample against the derived bounds, with arguments as for ``check``. ``check``
    passes every sample that it passes. It may reject one that the replay check then accepts.

    >>> import jax
    >>> from jaxref import ops, trace
    >>> x = np.float32([[-1, 2], [3, -4]])
    >>> check_sample = make_check_function(trace(lambda x: ops.relu(x), x[0]))
    >>> jax.vmap(check_sample)(x, np.float32([[0, 2], [3, -4]])).passed
    Array([ True, False], dtype=bool)
    """
    validate_model(model)
    model = model if profile is None else model.with_profile(profile)
    allowances = (allow,) if isinstance(allow, str) else tuple(allow)
    validate_allowances(allowances)

    def check_sample(inputs: Tensors, actual: Tensors) -> SampleResult:
        return _check_sample(model, allowances, inputs, actual)

    return check_sample


@use_default_tracing()
def _check_sample(
    model: Model, allow: tuple[str, ...], inputs: Tensors, actual: Tensors
) -> SampleResult:
    graph, inputs = model.resolve_inputs(inputs)
    actual = resolve_actual_tensors(model, graph, actual, graph.outputs)
    if not (allow or model.profile) and model.file.create_result_criteria(actual):
        raise UnsupportedError(
            f"{graph.name} has its own result criteria, which only jaxref.check applies"
        )
    values = {x: _convert_sample(graph.tensors[x], inputs, "input") for x in graph.inputs}
    for name in actual:
        values[get_actual_key(name)] = _convert_sample(graph.tensors[name], actual, "actual")
    if is_transformed := is_traced(values):
        for key, value in values.items():
            with add_error_context(f"tensor {get_tensor_name(key)!r}"):
                require_available(value.dtype)
    graph, rows = _split_rows(model, graph, values)
    shared = {key: x for key, x in values.items() if key not in rows} | _select_weights(graph)
    names = tuple(sorted(actual))
    function = model.get_or_compute(
        (graph, "check_sample", allow, names),
        lambda: isolate_function(
            partial(compute_sample_result, apply_allowances(graph, allow), names)
        ),
    )
    with nullcontext() if is_transformed else isolate_settings():
        return function(shared, rows)


def _split_rows(
    model: Model, graph: Graph, values: Mapping[str, Any]
) -> tuple[Graph, dict[str, Any]]:
    """Return the graph of one row and the tensors by row, where ``check`` splits a batch axis."""
    # The split depends only on the shapes of traced inputs.
    placeholders = {
        key: np.broadcast_to(np.zeros((), x.dtype), x.shape) if is_traced(x) else x
        for key, x in values.items()
    }
    split, row_count = model.row_splitter.find_split(graph, Batch(placeholders)) or (None, 1)
    if split is None or row_count == 1:
        return graph, {}
    rows = {}
    for key, value in values.items():
        if (name := get_tensor_name(key)) in split.axes:
            rows[key] = split_array(value, split.axes[name], row_count)
        elif key != name:
            raise UnsupportedError(
                f"actual {name!r} lacks the model's batch axis; omit it, or use jaxref.check"
            )
    return split.graph, rows


def _convert_sample(spec: TensorSpec, values: Mapping[str, Any], role: str) -> Any:
    """Return the array that ``values`` has for ``spec``, with exactly its shape and type."""
    value: Any = values.get(spec.name)
    if not is_traced(value):
        value = copy_array(np.asarray(Batch().add_tensors([spec], values, role).arrays[spec.name]))
    with add_error_context(f"{role} {spec.name!r}"):
        if is_traced(value):
            require_available(spec.dtype)
            value = jnp.asarray(value)
        if (value.shape, value.dtype) != (spec.shape, spec.dtype):
            is_batch = value.ndim == spec.rank + 1 and value.shape[1:] == spec.shape
            raise JaxrefError(
                f"is {value.dtype.name}{list(value.shape)}, but the model has {spec}"
                + ". The function takes one sample; use jax.vmap for a batch" * is_batch
            )
    return value


def _select_weights(graph: Graph) -> dict[str, np.ndarray]:
    """Return the constants to pass as arguments, so that XLA does not fold their bounds."""
    names = list_large_constants(graph, graph.constants)
    return {x: graph.constants[x] for x in names if bit_width(graph.tensors[x].dtype) < 64}
