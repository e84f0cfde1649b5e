"""The kinds that move elements, or generate their indices."""

import math

from jaxref import ops
from jaxref.errors import JaxrefError
from jaxref.formats.onednn.kind import FLOAT_TYPES, REQUIRED, Call, Kind
from jaxref.ops.core.rounding import Tensor


def _lower_static_reshape(op: Call, x: Tensor) -> Tensor:
    shape = list(op["shape"])
    if op["special_zero"]:
        if 0 in shape[x.ndim :]:
            raise JaxrefError(f"a 0 in shape {shape} has no extent of {list(x.shape)} to copy")
        shape = [extent or x.shape[axis] for axis, extent in enumerate(shape)]
    known_size, size = math.prod(extent for extent in shape if extent != -1), math.prod(x.shape)
    if shape.count(-1) == 1 and known_size > 0:
        shape[shape.index(-1)] = size // known_size
    if min(shape, default=0) < 0 or math.prod(shape) != size:
        raise JaxrefError(f"src {list(x.shape)} cannot be reshaped to {list(op['shape'])}")
    return ops.reshape(x, shape=shape)


KINDS = [
    Kind(
        "Concat",
        "src... -> dst",
        "concatenate",
        lambda op, *tensors: ops.concatenate(tensors, axis=op["axis"]),
        {"axis": REQUIRED},
    ),
    Kind(
        "StaticReshape",
        "src -> dst",
        "reshape",
        _lower_static_reshape,
        {"shape": REQUIRED, "special_zero": REQUIRED},
        note="With special_zero, a 0 copies the input's extent.",
    ),
    Kind(
        "StaticTranspose",
        "src -> dst",
        "transpose",
        lambda op, x: ops.transpose(x, order=op["order"] or None),
        {"order": REQUIRED},
    ),
    Kind(
        "Reorder",
        "src -> dst",
        "identity",
        lambda op, x: ops.identity(x),
        note="Only the strides change.",
    ),
    Kind(
        "GenIndex",
        "src -> dst:s32",
        "positions",
        lambda op, x: ops.positions(x, axis=op["axis"]),
        {"axis": REQUIRED},
    ),
    Kind(
        "End",
        "src ->",
        "",
        lambda op, x: (),
        types={"T": (*FLOAT_TYPES, "s8", "u8", "s32", "boolean", "f8_e4m3", "f8_e5m2")},
        note="Makes its input an output of the graph.",
    ),
]
