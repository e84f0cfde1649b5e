"""The equivalent benchdnn driver problem of each operator, as a command line."""

import shlex
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxref.errors import UnsupportedError
from jaxref.formats.onednn.dump import Dump, Op, compute_dense_strides, get_axis_order
from jaxref.formats.onednn.kinds import KINDS
from jaxref.formats.onednn.kinds.convolution import (
    get_spatial_extents,
    get_transposed_padding,
    make_conv_window,
)
from jaxref.formats.onednn.kinds.sampling import get_pool_attributes
from jaxref.ops.pooling import get_pool_window
from jaxref.tensors import layout_permutation

# benchdnn's two rank-independent tags, and the other plain orders in oneDNN's dnnl_format_tag_t.
_TAG_NAMES = (
    "abx axb ba bac bca cab cba abdc acbd adbc adcb bacd bcad bcda cabd cdab cdba dabc dcab abced"
    " abdec acbde adecb bacde bcdea cdeab cdeba decab abcdfe abdefc abdfce acbdef adefcb defcab"
    " abcdegf abcdefhg abcdefgih abcdefghji abcdefghikj abcdefghijlk"
)
_ENUM_TAGS = frozenset(_TAG_NAMES.split())


class Problem(NamedTuple):
    """An operator's command line, or why it has none."""

    op: Op
    command: str | None
    reason: str | None = None


@dataclass(frozen=True)
class _MemoryDescriptor:
    """A tensor's type and memory layout, as a driver describes them."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def permute_axes(self, order: Sequence[int]) -> "_MemoryDescriptor":
        shape, strides = (tuple(each[a] for a in order) for each in (self.shape, self.strides))
        return _MemoryDescriptor(self.dtype, shape, strides)

    def convert_layout(self, source: str, target: str) -> "_MemoryDescriptor":
        return self.permute_axes(layout_permutation(source, target, len(self.shape)))

    def expand_rank(self, rank: int) -> "_MemoryDescriptor":
        """Add leading axes of extent 1."""
        extra, size = max(rank, 1) - len(self.shape), 1 + int(np.dot(self.shape, self.strides))
        return _MemoryDescriptor(
            self.dtype, (1,) * extra + self.shape, (size,) * extra + self.strides
        )

    @property
    def tag(self) -> str:
        order, rank = get_axis_order(self.shape, self.strides), len(self.shape)
        if order == tuple(range(rank)):
            return "abx"
        if order == (0, *range(2, rank), 1):
            return "axb"
        return "".join(string.ascii_lowercase[axis] for axis in order)

    @property
    def dims(self) -> str:
        return "x".join(map(str, self.shape or (1,)))


@dataclass(frozen=True)
class _OpView:
    """An operator's attributes and its tensors by port name, with data permuted to NCX."""

    kind: str
    attributes: Mapping[str, Any]
    inputs: list[_MemoryDescriptor]
    outputs: list[_MemoryDescriptor]
    ports: Mapping[str, _MemoryDescriptor]
    """By the port's name in the forward pass: ``src`` is also ``diff_src``."""

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name]

    @property
    def is_backward(self) -> bool:
        return "Backward" in self.kind


DriverArguments = tuple[str, dict[str, Any], str]
"""A driver, its options, and the problem's descriptor or dimensions."""


def list_problems(dump: Dump) -> list[Problem]:
    """Return each operator's problem, for a dump whose shapes are inferred."""
    problems = []
    for op in dump.ops:
        try:
            if op.kind not in _DRIVERS:
                raise UnsupportedError("no benchdnn driver has this operation")
            driver, options, shape = _DRIVERS[op.kind](_make_view(dump, op))
        except UnsupportedError as error:
            problems.append(Problem(op, None, str(error)))
            continue
        if driver in ("conv", "deconv", "matmul") and dump.fpmath_mode != "strict":
            options["attr-fpmath"] = dump.fpmath_mode + ":true" * dump.fpmath_for_integers
        arguments = [
            f"--{name}={_format_value(value)}" for name, value in options.items() if value != ""
        ]
        tags = {tag for name in options if name.endswith("tag") for tag in options[name].split(":")}
        if not tags <= _ENUM_TAGS:
            # benchdnn validates each tag as it parses it, so this option must come first.
            arguments.insert(0, "--allow-enum-tags-only=0")
        problems.append(Problem(op, shlex.join(["benchdnn", f"--{driver}", *arguments, shape])))
    return problems


