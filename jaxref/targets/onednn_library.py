"""The child process's side of the oneDNN target: the Graph C API, through ctypes."""

import ctypes
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from ctypes import POINTER, byref, c_float, c_int, c_int64, c_size_t, c_uint8, c_void_p
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from jaxref.errors import JaxrefError, UnsupportedError
from jaxref.targets.process import POISON
from jaxref.tensors import as_dtype, bit_width
from jaxref.tensors.arrays import ALIGNMENT, allocate_aligned_bytes

# Each list is in the order of the API's enumeration.
_KINDS = [
    "Abs",
    "AbsBackward",
    "Add",
    "AvgPool",
    "AvgPoolBackward",
    "BatchNormTrainingBackward",
    "BatchNormForwardTraining",
    "BatchNormInference",
    "BiasAdd",
    "BiasAddBackward",
    "Clamp",
    "ClampBackward",
    "Concat",
    "Convolution",
    "ConvolutionBackwardData",
    "ConvolutionBackwardWeights",
    "ConvTranspose",
    "ConvTransposeBackwardData",
    "ConvTransposeBackwardWeights",
    "Dequantize",
    "Divide",
    "DynamicDequantize",
    "DynamicQuantize",
    "Elu",
    "EluBackward",
    "End",
    "Exp",
    "GELU",
    "GELUBackward",
    "HardSwish",
    "HardSwishBackward",
    "Interpolate",
    "InterpolateBackward",
    "LayerNorm",
    "LayerNormBackward",
    "LeakyReLU",
    "Log",
    "LogSoftmax",
    "LogSoftmaxBackward",
    "MatMul",
    "Maximum",
    "MaxPool",
    "MaxPoolBackward",
    "Minimum",
    "Mish",
    "MishBackward",
    "Multiply",
    "PReLU",
    "PReLUBackward",
    "Quantize",
    "Reciprocal",
    "ReduceL1",
    "ReduceL2",
    "ReduceMax",
    "ReduceMean",
    "ReduceMin",
    "ReduceProd",
    "ReduceSum",
    "ReLU",
    "ReLUBackward",
    "Reorder",
    "Round",
    "Sigmoid",
    "SigmoidBackward",
    "SoftMax",
    "SoftMaxBackward",
    "SoftPlus",
    "SoftPlusBackward",
    "Sqrt",
    "SqrtBackward",
    "Square",
    "SquaredDifference",
    "StaticReshape",
    "StaticTranspose",
    "Subtract",
    "Tanh",
    "TanhBackward",
    "TypeCast",
    "Wildcard",
    "HardSigmoid",
    "HardSigmoidBackward",
    "Select",
    "Pow",
    "GroupNorm",
    "GenIndex",
    "GreaterEqual",
    "RMSNorm",
    "Dropout",
]
_TYPES = [
    "undef",
    "f16",
    "bf16",
    "f32",
    "s32",
    "s8",
    "u8",
    "f64",
    "boolean",
    "f8_e5m2",
    "f8_e4m3",
    "s4",
    "u4",
    "-",
    "-",
    "-",
    "s64",
]
_PROPERTIES = ("undef", "variable", "constant", "host_scalar")
_FPMATH_MODES = ("strict", "bf16", "f16", "any", "tf32")
_STATUSES = [
    "success",
    "out_of_memory",
    "invalid_arguments",
    "unimplemented",
    "last_impl_reached",
    "runtime_error",
    "not_required",
    "invalid_graph",
    "invalid_graph_op",
    "invalid_shape",
    "invalid_data_type",
]
_CPU, _IN_ORDER, _FUSION, _STRIDED = 1, 1, 1, 2
# oneDNN 3.11 has every function, type and kind above except Dropout, which came with 3.12.
_MIN_VERSION, _DROPOUT_VERSION = (3, 11), (3, 12)
_UPGRADE_HINT = "install conda-forge's onednn 3.12 or newer, or set JAXREF_DNNL to such a build"


