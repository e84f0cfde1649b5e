"""Reductions and softmax."""

from collections.abc import Callable
from functools import partial

import numpy as np

from jaxref import ops
from jaxref.formats.onednn.kind import Call, Kind, OneOf, to_float32, validate_shape
from jaxref.ops.core.rounding import Tensor

_REDUCTIONS: dict[str, tuple[str, Callable[..., Tensor]]] = {
    "Sum": ("reduce_sum", ops.reduce_sum),
    "Prod": ("reduce_product", ops.reduce_product),
    "Min": ("reduce_min", ops.reduce_min),
    "Max": ("reduce_max", ops.reduce_max),
    "Mean": ("reduce_mean", ops.reduce_mean),
    "L1": (
        "absolute reduce_sum",
        lambda x, **attributes: ops.reduce_sum(ops.absolute(x), **attributes),
    ),
    "L2": (
        "reduce_sum sqrt",
        lambda x, **attributes: ops.sqrt(
            ops.reduce_sum((widened := to_float32(x)) * widened, **attributes)
        ),
    ),
}


def _lower_reduction(reduce: Callable[..., Tensor], op: Call, x: Tensor) -> Tensor:
    if not op["axes"]:
        return ops.identity(x)
    return reduce(x, axis=op["axes"], keepdims=op["keep_dims"])


def _lower_softmax(op: Call, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
    is_inf_as_zero = op["mode"] == "inf_as_zero"
    y = ops.softmax(x, axis=op["axis"], masked_as_zero=is_inf_as_zero, dtype=op.types[-1])
    if len(op.types) == 1:
        return y
    # The largest probability is exp(max_logit) / sum(exp(x)).
    max_logit, max_probability = (
        ops.reduce_max(each, axis=op["axis"], keepdims=True) for each in (x, y)
    )
    if is_inf_as_zero:
        is_masked = ops.equal(max_logit, -np.inf)
        max_logit, max_probability = (
            ops.select(is_masked, 0.0, max_logit),
            ops.select(is_masked, 1.0, max_probability),
        )
    return y, to_float32(max_logit) - ops.log(max_probability)


def _lower_softmax_backward(
    function: Callable[..., Tensor], op: Call, dy: Tensor, y: Tensor
) -> Tensor:
    validate_shape("diff_dst", dy, y.shape)
    return function(y, dy, axis=op["axis"], dtype=op.types[0])


KINDS = [
    *(
        Kind(
            f"Reduce{name}",
            "src -> dst",
            operators,
            partial(_lower_reduction, reduce),
            {"axes": (), "keep_dims": False},
            note="With empty axes it is the identity. As in the library, axes cannot be an input.",
        )
        for name, (operators, reduce) in _REDUCTIONS.items()
    ),
    Kind(
        "SoftMax",
        "src -> dst:U [stats:f32]",
        "softmax",
        _lower_softmax,
        {"axis": 1, "mode": OneOf(("none", "inf_as_zero"))},
        note="The default axis is 1. stats is log(sum(exp(x))), or 0 for a row that is masked.",
    ),
    Kind(
        "LogSoftmax",
        "src -> dst",
        "log_softmax",
        lambda op, x: ops.log_softmax(x, axis=op["axis"]),
        {"axis": -1},
    ),
    Kind(
        "SoftMaxBackward",
        "diff_dst dst -> diff_src:U",
        "multiply reduce_sum",
        partial(_lower_softmax_backward, ops.softmax_backward),
        {"axis": 1},
    ),
    Kind(
        "LogSoftmaxBackward",
        "diff_dst dst -> diff_src",
        "exp reduce_sum",
        partial(_lower_softmax_backward, ops.log_softmax_backward),
        {"axis": -1},
    ),
]