def _format_value(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    # benchdnn splits an attribute's value at each "+".
    return str(np.float32(value)).removesuffix(".0").replace("e+", "e")


def _make_view(dump: Dump, op: Op) -> _OpView:
    kind = KINDS[op.kind]
    attributes, descriptors_by_role = kind.resolve_attributes(op.attributes), []
    by_port: dict[str, _MemoryDescriptor] = {}
    for ports, ids in zip(kind.ports, (op.inputs, op.outputs), strict=True):
        descriptors = []
        for index, tensor in enumerate(dump.tensors[id] for id in ids):
            name = ports[min(index, len(ports) - 1)].name.removeprefix("diff_")
            dtype = "u8" if tensor.dtype == "boolean" else tensor.dtype
            memory = _MemoryDescriptor(dtype, tensor.shape or (), tensor.strides or ())
            rank = len(memory.shape)
            if name in ("src", "dst") and attributes.get("data_format") == "NXC" and rank > 2:
                memory = memory.permute_axes((0, rank - 1, *range(1, rank - 1)))
            descriptors.append(memory)
            by_port[name] = by_port.get(name, memory)
        descriptors_by_role.append(descriptors)
    if "data_format" in attributes:
        attributes |= {"data_format": "NCX", "file_format": attributes["data_format"]}
    return _OpView(op.kind, attributes, descriptors_by_role[0], descriptors_by_role[1], by_port)


def _join_field(field: str, *tensors: _MemoryDescriptor) -> str:
    return ":".join(getattr(tensor, field) for tensor in tensors)


def _format_descriptor(*parts: str | tuple[str, Sequence[int]]) -> str:
    """Join plain parts and spatial ones, which are shortened if the problem is square or cubic."""
    groups = [part for part in parts if isinstance(part, tuple)]
    rank = len(groups[0][1])
    letters = "dhw"[3 - rank :][: 1 if all(len(set(v)) == 1 for _, v in groups) else rank]
    return "".join(
        part
        if isinstance(part, str)
        else "".join(f"{part[0]}{axis}{n}" for axis, n in zip(letters, part[1], strict=False))
        for part in parts
    )


def _list_window_fields(
    kernel: Any, strides: Any, pads: Any, dilations: Any
) -> list[tuple[str, Any]]:
    groups = [("k", kernel), ("s", strides), ("p", [before for before, _ in pads])]
    groups.append(("d", [step - 1 for step in dilations]))
    defaults = {"s": {1}, "d": {0}}
    return [(key, values) for key, values in groups if set(values) != defaults.get(key)]


def _describe_convolution(op: _OpView) -> DriverArguments:
    src, dst, stored_weights = (op.ports[name] for name in ("src", "dst", "weights"))
    transposed, groups = "Transpose" in op.kind, op["groups"]
    if op.kind == "ConvTranspose":
        pads = get_transposed_padding(op, stored_weights.shape)
    else:
        pads = make_conv_window(op, (dst if transposed else src).shape, stored_weights.shape).pads
    weights = stored_weights.convert_layout(op["weights_format"], "OIX")
    if groups > 1:
        shape, split = list(weights.shape), int(transposed)
        shape[split] //= groups
        step = weights.strides[split] * shape[split]
        weights = _MemoryDescriptor(weights.dtype, (groups, *shape), (step, *weights.strides))
    options = {
        "dir": "FWD_I" if not op.is_backward else "BWD_D" if op.kind.endswith("Data") else "BWD_W",
        "dt": _join_field("dtype", src, weights, dst),
        "bia-dt": op.ports["bias"].dtype if "bias" in op.ports else "",
        **{"stag": src.tag, "wtag": weights.tag, "dtag": dst.tag},
    }
    kernel = get_spatial_extents(stored_weights.shape, op["weights_format"])
    descriptor = _format_descriptor(
        f"g{groups}" * (groups > 1) + f"mb{src.shape[0]}ic{src.shape[1]}",
        ("i", src.shape[2:]),
        f"oc{dst.shape[1]}",
        ("o", dst.shape[2:]),
        *_list_window_fields(kernel, op["strides"], pads, op["dilations"]),
    )
    return "deconv" if transposed else "conv", options, descriptor


def _format_spatial_descriptor(op: _OpView, *extra: tuple[str, Any]) -> str:
    src, dst = op.ports["src"].shape, op.ports["dst"].shape
    return _format_descriptor(f"mb{src[0]}ic{src[1]}", ("i", src[2:]), ("o", dst[2:]), *extra)


def _describe_pool(op: _OpView) -> DriverArguments:
    src = op.ports["src"]
    attributes = get_pool_attributes(op.attributes, src.shape)
    declared_window, window = get_pool_window({"x": src, **attributes})
    algorithm = {None: "max", "inside": "avg_np", "kernel": "avg_p"}[attributes.get("divisor")]
    options = {
        "dir": "BWD_D" if op.is_backward else "FWD_I",
        **{
            "dt": _join_field("dtype", src, op.ports["dst"]),
            "tag": op.inputs[0].tag,
            "alg": algorithm,
        },
    }
    window_fields = _list_window_fields(
        window.kernel, window.strides, declared_window.pads, window.dilations
    )
    return "pool", options, _format_spatial_descriptor(op, *window_fields)


def _describe_resampling(op: _OpView) -> DriverArguments:
    if op["coordinate_transformation_mode"] != "half_pixel":
        raise UnsupportedError("the resampling driver has no align_corners")
    src, dst = op.ports["src"], op.ports["dst"]
    options = {
        "dir": "BWD_D" if op.is_backward else "FWD_D",
        **{"sdt": src.dtype, "ddt": dst.dtype, "tag": src.tag},
        "alg": "nearest" if op["mode"] == "nearest" else "linear",
    }
    return "resampling", options, _format_spatial_descriptor(op)


def _describe_norm(op: _OpView) -> DriverArguments:
    src, has_multiple_outputs = op.ports["src"], len(op.outputs) > 1
    affine = "CH" * op.attributes.get("use_affine", "gamma" in op.ports and len(op.inputs) > 3)
    direction = "FWD_D" if has_multiple_outputs else "FWD_I"
    if op.is_backward:
        direction = "BWD_DW" if has_multiple_outputs else "BWD_D"
    if op.kind == "RMSNorm":
        affine = "C" * ("gamma" in op.ports) + "M"
    elif op.kind.startswith("BatchNorm") and not has_multiple_outputs:
        affine = "G" + affine * (not op.is_backward)
    options = {"dir": direction, "dt": src.dtype, "tag": src.tag, "flags": affine}
    if "begin_norm_axis" in op.attributes:
        if op["begin_norm_axis"] not in (-1, len(src.shape) - 1):
            raise UnsupportedError("the lnorm driver normalizes the last axis only")
        return "lnorm", options, src.dims
    groups = f"g{op['groups']}" if op.kind == "GroupNorm" else ""
    head, tail = f"mb{src.shape[0]}{groups}ic{src.shape[1]}", f"eps{_format_value(op['epsilon'])}"
    return (
        "gnorm" if groups else "bnorm",
        options,
        _format_descriptor(head, ("i", src.shape[2:]), tail),
    )


# The algorithm, and its alpha and beta: numbers, or attribute names.
_ELTWISE_ALGORITHMS: dict[str, tuple[Any, ...]] = {
    **{
        kind: (kind.lower(),)
        for kind in ["Abs", "Exp", "Log", "Mish", "Round", "Sqrt", "Square", "Tanh"]
    },
    "Clamp": ("clip_v2", "min", "max"),
    "Elu": ("elu", "alpha"),
    "GELU": ("mode",),
    "HardSigmoid": ("hardsigmoid", "alpha", "beta"),
    "HardSwish": ("hardswish", 1 / 6, 0.5),
    "LeakyReLU": ("relu", "alpha"),
    "Pow": ("pow", 1, "beta"),
    "Reciprocal": ("pow", 1, -1),
    "ReLU": ("relu",),
    "Sigmoid": ("logistic",),
    "SoftPlus": ("soft_relu", "beta"),
    "Dropout": ("linear", 1),
}


def _describe_eltwise(op: _OpView) -> DriverArguments:
    entry: Any = (*_ELTWISE_ALGORITHMS[op.kind.removesuffix("Backward")], 0, 0)
    algorithm, alpha, beta = (op.attributes.get(each, each) for each in entry[:3])
    options = {
        "dir": "BWD_D" if op.is_backward else "FWD_D",
        **{"dt": op.inputs[0].dtype, "tag": op.inputs[0].tag},
        "alg": algorithm + "_dst" * op.attributes.get("use_dst", False),
        **{"alpha": alpha, "beta": beta},
        "attr-dropout": "0.5:123456" * (op.kind == "Dropout"),
    }
    return "eltwise", options, op.inputs[0].dims


def _describe_softmax(op: _OpView) -> DriverArguments:
    src, dst = op.ports["src"], op.ports["dst"]
    algorithm = "LOGSOFTMAX" if op.kind.startswith("Log") else "SOFTMAX"
    options = {
        "dir": "BWD_D" if op.is_backward else "FWD_D",
        **{"sdt": src.dtype, "ddt": dst.dtype, "stag": src.tag, "dtag": dst.tag},
        "alg": algorithm + "_INF_AS_ZERO" * (op.attributes.get("mode") == "inf_as_zero"),
        "axis": op["axis"] % len(src.shape),
    }
    return "softmax", options, src.dims


_BINARY_ALGORITHMS = {
    **{"Add": "ADD", "BiasAdd": "ADD", "Subtract": "SUB", "Multiply": "MUL", "Divide": "DIV"},
    **{"Maximum": "MAX", "Minimum": "MIN", "GreaterEqual": "GE", "Select": "SELECT"},
}


def _align_to_channel_axis(values: _MemoryDescriptor, rank: int) -> _MemoryDescriptor:
    shape = (1, *values.shape, *[1] * rank)[:rank]
    return _MemoryDescriptor(values.dtype, shape, compute_dense_strides(shape))


def _describe_binary(op: _OpView) -> DriverArguments:
    [dst] = op.outputs
    a, b = (each.expand_rank(len(dst.shape)) for each in op.inputs[-2:])
    if op.kind == "BiasAdd":
        b = _align_to_channel_axis(op.inputs[1], len(dst.shape))
    options = {
        **{"sdt": _join_field("dtype", a, b), "ddt": dst.dtype},
        **{"stag": _join_field("tag", a, b), "dtag": dst.tag, "alg": _BINARY_ALGORITHMS[op.kind]},
    }
    # The driver takes two shapes for SELECT too, and generates the condition itself.
    return "binary", options, _join_field("dims", a, b)


def _describe_prelu(op: _OpView) -> DriverArguments:
    src, slope, rank = op.ports["src"], op.ports["slope"], len(op.ports["src"].shape)
    if len(slope.shape) == 1 < rank and op.attributes.get("per_channel_broadcast", True):
        slope = _align_to_channel_axis(slope, rank)
    elif op["file_format"] == "NXC" and rank > 2:
        slope = slope.expand_rank(rank).permute_axes((0, rank - 1, *range(1, rank - 1)))
    pair = src, slope.expand_rank(rank)
    options = {
        "dir": "BWD_DW" if op.is_backward else "FWD_D",
        **{"sdt": _join_field("dtype", *pair), "stag": _join_field("tag", *pair)},
    }
    return "prelu", options, _join_field("dims", *pair)


def _describe_matmul(op: _OpView) -> DriverArguments:
    (a, b), [dst] = op.inputs[:2], op.outputs
    rank, is_vector = max(len(a.shape), len(b.shape), 2), [len(x.shape) == 1 for x in (a, b)]
    swapped = (*range(rank - 2), rank - 1, rank - 2)
    a, b = a.expand_rank(rank), b.expand_rank(rank)
    a = a.permute_axes(swapped) if op["transpose_a"] and not is_vector[0] else a
    b = b.permute_axes(swapped) if op["transpose_b"] or is_vector[1] else b
    options: dict[str, Any] = {"dt": _join_field("dtype", a, b, dst), "stag": a.tag, "wtag": b.tag}
    options["dtag"] = "abx" if any(is_vector) else dst.tag
    if "bias" in op.ports:
        shape = list(op.ports["bias"].expand_rank(len(dst.shape)).shape)[: len(dst.shape)]
        shape = [*shape, 1] if is_vector[1] else shape
        shape = [*shape[:-1], 1, *shape[-1:]] if is_vector[0] else shape
        options["bia-dt"] = op.ports["bias"].dtype
        options["bia_mask"] = sum(1 << axis for axis, extent in enumerate(shape) if extent > 1)
    options["attr-acc-mode"] = op["accumulation_mode"].removeprefix("strict")
    return "matmul", options, _join_field("dims", a, b)


_REDUCTION_OPTIONS = {
    **{f"Reduce{name}": {"alg": name.lower()} for name in ("Sum", "Min", "Max", "Mean")},
    "ReduceProd": {"alg": "mul"},
    "ReduceL1": {"alg": "norm_lp_power_p_sum", "p": "1"},
    "ReduceL2": {"alg": "norm_lp_sum", "p": "2"},
    "BiasAddBackward": {"alg": "sum"},
}


def _describe_reduction(op: _OpView) -> DriverArguments:
    [src], [dst] = op.inputs, op.outputs
    rank = len(src.shape)
    axes = {axis % rank for axis in op.attributes.get("axes", {*range(rank)} - {1})}
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(src.shape))
    if shape == src.shape:
        raise UnsupportedError("the reduction driver needs a reduced axis with an extent above 1")
    options = {"sdt": src.dtype, "ddt": dst.dtype, "stag": src.tag, "dtag": src.tag}
    dims = _join_field("dims", src, _MemoryDescriptor(dst.dtype, shape, ()))
    return "reduction", options | _REDUCTION_OPTIONS[op.kind], dims


