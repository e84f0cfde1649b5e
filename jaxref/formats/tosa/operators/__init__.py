"""The operators of TOSA 1.0, by the chapters of its specification."""

from dataclasses import replace

from jaxref.formats.tosa.operators import control, conversion, elementwise, layout, sums, windows

_EXACT_STRIDE = "The stride must divide the window's travel."
_SHIFT = "A count outside the type's width is unpredictable."
_OVERFLOW = "An integer overflow is unpredictable."
_AXIS = "One axis, which is kept."

# For the operator manual: the core operator that each one lowers to, and how it differs.
_MANUAL = {
    "CONV2D CONV3D": ("conv", f"Weights are OXI, and there are no groups. {_EXACT_STRIDE}"),
    "DEPTHWISE_CONV2D": ("conv", f"Weights are [KH, KW, C, M], in C groups. {_EXACT_STRIDE}"),
    "TRANSPOSE_CONV2D": ("conv_transpose", "Weights are OXI. A positive out_pad widens."),
    "AVG_POOL2D": ("avg_pool", f"Integers are divided by a 30-bit reciprocal. {_EXACT_STRIDE}"),
    "MAX_POOL2D": ("max_pool", _EXACT_STRIDE),
    "MATMUL": ("matmul", "Both operands have rank 3, and the batch does not broadcast."),
    "FFT2D RFFT2D": ("fft2", "H and W are powers of two."),
    "ARGMAX": ("argmax", ""),
    "REDUCE_ALL REDUCE_MIN": ("reduce_min", _AXIS),
    "REDUCE_ANY REDUCE_MAX": ("reduce_max", _AXIS),
    "REDUCE_PRODUCT": ("reduce_product", _AXIS),
    "REDUCE_SUM": ("reduce_sum", f"{_AXIS} {_OVERFLOW}"),
    "ADD": ("add", _OVERFLOW),
    "SUB": ("subtract", _OVERFLOW),
    "ABS": ("absolute", _OVERFLOW),
    "MUL": ("multiply multiply_shift", "Integer products are int32, and may be shifted right."),
    "INTDIV": ("divide", "Division by zero is unpredictable."),
    "POW": ("power", "A negative base is unpredictable."),
    "NEGATE": ("negate", "int8 has zero points. int8 and int16 saturate."),
    "ARITHMETIC_RIGHT_SHIFT": ("shift_right", _SHIFT),
    "LOGICAL_LEFT_SHIFT": ("shift_left", _SHIFT),
    "LOGICAL_RIGHT_SHIFT": ("shift_right_logical", _SHIFT),
    **{
        f"BITWISE_{name} LOGICAL_{name}": (f"bitwise_{name.lower()}", "")
        for name in ("AND", "OR", "XOR", "NOT")
    },
    "CEIL FLOOR": ("round_whole", ""),
    "CLZ": ("count_leading_zeros", ""),
    "TABLE": ("lookup", ""),
    "CONCAT": ("concatenate", ""),
    "SLICE": ("strided_slice", "It takes a start and a size, and has no step."),
    "GATHER": ("gather", "Axis 1 of [N, K, C], with indices for each batch."),
    "SCATTER": ("scatter_elements", "Whole rows of [N, K, C]. A repeated index is unpredictable."),
    "RESIZE": ("resize", "Positions come from an integer ratio and an offset."),
    "CAST": ("cast", "NaN to an integer is unpredictable."),
    "RESCALE": ("rescale", "Unsigned values travel as the bits of signed tensors."),
    "WHILE_LOOP": ("while_loop", ""),
    **{
        name: (name.lower(), "")
        for names in (
            "CLAMP COS EQUAL ERF EXP GREATER GREATER_EQUAL IDENTITY LOG MAXIMUM MINIMUM PAD",
            "RECIPROCAL RESHAPE REVERSE RSQRT SELECT SIGMOID SIN TANH TILE TRANSPOSE",
        )
        for name in names.split()
    },
}

KINDS = {
    name: kind
    for module in (windows, sums, elementwise, layout, conversion, control)
    for name, kind in module.KINDS.items()
}
KINDS |= {
    name: replace(KINDS[name], core=core, note=note)
    for names, (core, note) in _MANUAL.items()
    for name in names.split()
}
