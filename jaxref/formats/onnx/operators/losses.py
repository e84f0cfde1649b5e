"""Classification losses."""

import numpy as np

from jaxref import ops
from jaxref.errors import JaxrefError
from jaxref.formats.onnx.operators.indexing import require_in_bounds
from jaxref.formats.onnx.table import (
    Call,
    convert_dtype,
    look_up_attribute,
    register_lowering,
    reshape_tensor,
)
from jaxref.ops.core.rounding import Tensor

_CORE_OPERATORS = (
    "equal select gather_elements gather negate multiply reduce_sum reduce_mean divide"
)
_LABEL_NOTE = "A label that is neither a class nor ignore_index is unpredictable."


@register_lowering("NegativeLogLikelihoodLoss", _CORE_OPERATORS, _LABEL_NOTE)
def lower_negative_log_likelihood_loss(
    log_probabilities: Tensor,
    labels: Tensor,
    class_weights: Tensor | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
    call: Call,
) -> Tensor:
    look_up_attribute("reduction", reduction, dict.fromkeys(("none", "sum", "mean")))
    shape, dtype = log_probabilities.shape, log_probabilities.dtype
    if len(shape) < 2 or labels.shape != shape[:1] + shape[2:]:
        raise JaxrefError(f"the labels {list(labels.shape)} do not match the scores {list(shape)}")
    if class_weights is not None and class_weights.shape != shape[1:2]:
        raise JaxrefError(f"the weights {list(class_weights.shape)} must be [{shape[1]}]")
    if ignore_index is not None:
        is_ignored = ops.equal(convert_dtype(labels, np.int64), ignore_index)
        labels = ops.select(is_ignored, 0, labels)
    require_in_bounds(labels, shape[1], call, lowest=0, role="a label")
    indices = reshape_tensor(labels, [shape[0], 1, *shape[2:]])
    label_scores = ops.gather_elements(log_probabilities, indices, axis=1)
    losses, weights = ops.negate(reshape_tensor(label_scores, labels.shape)), None
    if class_weights is not None:
        weights = ops.gather(class_weights, labels)
        losses = ops.multiply(losses, weights)
    if ignore_index is not None:
        losses = ops.select(is_ignored, 0.0, losses)
        weights = ops.select(is_ignored, 0.0, np.ones((), dtype) if weights is None else weights)
    if reduction != "mean":
        return losses if reduction == "none" else ops.reduce_sum(losses)
    if weights is None:
        return ops.reduce_mean(losses)
    # Unlike sums, means cannot overflow a 16-bit type.
    working_dtype = np.promote_types(np.float32, dtype)
    means = (ops.reduce_mean(convert_dtype(each, working_dtype)) for each in (losses, weights))
    return convert_dtype(ops.divide(*means), dtype)


@register_lowering("SoftmaxCrossEntropyLoss", f"log_softmax {_CORE_OPERATORS}", _LABEL_NOTE)
def lower_softmax_cross_entropy_loss(
    scores: Tensor,
    labels: Tensor,
    class_weights: Tensor | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
    call: Call,
) -> list[Tensor]:
    log_probabilities = ops.log_softmax(scores, axis=1)
    loss = lower_negative_log_likelihood_loss(
        log_probabilities,
        labels,
        class_weights,
        reduction=reduction,
        ignore_index=ignore_index,
        call=call,
    )
    return [loss, log_probabilities]