def _describe_concat(op: _OpView) -> DriverArguments:
    [dst] = op.outputs
    options = {
        **{"sdt": dst.dtype, "ddt": dst.dtype, "stag": _join_field("tag", *op.inputs)},
        **{"dtag": dst.tag, "axis": op["axis"] % len(dst.shape)},
    }
    return "concat", options, _join_field("dims", *op.inputs)


def _describe_reorder(op: _OpView) -> DriverArguments:
    src, [dst] = op.inputs[0], op.outputs
    options = {"sdt": src.dtype, "ddt": dst.dtype, "stag": src.tag, "dtag": dst.tag}
    if "qtype" in op.attributes:
        descriptors = "src" if op.kind.endswith("Dequantize") else "dst"
        # The values of a dynamic kind are not in the graph, so placeholders are used.
        scale = op.attributes.get("scales", (2.0,))[0]
        zero_point = (op.attributes.get("zps") or (int("zps" in op.ports),))[0]
        policy = f"common:{_format_value(scale)}"
        if op["qtype"] == "per_channel":
            policy = f"per_dim_{op['axis'] % len(src.shape)}"
            if policy > "per_dim_3":
                raise UnsupportedError(
                    "the reorder driver has scales along the first four axes only"
                )
        elif op["qtype"] == "per_group":
            groups = "x".join(map(str, op["group_shape"][-2:]))
            policy = f"per_tensor:{op.ports['scales'].dtype}:{groups}"
        options["attr-scales"] = f"{descriptors}:{policy}"
        options["attr-zero-points"] = f"{descriptors}:common:{zero_point}" * bool(zero_point)
    return "reorder", options, src.dims