class _LogicalTensor(ctypes.Structure):
    _fields_ = (
        ("id", c_size_t),
        ("ndims", ctypes.c_int32),
        ("dims", c_int64 * 12),
        ("data_type", c_int),
        ("property", c_int),
        ("layout_type", c_int),
        ("strides", c_int64 * 12),
    )


class Library:
    """``libdnnl``, with a CPU engine and a stream."""

    def __init__(self, path: str) -> None:
        try:
            self._functions = ctypes.CDLL(path)
        except OSError as error:
            raise JaxrefError(f"libdnnl cannot be loaded: {error}") from None
        if not hasattr(self._functions, "dnnl_version"):
            raise JaxrefError(f"{path} is too old, or is not libdnnl: it has no dnnl_version")
        # The result's first three fields are the major, minor and patch numbers.
        self._functions.dnnl_version.restype = POINTER(c_int * 3)
        self.version = tuple(self._functions.dnnl_version().contents)
        self.description = f"libdnnl {'.'.join(map(str, self.version))} ({path})"
        self.engine, self.stream = c_void_p(), c_void_p()
        # Cached constants are looked up by address, which the next sample's constants may reuse.
        self.call("graph_set_constant_tensor_cache", 0)
        self.call("engine_create", byref(self.engine), _CPU, c_size_t(0))
        self.call("stream_create", byref(self.stream), self.engine, _IN_ORDER)

    def call(self, name: str, *arguments: Any, rejection: str | None = None) -> None:
        """Call ``dnnl_NAME``. A failure raises ``UnsupportedError`` if ``rejection`` is set."""
        if not hasattr(self._functions, f"dnnl_{name}"):
            cause = "is too old" if self.version < _MIN_VERSION else "lacks the Graph API"
            raise JaxrefError(f"{self.description} {cause}: it has no dnnl_{name}; {_UPGRADE_HINT}")
        if status := getattr(self._functions, f"dnnl_{name}")(*arguments):
            cause = _STATUSES[status] if 0 < status < len(_STATUSES) else f"status {status}"
            if rejection is not None:
                raise UnsupportedError(self.add_version_hint(f"oneDNN {rejection} ({cause})"))
            raise JaxrefError(self.add_version_hint(f"oneDNN failed in dnnl_{name} ({cause})"))

    def add_version_hint(self, message: str) -> str:
        """Extend an error's message if the library predates some of the kinds and types."""
        if self.version >= _MIN_VERSION:
            return message
        return f"{message}; {self.description} may be too old for this graph; {_UPGRADE_HINT}"


_load_library = functools.cache(Library)


