"""Running ``torch.export`` on a function, and converting its result to a ``Program``."""

import functools
import inspect
import io
import operator
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import redirect_stderr
from typing import Any

import numpy as np
import torch
from torch._decomp import get_decompositions
from torch.export.graph_signature import OutputKind
from torch.fx.traceback import preserve_node_meta
from torch.utils._pytree import tree_leaves

from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.formats.torch.call_sites import (
    ANNOTATION_KEY,
    CallSiteRecorder,
    find_captured_values,
    find_user_location,
)
from jaxref.formats.torch.operators import EXTRA_DECOMPOSITIONS, TABLE
from jaxref.formats.torch.program import CallSite, Instruction, Program, Value
from jaxref.formats.torch.user_state import remove_fake_tensors
from jaxref.graph.structure import create_unique_name
from jaxref.tensors import TensorSpec, as_dtype
from jaxref.tensors.arrays import as_array

_IGNORED_KEYWORDS = ("device", "layout", "memory_format", "non_blocking", "pin_memory")
"""The keywords of ATen schemas that change no value."""


class _FunctionModule(torch.nn.Module):
    """The module that is exported: a function, with the modules that it uses as submodules."""

    def __init__(self, function: Callable[..., Any], modules: Mapping[str, Any]) -> None:
        super().__init__()
        # Registering the modules keeps the function from updating their real buffers.
        self.captured = torch.nn.ModuleList(modules.values())
        paths: dict[int, str] = {}
        for name, module in modules.items():
            paths = {id(x): path for path, x in module.named_modules(prefix=name)} | paths
        recorder = CallSiteRecorder(paths, _FunctionModule.forward.__code__)
        self.get_parts = lambda: (function, recorder)

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        function, recorder = self.get_parts()
        with recorder:
            result = function(*inputs)
        leaves = [leaf for leaf in tree_leaves(result) if leaf is not None]
        if not leaves or not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
            types = ", ".join(type(leaf).__name__ for leaf in leaves) or "None"
            raise JaxrefError(f"the result must consist of tensors; got {types}")
        return tuple(leaves)


def list_parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    """Return the names under which ``function`` takes ``count`` positional arguments."""
    try:
        signature = inspect.signature(getattr(function, "forward", function))
    except ValueError:  # A built-in function has no signature.
        return [f"input_{index}" for index in range(count)]
    try:
        arguments = signature.bind(*[None] * count).arguments
    except TypeError as error:
        raise JaxrefError(str(error)) from None
    return [
        label
        for name, value in arguments.items()
        for label in ([name] if value is None else [f"{name}_{i}" for i in range(len(value))])
    ]


def export_function(function: Callable[..., Any], examples: Sequence[Any]) -> Program:
    """Return what ``function`` computes from tensors like ``examples``, in the current modes."""
    captured = find_captured_values(function)
    modules = {name: x for name, x in captured.items() if isinstance(x, torch.nn.Module)}
    module = _FunctionModule(function, modules)
    recorder = module.get_parts()[1]
    # Weights that were created in inference mode can be exported only in it.
    is_inference = any(x.is_inference() for x in module.parameters())
    is_grad_enabled = torch.is_grad_enabled()
    with (
        torch.inference_mode(is_inference or torch.is_inference_mode_enabled()),
        torch.set_grad_enabled(is_grad_enabled),
        warnings.catch_warnings(),
        remove_fake_tensors(function, recorder.traced_codes),
    ):
        warnings.simplefilter("ignore")
        inputs = tuple(map(_create_input, examples))
        uses_fast_path = torch.backends.mha.get_fastpath_enabled()
        try:
            # The conditions for the fused transformer kernels depend on the values of masks.
            torch.backends.mha.set_fastpath_enabled(False)
            # On an error, export prints the partial graph.
            with preserve_node_meta(), redirect_stderr(io.StringIO()):
                exported = torch.export.export(module, inputs, strict=False)
            if _needs_decomposition(exported):
                exported = _decompose(exported)
        except JaxrefError:
            raise
        except Exception as error:
            raise _convert_export_error(error) from error
        finally:
            torch.backends.mha.set_fastpath_enabled(uses_fast_path)
    return _convert_program(exported, recorder, _name_tensors(captured))


def _create_input(example: Any) -> Any:
    """Return a new tensor like ``example``: export takes one that is passed twice as one input."""
    if isinstance(example, torch.Tensor):
        return _copy_metadata(example)
    if not hasattr(example, "dtype"):
        raise JaxrefError(f"an example must be a tensor, not {type(example).__name__}")
    dtype = getattr(torch, np.dtype(example.dtype).name, None)
    if dtype is None:
        raise JaxrefError(f"PyTorch has no type {example.dtype}")
    return torch.empty(tuple(example.shape), dtype=dtype)


def _copy_metadata(example: Any) -> Any:
    """Return an uninitialized tensor with the strides and ``requires_grad`` of ``example``."""
    if example.layout != torch.strided:
        return torch.empty_like(example)
    with torch.inference_mode(example.is_inference()), torch.enable_grad():
        tensor = example.new_empty_strided(example.shape, example.stride())
        if example.is_leaf or 0 in example.stride():
            return tensor.requires_grad_(example.requires_grad)
        # Unlike a leaf, the result of an operator may be mutated.
        return tensor.copy_(example.new_zeros((), requires_grad=True))


def _convert_export_error(error: Exception) -> JaxrefError:
    location = find_user_location(reversed(list(traceback.walk_tb(error.__traceback__))))
    reason = f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]
    if "DataDependent" in type(error).__name__:
        reason = "control flow or a shape depends on the values of a tensor"
    return UnsupportedError(f"torch.export failed{' at ' * bool(location)}{location}: {reason}")