def _list_kinds_with_prefix(*prefixes: str) -> list[str]:
    return [name for name in KINDS if name.startswith(prefixes)]


_DRIVERS: dict[str, Callable[[_OpView], DriverArguments]] = {
    kind: driver
    for driver, kinds in (
        (_describe_convolution, _list_kinds_with_prefix("Conv")),
        (_describe_pool, _list_kinds_with_prefix("MaxPool", "AvgPool")),
        (_describe_resampling, _list_kinds_with_prefix("Interpolate")),
        (_describe_norm, _list_kinds_with_prefix("BatchNorm", "LayerNorm", "GroupNorm", "RMSNorm")),
        (
            _describe_eltwise,
            [name for name in KINDS if name.removesuffix("Backward") in _ELTWISE_ALGORITHMS],
        ),
        (_describe_softmax, _list_kinds_with_prefix("SoftMax", "LogSoftmax")),
        (_describe_binary, _BINARY_ALGORITHMS),
        (_describe_prelu, _list_kinds_with_prefix("PReLU")),
        (_describe_matmul, ["MatMul"]),
        (_describe_reduction, _REDUCTION_OPTIONS),
        (_describe_concat, ["Concat"]),
        (
            _describe_reorder,
            [*_list_kinds_with_prefix("Quantize", "Dequantize", "Dynamic"), "Reorder", "TypeCast"],
        ),
    )
    for kind in kinds
}
