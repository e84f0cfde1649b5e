"""The uses of 1.0 operators that only the TOSA 1.1 draft allows. jaxref does not run them."""

import itertools

from jaxref.formats.tosa.call import Call
from jaxref.formats.tosa.elements import SHORT_NAMES
from jaxref.formats.tosa.signature import FLOATS, FP8, expand_types

_FP8, _FLOATS = FP8.split(), f"{FLOATS} {FP8}".split()
# For each output type of a convolution: the operand types that it excludes, and its accumulators.
_CONVOLUTION_OUTPUTS = {
    "f32": ((), ("f32",)),
    "f16": (("bf16", "f32"), ("f16", "f32")),
    "bf16": (("f16", "f32"), ("bf16", "f32")),
}
_CONVOLUTIONS = [
    f"{x} {w} {y} {x} {w} {y} {accumulator}"
    for y, (excluded, accumulators) in _CONVOLUTION_OUTPUTS.items()
    for x, w, accumulator in itertools.product(_FLOATS, _FLOATS, accumulators)
    if x not in excluded and w not in excluded
]
# The types of all inputs, then of the output, then `acc_type` if the operator has one.
_TYPES = {
    **dict.fromkeys(("CONV2D", "CONV3D", "TRANSPOSE_CONV2D"), _CONVOLUTIONS),
    "MATMUL": [
        *(f"{a} {b} {a} {b} {y}" for a, b, y in itertools.product(_FP8, _FP8, ("f16", "f32"))),
        *expand_types("f16 bf16 f32", "{} {} {} {} f32"),
        *("f16 f16 f16 f16 f16", "i8 i8 i8 i8 i32", "i16 i16 i16 i16 i48"),
    ],
    "ARGMAX": ["i32 i32"],
    "CAST": ["bool f32", "f32 bool"],
    "GATHER": ["bool i32 bool"],
    "SCATTER": ["bool i32 bool bool"],
    "RESIZE": expand_types(FP8, "{} shape shape shape {}"),
}


def find_draft_feature(call: Call, violated_rules: frozenset[str]) -> str | None:
    """Name the 1.1 feature for which ``call`` breaks ``broken_rules`` of 1.0, or return None."""
    types = [tensor.element for tensor in call.inputs] + [x.element for x in call.outputs]
    if accumulator := SHORT_NAMES.get(call.attributes.acc_type):
        types.append(accumulator)
    if " ".join(types) not in _TYPES.get(call.kind, ()):
        return None
    shape_rules = violated_rules - {"WrongType"}
    if not shape_rules:
        return f"the types {', '.join(types)}"
    if call.kind == "MATMUL" and shape_rules <= {"WrongRank", "BatchMismatch"}:
        a, b = (tensor.shape for tensor in call.inputs[:2])
        pairs = zip(reversed(a[:-2]), reversed(b[:-2]), strict=False)
        has_valid_ranks = all(2 <= len(shape) <= call.scope.level.rank for shape in (a, b))
        if has_valid_ranks and all(m == n or 1 in (m, n) for m, n in pairs):
            return f"the operand shapes {list(a)} and {list(b)}"
    return None
