"""``--mb``: which inputs of a graph have a batch axis, by benchdnn's rules."""

from dataclasses import replace

from jaxref.errors import JaxrefError
from jaxref.formats.onednn.dump import Dump, Op, get_axis_order

_BINARY_KINDS = ("Add", "BiasAdd", "Subtract", "Multiply", "Divide", "Maximum", "Minimum")
# These kinds store the batch size in an attribute, or sum over the batch.
_FIXED_BATCH_KINDS = (
    "ConvolutionBackwardData",
    "ConvolutionBackwardWeights",
    "ConvTransposeBackwardWeights",
)


def list_batched_inputs(dump: Dump) -> list[int]:
    """Return the inputs whose first axis is the batch, from the shapes that ``dump`` records."""
    is_batched = dict.fromkeys(dump.outputs, True)
    visited: set[int] = set()
    for op in reversed(dump.ops):
        if op.outputs:
            batched_operands = (
                _list_batched_operands(dump, op) if is_batched.get(op.outputs[0]) else ()
            )
            # If a tensor has several consumers, the last one takes precedence.
            is_batched |= {id: id in batched_operands for id in op.inputs if id not in visited}
            visited.update(op.inputs)
    return [id for id in dump.inputs if is_batched[id] and dump.tensors[id].shape]


def _list_batched_operands(dump: Dump, op: Op) -> tuple[int, ...]:
    if op.kind in _FIXED_BATCH_KINDS or len(op.inputs) < 2:
        return () if op.kind in _FIXED_BATCH_KINDS else op.inputs
    first, second = (dump.tensors[id] for id in op.inputs[:2])
    ranks = [len(t.shape if t.shape is not None else t.order or ()) for t in (first, second)]
    if op.kind in _BINARY_KINDS:
        if ranks[0] == ranks[1] and (second.shape or ())[:1] != (1,):
            return op.inputs
        return (op.inputs[ranks[1] > ranks[0]],)
    if op.kind == "Concat" or (op.kind == "DynamicDequantize" and ranks[0] > 2):
        return op.inputs
    if op.kind.startswith("PReLU"):
        return op.inputs if ranks[0] == ranks[1] else op.inputs[::2]
    if op.kind == "LayerNormBackward":
        return op.inputs[:4]
    is_second_batched = op.kind.endswith("Backward") or (op.kind == "MatMul" and ranks[0] > 2)
    return op.inputs[: 1 + is_second_batched]


def set_batch_size(dump: Dump, size: int) -> Dump:
    """Set the first extent of every input that has a batch axis to ``size``."""
    changes = {}
    for id in list_batched_inputs(dump):
        tensor = dump.tensors[id]
        assert tensor.shape is not None
        order = tensor.order or get_axis_order(tensor.shape, tensor.strides)
        changes[id] = replace(tensor, shape=(size, *tensor.shape[1:]), strides=None, order=order)
    if not changes:
        raise JaxrefError("no input of this graph has a batch axis that can be changed")
    return dump.replace_tensors(changes)