class _Buffer:
    """A tensor in memory as the library reads it: strided, and with 4-bit elements packed."""

    def __init__(self, logical: _LogicalTensor, values: np.ndarray | None = None) -> None:
        dtype, rank = as_dtype(_TYPES[logical.data_type]), logical.ndims
        shape, strides = logical.dims[:rank], logical.strides[:rank]
        element_span = 1 + sum(
            max(extent - 1, 0) * stride for extent, stride in zip(shape, strides, strict=True)
        )
        byte_strides = [stride * dtype.itemsize for stride in strides]
        if (
            values is not None
            and bit_width(dtype) != 4
            and _has_layout(values, dtype, shape, byte_strides)
        ):
            # The array is already aligned, dense and followed by POISON, so use it in place.
            self.logical_tensor, self.memory, self.elements = logical, values, values
            return
        memory = allocate_aligned_bytes((element_span + 1) * dtype.itemsize + ALIGNMENT)
        memory[:] = POISON
        memory = memory[:-ALIGNMENT]
        self.elements = as_strided(memory.view(f"u{dtype.itemsize}"), shape, byte_strides).view(
            dtype
        )
        if values is not None:
            self.elements[...] = values
        if bit_width(dtype) == 4:
            pairs = memory[: (element_span + 1) // 2 * 2].reshape(-1, 2)
            memory = (pairs[:, 0] & 15 | pairs[:, 1] << 4).astype(np.uint8)
        self.logical_tensor, self.memory = logical, memory


def _has_layout(
    values: np.ndarray, dtype: np.dtype, shape: list[int], byte_strides: list[int]
) -> bool:
    """Return whether ``values`` has ``dtype``, ``shape`` and ``byte_strides``."""
    return (values.dtype, list(values.shape)) == (dtype, shape) and all(
        extent == 1 or actual_stride == stride
        for extent, actual_stride, stride in zip(shape, values.strides, byte_strides, strict=True)
    )


class _Session:
    """One run of one graph. ``stack`` destroys the handles that the session creates."""

    def __init__(self, request: Mapping[str, Any], stack: ExitStack) -> None:
        self.library, self.stack = _load_library(request["library"]), stack
        self.logical_tensors = {
            int(id): _create_logical_tensor(int(id), **t) for id, t in request["tensors"].items()
        }
        self.names = {op["id"]: f"op {op['id']} ({op['kind']})" for op in request["ops"]}
        self.end_op_ids = {op["id"] for op in request["ops"] if op["kind"] == "End"}
        self.graph = self.create_handle("graph", _CPU)
        mode, for_integers = request["fpmath"]
        self.call("graph_set_fpmath_mode", self.graph, _FPMATH_MODES.index(mode), for_integers)
        for op in request["ops"]:
            self._add_op(op)
        self.call("graph_finalize", self.graph, rejection="rejects the graph")
        self.call("graph_filter", self.graph, _FUSION, rejection="cannot partition the graph")

    def call(self, name: str, *arguments: Any, rejection: str | None = None) -> None:
        self.library.call(f"graph_{name}", *arguments, rejection=rejection)

    def create_handle(self, kind: str, *arguments: Any, constructor: str = "create") -> c_void_p:
        handle = c_void_p()
        self.call(f"{kind}_{constructor}", byref(handle), *arguments)
        self.stack.callback(self.call, f"{kind}_destroy", handle)
        return handle

    def query_list(
        self, count_function: str, list_function: str, handle: c_void_p, element: Any
    ) -> list[Any]:
        count = c_size_t()
        self.call(count_function, handle, byref(count))
        items = (element * count.value)()
        if count.value:
            self.call(list_function, handle, count, items)
        return list(items)

    def _add_op(self, op: Mapping[str, Any]) -> None:
        rejection = f"rejects {self.names[op['id']]}"
        if op["kind"] == "Dropout" and self.library.version < _DROPOUT_VERSION:
            raise UnsupportedError(
                f"{self.library.description} is too old for {self.names[op['id']]}; {_UPGRADE_HINT}"
            )
        handle = self.create_handle("op", c_size_t(op["id"]), _KINDS.index(op["kind"]), b"")
        for number, type_name, value in op["attributes"]:
            setter, data, length = _encode_attribute(type_name, value)
            if length or not type_name.endswith("[]"):
                self.call(setter, handle, number, data, c_size_t(length), rejection=rejection)
        for role in ("input", "output"):
            for id in op[f"{role}s"]:
                self.call(f"op_add_{role}", handle, byref(self.logical_tensors[id]))
        self.call("add_op", self.graph, handle, rejection=rejection)

    def compile_partitions(self) -> Iterator[tuple[c_void_p, list[int], list[int]]]:
        """Compile each partition, and yield it with the ids of its inputs and outputs."""
        addresses = self.query_list(
            "graph_get_partition_num", "graph_get_partitions", self.graph, c_void_p
        )
        handles = [c_void_p(address) for address in addresses]
        for handle in handles:
            self.stack.callback(self.call, "partition_destroy", handle)
        for handle in handles:
            ids = self.query_list("partition_get_op_num", "partition_get_ops", handle, c_size_t)
            if self.end_op_ids.issuperset(ids):
                continue
            ops, supported = ", ".join(self.names[id] for id in ids[:4]), c_uint8()
            rejection = f"cannot run {ops}{', ...' * (len(ids) > 4)} on this processor"
            self.call("partition_is_supported", handle, byref(supported))
            if not supported:
                raise UnsupportedError(self.library.add_version_hint(f"oneDNN {rejection}"))
            inputs, outputs = (
                [port.id for port in self.query_list(f"{ports}_num", ports, handle, _LogicalTensor)]
                for ports in ("partition_get_input_ports", "partition_get_output_ports")
            )
            compiled = self.create_handle("compiled_partition", handle)
            port_arrays = [
                _create_c_array(
                    POINTER(_LogicalTensor),
                    [ctypes.pointer(self.logical_tensors[id]) for id in role],
                )
                for role in (inputs, outputs)
            ]
            arguments = (handle, compiled, *port_arrays[0], *port_arrays[1], self.library.engine)
            self.call("partition_compile", *arguments, rejection=rejection)
            for id in outputs:
                query = "compiled_partition_query_logical_tensor"
                self.call(query, compiled, c_size_t(id), byref(self.logical_tensors[id]))
            yield compiled, inputs, outputs

    def create_tensor(self, buffer: _Buffer) -> c_void_p:
        logical, address = byref(buffer.logical_tensor), c_void_p(buffer.memory.ctypes.data)
        if _PROPERTIES[buffer.logical_tensor.property] == "host_scalar":
            return self.create_handle("tensor", logical, address, constructor="create_scalar")
        return self.create_handle("tensor", logical, self.library.engine, address)


def execute(request: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Run a graph, and return those of ``request["output_names"]`` that its partitions wrote.

    If ``output_names`` is None, the graph is only compiled, which needs no inputs.
    """
    with ExitStack() as stack:
        session = _Session(request, stack)
        partitions, stream = list(session.compile_partitions()), session.library.stream
        if request["output_names"] is None:
            return {}
        buffers = {
            int(n): _Buffer(session.logical_tensors[int(n)], values) for n, values in arrays.items()
        }
        for compiled, inputs, outputs in partitions:
            if missing := [id for id in inputs if id not in buffers]:
                raise UnsupportedError(f"oneDNN's partitions never write tensor {missing[0]}")
            buffers |= {id: _Buffer(session.logical_tensors[id]) for id in outputs}
            port_arrays = [
                _create_c_array(c_void_p, [session.create_tensor(buffers[id]) for id in role])
                for role in (inputs, outputs)
            ]
            session.call(
                "compiled_partition_execute", compiled, stream, *port_arrays[0], *port_arrays[1]
            )
            session.library.call("stream_wait", stream)
        return {n: buffers[int(n)].elements for n in request["output_names"] if int(n) in buffers}


def _create_logical_tensor(
    id: int, dtype: str, shape: Sequence[int], strides: Sequence[int], property: str
) -> _LogicalTensor:
    kinds = _TYPES.index(dtype), _PROPERTIES.index(property), _STRIDED
    return _LogicalTensor(id, len(shape), tuple(shape), *kinds, tuple(strides))


def _create_c_array(element: Any, items: Sequence[Any]) -> tuple[c_size_t, Any]:
    return c_size_t(len(items)), (element * len(items))(*items)


def _encode_attribute(type_name: str, value: Any) -> tuple[str, Any, int]:
    """Return the setter, data and length of an attribute. A length of 0 marks a single number."""
    if type_name == "string":
        return "op_set_attr_str", value.encode(), len(value)
    base = type_name.removesuffix("[]")
    element = {"f32": c_float, "s64": c_int64, "bool": c_uint8}[base]
    data = _create_c_array(element, [value] if base == type_name else value)[1]
    return f"op_set_attr_{base}", data, int(base == "bool") if base == type_name else len(value)