def _needs_decomposition(exported: Any) -> bool:
    """Tell whether the program needs the second trace, which takes most of the time."""
    nodes = exported.graph.nodes
    tensors = (x for node in nodes for x in tree_leaves(node.meta.get("val")))
    devices = {x.device.type for x in tensors if isinstance(x, torch.Tensor)}
    # Only the second trace records the conversions of autocast.
    if any(torch.amp.is_autocast_available(x) and torch.is_autocast_enabled(x) for x in devices):
        return True
    passive = (operator.getitem, torch.ops.aten._assert_tensor_metadata.default)
    targets = (node.target for node in nodes if node.op == "call_function")
    return any(str(target) not in TABLE and target not in passive for target in targets)


@functools.cache
def _get_decompositions() -> dict[Any, Any]:
    extra = get_decompositions([getattr(torch.ops.aten, name) for name in EXTRA_DECOMPOSITIONS])
    table = {**extra, **torch.export.default_decompositions().materialize()}
    return {overload: x for overload, x in table.items() if str(overload) not in TABLE}


def _decompose(exported: Any) -> Any:
    """Remove mutation, and express the operators that have no lowering by those that have."""
    # The body of an autocast or no_grad block keeps its annotations only if it is interpreted.
    for body in list(exported.graph_module.modules())[1:]:
        if isinstance(body, torch.fx.GraphModule):
            body.forward = torch.fx.Interpreter(body).run
    return exported.run_decompositions(dict(_get_decompositions()))


def _get_storage_key(tensor: Any) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _name_tensors(captured: Mapping[str, Any]) -> dict[Any, str]:
    """Return a unique name for each parameter, buffer and captured tensor, by storage key."""
    names: dict[Any, str] = {}
    used_names: set[str] = set()
    for prefix, value in captured.items():
        named = [(prefix, value)]
        if isinstance(value, torch.nn.Module):
            named = [*value.named_parameters(prefix), *value.named_buffers(prefix)]
        for name, tensor in named:
            if tensor.layout == torch.strided and (key := _get_storage_key(tensor)) not in names:
                names[key] = create_unique_name(name, used_names)
                used_names.add(names[key])
    return names


def _convert_program(
    exported: Any, recorder: CallSiteRecorder, names: Mapping[Any, str]
) -> Program:
    nodes, signature = list(exported.graph.nodes), exported.graph_signature
    results = zip(nodes[-1].args[0], signature.output_specs, strict=True)
    outputs = [node for node, spec in results if spec.kind == OutputKind.USER_OUTPUT]
    required = set(outputs)
    for node in reversed(nodes):
        if node in required:
            required.update(node.all_input_nodes)
    stored = {**exported.state_dict, **exported.constants}
    inputs, constants = {}, {}
    placeholders = (node for node in nodes if node.op == "placeholder")
    for node, input_spec in zip(placeholders, signature.input_specs, strict=True):
        if input_spec.target is None:
            value = node.meta["val"]
            inputs[node.name] = TensorSpec("", tuple(value.shape), _convert_dtype(value.dtype))
        elif node in required:
            tensor = stored[input_spec.target]
            if tensor.is_meta:
                raise JaxrefError("a weight is on the meta device, and so has no values")
            name = names.get(_get_storage_key(tensor))
            constants[node.name] = name, np.array(as_array(tensor, name or node.name))
    instructions = _list_instructions([node for node in nodes if node in required], recorder.sites)
    values = tuple(map(_convert_argument, outputs))
    return Program(inputs, constants, tuple(instructions), values, recorder.gradient_error)


def _list_instructions(nodes: Sequence[Any], sites: Sequence[CallSite]) -> Iterator[Instruction]:
    for position, node in enumerate(nodes):
        if node.op != "call_function" or node.target is operator.getitem:
            continue
        index = node.meta.get("custom", {}).get(ANNOTATION_KEY)
        overload, value = str(node.target), node.meta.get("val")
        args, kwargs = _bind_arguments(node) if overload in TABLE else ((), {})
        yield Instruction(
            node.name,
            overload,
            args,
            kwargs,
            tuple(map(_convert_spec, value if isinstance(value, list | tuple) else [value])),
            CallSite(~position, node.name, "", "") if index is None else sites[index],
            torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()),
            any(map(_is_cpu_scalar, node.args[1:2])),
        )


def _is_cpu_scalar(argument: Any) -> bool:
    value = argument.meta.get("val") if isinstance(argument, torch.fx.Node) else None
    return isinstance(value, torch.Tensor) and not value.ndim and value.device.type == "cpu"


def _bind_arguments(node: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the positional and the keyword-only arguments of the schema, with its defaults."""
    args, kwargs = [], {}
    for index, parameter in enumerate(node.target._schema.arguments):
        default = node.kwargs.get(parameter.name, parameter.default_value)
        value = _convert_argument(node.args[index] if index < len(node.args) else default)
        if not parameter.kwarg_only:
            args.append(value)
        elif parameter.name not in _IGNORED_KEYWORDS:
            kwargs[parameter.name] = value
    return tuple(args), kwargs


def _convert_argument(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_convert_argument(item) for item in value]
    if not isinstance(value, torch.fx.Node):
        return value
    if value.target is operator.getitem:
        return Value(value.args[0].name, value.args[1])
    return Value(value.name)


def _convert_dtype(dtype: Any) -> np.dtype:
    return as_dtype(str(dtype).removeprefix("torch."))


def _convert_spec(value: Any) -> TensorSpec | None:
    if not isinstance(value, torch.Tensor) or value.is_complex():
        return None
    if not all(isinstance(extent, int) for extent in value.shape):
        return None
    return TensorSpec("", tuple(value.shape), _convert_dtype(value.dtype))
