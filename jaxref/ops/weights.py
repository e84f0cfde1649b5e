"""Conversions of a layer's weights that leave the function of the network unchanged."""

import math
from collections.abc import Sequence

import numpy as np

from jaxref.errors import JaxrefError
from jaxref.ops.arithmetic import add, divide, multiply, subtract
from jaxref.ops.core.decorators import composite
from jaxref.ops.core.record import get_accumulator_type
from jaxref.ops.core.rounding import Tensor, get_float_type
from jaxref.ops.functions import sqrt
from jaxref.ops.movement import convert_layout, reshape, transpose
from jaxref.ops.quantization import cast
from jaxref.tensors import expand_layout, layout_permutation


@composite
def convert_dense_weights(
    w: Tensor, *, shape: Sequence[int], source: str, target: str, weights_format: str = "IO"
) -> Tensor:
    """Reorder the inputs of a dense layer that follows a flatten, for another data layout.

    ``w`` reads a tensor of ``shape`` that was flattened in layout ``source``. The result reads the
    same tensor flattened in layout ``target``. The extent of the batch axis ``N`` is ignored.
    ``weights_format`` is ``"IO"`` or, for PyTorch, ``"OI"``.

    >>> w = jnp.arange(6).reshape(6, 1)
    >>> convert_dense_weights(w, shape=(1, 2, 3), source="NCX", target="NXC").ravel()
    Array([0, 3, 1, 4, 2, 5], dtype=int32)
    """
    letters = expand_layout(source, len(shape))
    order = layout_permutation(source, target, len(shape))
    sample_shape = [1 if x == "N" else extent for x, extent in zip(letters, shape, strict=True)]
    rows = convert_layout(w, weights_format, "OI")
    if rows.shape[1] != math.prod(sample_shape):
        raise JaxrefError(
            f"a sample of {letters} {list(shape)} has {math.prod(sample_shape)} elements, but the"
            f" weights have {rows.shape[1]} inputs. Their shape {list(w.shape)} is read as"
            f" {weights_format}."
        )
    unflattened = reshape(rows, shape=(rows.shape[0], *sample_shape))
    reordered = transpose(unflattened, order=(0, *(axis + 1 for axis in order)))
    return convert_layout(reshape(reordered, shape=rows.shape), "OI", weights_format)


@composite
def fold_batch_norm(
    w: Tensor,
    bias: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    weights_format: str = "XIO",
    transposed_groups: int = 1,
) -> tuple[Tensor, Tensor]:
    """Return the weights and bias of one layer that equals a layer and then ``batch_norm``.

    With ``s = gamma / sqrt(variance + epsilon)`` for each output channel, they are ``w * s`` and
    ``(bias - mean) * s + beta``, computed in at least float32 and rounded to the type of ``w``.
    The layer is a ``conv``, ``conv_transpose`` or ``fully_connected``, for which ``X`` is empty.
    ``transposed_groups`` is the ``groups`` of a ``conv_transpose``, whose O axis holds one group.

    >>> w, mean, variance = jnp.array([[6.0]]), jnp.array([1.0]), jnp.array([4.0])
    >>> [x.item() for x in fold_batch_norm(w, None, None, None, mean, variance, epsilon=0)]
    [3.0, -0.5]
    """
    dtype, letters = get_float_type(w), expand_layout(weights_format, w.ndim)
    if not {"I", "O"} <= set(letters):
        raise JaxrefError(f"weights_format={weights_format!r} must have the axes I and O")
    input_axis, output_axis = letters.index("I"), letters.index("O")
    if transposed_groups < 1 or w.shape[input_axis] % transposed_groups:
        raise JaxrefError(
            f"transposed_groups={transposed_groups} does not divide the {w.shape[input_axis]} input"
            " channels"
        )
    channel_count = w.shape[output_axis] * transposed_groups
    required = {"mean": mean, "variance": variance}
    optional = {"bias": bias, "gamma": gamma, "beta": beta}
    vectors = required | {name: x for name, x in optional.items() if x is not None}
    for name, vector in vectors.items():
        if np.shape(vector) != (channel_count,):
            raise JaxrefError(
                f"{name} has shape {list(np.shape(vector))}, for {channel_count} output channels."
                f" The weights' shape {list(w.shape)} is read as {weights_format}."
            )
    working_dtype = get_accumulator_type(None, dtype)
    vectors = {name: cast(x, dtype=working_dtype) for name, x in vectors.items()}
    scale = divide(vectors.get("gamma", 1.0), sqrt(add(vectors["variance"], epsilon)))
    centered_bias = subtract(vectors.get("bias", 0.0), vectors["mean"])
    folded_bias = add(multiply(centered_bias, scale), vectors.get("beta", 0.0))

    # Output channel g * O + o has index o on the O axis, and reads part g of the I axis.
    channels_first = "IO" + letters.replace("I", "").replace("O", "")
    ordered = convert_layout(cast(w, dtype=working_dtype), letters, channels_first)
    input_count, output_count, *kernel = ordered.shape
    group_shape = (transposed_groups, input_count // transposed_groups, output_count)
    scaled = multiply(
        reshape(ordered, shape=(*group_shape, math.prod(kernel))),
        reshape(scale, shape=(transposed_groups, 1, output_count, 1)),
    )
    folded = convert_layout(reshape(scaled, shape=ordered.shape), channels_first, letters)
    return cast(folded, dtype=dtype), cast(folded_bias, dtype=dtype)
