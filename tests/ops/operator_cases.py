"""For each operator: its types, how to draw a call, and NumPy's, PyTorch's or Python's result.

An oracle takes the call's arguments by name, with floats in float64 and 4-bit integers in int8.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F

from jaxref.tensors.dtypes import ELEMENT_TYPES

ALL = ELEMENT_TYPES
FLOATS = tuple(dtype for dtype in ALL if "float" in dtype.name)
INTEGERS = tuple(dtype for dtype in ALL if "int" in dtype.name)
BOOL, INT32, INT64, F32, F64 = map(np.dtype, ("bool", "int32", "int64", "float32", "float64"))
NUMBERS, BITS = FLOATS + INTEGERS, (BOOL, *INTEGERS)
ROUNDERS = {
    "half_even": round,
    "half_away": lambda x: int(math.copysign(1, x)) * math.floor(abs(x) + Fraction(1, 2)),
    "half_up": lambda x: math.floor(x + Fraction(1, 2)),
    "half_down": lambda x: math.ceil(x - Fraction(1, 2)),
    "toward_zero": math.trunc,
    "down": math.floor,
    "up": math.ceil,
}
NAN_MODES = ("propagate", "ignore")


def select_types(names):
    return tuple(dtype for dtype in ALL if dtype.name in names.split())


def get_limits(dtype):
    if dtype == BOOL:
        return 0, 1
    info = ml_dtypes.iinfo(dtype)
    return int(info.min), int(info.max)


def get_width(dtype):
    return ml_dtypes.iinfo(dtype).bits


class Sampler:
    """Draws the operands and attributes of one call whose main operand has type ``dtype``."""

    def __init__(self, rng, dtype):
        self.rng, self.dtype, self.is_float = rng, dtype, dtype in FLOATS
        # XLA changes kernels at 4096 elements.
        self.shape = self.choose_option((3, 5, 7), (3, 5, 7), (3, 5, 7), (4, 33, 32))
        self.has_subnormals = dtype.name in ("float32", "bfloat16") and self.choose_option(
            False, True
        )

    def choose_option(self, *options):
        return options[self.rng.integers(len(options))]

    def draw_flag(self):
        return self.choose_option(False, True)

    def draw_normal(self, *shape, dtype=None):
        """Return moderate finite values."""
        dtype = self.dtype if dtype is None else dtype
        if dtype in FLOATS:
            return (2 * self.rng.standard_normal(shape or self.shape)).astype(dtype)
        return self.draw_integers(-100, 100, *shape, dtype=dtype)

    def draw_positive(self, *shape):
        return self.rng.uniform(0.5, 2, shape or self.shape).astype(self.dtype)

    def draw_integers(self, low, high, *shape, dtype=None):
        dtype = self.dtype if dtype is None else dtype
        lowest, highest = get_limits(dtype) if dtype not in FLOATS else (low, high)
        limits = max(low, lowest), min(high, highest)
        return self.rng.integers(*limits, shape or self.shape, endpoint=True).astype(dtype)

    def draw_edge_values(self, *shape, dtype=None):
        """Return values from the whole range of the type, with its special ones among them."""
        dtype = self.dtype if dtype is None else dtype
        if dtype in FLOATS:
            values = self.draw_normal(*shape, dtype=dtype)
            special = [0.0, -0.0, 0.1, 0.5, 1, -1, 2.5, np.inf, -np.inf, np.nan]
            special = np.array(special + [3e-39, -1e-40] * self.has_subnormals).astype(dtype)
        else:
            low, high = get_limits(dtype)
            wide = np.uint64 if high >= 2**63 else np.int64
            values = self.rng.integers(low, high, shape or self.shape, wide, endpoint=True)
            values = (values >> self.rng.integers(0, high.bit_length(), values.shape, wide)).astype(
                dtype
            )
            special = np.array([low, high, 0, 1, max(low, -1)], wide).astype(dtype)
        count = min(2 * len(special), values.size // 3)
        indices = self.rng.choice(values.size, count, replace=False)
        values.reshape(-1)[indices] = np.resize(special, count)
        return values

    def draw_scalar(self):
        """Return a Python number that the type accepts, and that narrow floats must round."""
        if self.is_float:
            return self.choose_option(0.1, -0.7, 3, 1 / 3)
        return True if self.dtype == BOOL else self.choose_option(1, 3, get_limits(self.dtype)[1])

    def draw_operand(self):
        """Return a tensor, a tensor that broadcasts, or a Python number."""
        return self.choose_option(
            self.draw_edge_values, lambda: self.draw_edge_values(self.shape[-1]), self.draw_scalar
        )()

    def draw_indices(self, extent, *shape):
        return self.draw_integers(-extent, extent - 1, *shape, dtype=self.choose_option(*INTEGERS))

    def draw_axes(self):
        return self.choose_option(None, 1, -1, (0, 2))


@dataclass(frozen=True)
class Case:
    dtypes: tuple
    draw: Callable
    oracle: Callable
    exact: bool = False
    """Whether a float result must equal the oracle's, rounded once."""
    result_type: Callable = lambda dtype, arguments: np.dtype(arguments.get("dtype") or dtype)
    rounds_scalars: tuple = ()
    """The operands in which a Python number takes the tensor's type."""


CASES = {}


def add_case(name, *fields, **options):
    CASES[name] = Case(*fields, **options)


def make_torch_oracle(function):
    """Make an oracle from a function of PyTorch tensors."""

    def convert(x):
        return torch.tensor(x) if isinstance(x, np.ndarray) else x

    return lambda **arguments: function(**{k: convert(x) for k, x in arguments.items()}).numpy()


def map_exactly(function, *arrays):
    """Apply a function to Python numbers, element by element."""
    return np.frompyfunc(function, len(arrays), 1)(*(np.asarray(x).astype(object) for x in arrays))


def clip_to(values, dtype):
    low, high = get_limits(np.dtype(dtype))
    return map_exactly(lambda x: min(max(x, low), high), values)


def round_to_grid(value, precision, min_exponent, rounding="half_even"):
    """Round one number to ``precision`` fraction bits, in exact arithmetic."""
    if not math.isfinite(value) or not value:
        return float(value)
    exponent = abs(value).bit_length() if isinstance(value, int) else math.frexp(value)[1]
    gap = Fraction(2) ** (max(exponent - 1, min_exponent) - precision)
    return float(ROUNDERS[rounding](Fraction(value) / gap) * gap)


def round_to_type(values, dtype, rounding="half_even"):
    info = ml_dtypes.finfo(dtype)
    rounded = map_exactly(lambda x: round_to_grid(x, info.nmant, info.minexp, rounding), values)
    rounded, values = np.asarray(rounded, float), np.asarray(values, float)
    low = -float(info.max) if rounding in ("toward_zero", "up") else -np.inf
    high = float(info.max) if rounding in ("toward_zero", "down") else np.inf
    return np.where(np.isfinite(values), np.clip(rounded, low, high), rounded).astype(dtype)


def round_numbers(values, rounding):
    return map_exactly(lambda x: ROUNDERS[rounding](Fraction(x)) if math.isfinite(x) else x, values)


# Elementwise operators


def draw_unary(s):
    return {"x": s.draw_edge_values()}


def draw_binary(s):
    return dict(
        zip(s.choose_option("ab", "ba"), (s.draw_edge_values(), s.draw_operand()), strict=True)
    )


def draw_division(s):
    divisor = s.draw_operand()
    if not s.is_float and np.ndim(divisor):
        divisor[divisor == 0] = 1
    return {"a": s.draw_edge_values(), "b": divisor}


for name, function in {
    **{name: getattr(torch, name) for name in "acos acosh asin asinh atan atanh cos cosh".split()},
    **{name: getattr(torch, name) for name in "erf exp expm1 log log1p reciprocal rsqrt".split()},
    **{name: getattr(torch, name) for name in "sigmoid sin sinh sqrt tan tanh".split()},
    "hard_swish": F.hardswish,
    "mish": F.mish,
    "silu": F.silu,
}.items():
    add_case(name, FLOATS, draw_unary, make_torch_oracle(lambda x, function=function: function(x)))

add_case(
    "elu",
    FLOATS,
    lambda s: {"x": s.draw_edge_values(), "alpha": s.choose_option(1.0, 0.3)},
    make_torch_oracle(lambda x, alpha: F.elu(x, alpha)),
)
add_case(
    "gelu",
    FLOATS,
    lambda s: {"x": s.draw_normal(), "form": s.choose_option("erf", "tanh")},
    make_torch_oracle(lambda x, form: F.gelu(x, approximate="tanh" if form == "tanh" else "none")),
)
add_case(
    "softplus",
    FLOATS,
    lambda s: {"x": s.draw_edge_values(), "beta": s.choose_option(1.0, 2.5, -1.0)},
    lambda x, beta: np.logaddexp(0, beta * x) / beta,
)
add_case(
    "hard_sigmoid",
    FLOATS,
    lambda s: {
        "x": s.draw_edge_values(),
        "alpha": s.choose_option(0.2, 1 / 6),
        "beta": s.choose_option(0.5, 0.3),
    },
    lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
)
add_case(
    "leaky_relu",
    ALL,
    lambda s: {"x": s.draw_edge_values(), "slope": s.draw_operand()},
    lambda x, slope: np.where(x > 0, x, x * slope),
)
for name, dtypes, function in [
    ("relu", ALL, lambda x: np.maximum(x, np.zeros_like(x))),
    ("negate", NUMBERS, np.negative),
    ("absolute", ALL, np.abs),
    ("sign", NUMBERS, np.sign),
    ("bitwise_not", BITS, np.invert),
    ("identity", ALL, np.copy),
]:
    add_case(name, dtypes, draw_unary, lambda x, function=function: function(x), exact=True)
add_case(
    "round_whole",
    FLOATS,
    lambda s: {"x": s.draw_edge_values(), "rounding": s.choose_option(*ROUNDERS)},
    lambda x, rounding: round_numbers(x, rounding),
    exact=True,
)
add_case(
    "round_fraction",
    FLOATS,
    lambda s: {
        "x": s.draw_edge_values(),
        "bits": s.choose_option(1, 7, 10),
        "rounding": s.choose_option(*ROUNDERS),
    },
    lambda x, bits, rounding: map_exactly(lambda x: round_to_grid(x, bits, -126, rounding), x),
    exact=True,
)


def add_binary_case(name, dtypes, oracle, draw=draw_binary, **options):
    add_case(name, dtypes, draw, oracle, **{"exact": True, **options}, rounds_scalars=("a", "b"))


def divide(a, b):
    if a.dtype == F64:
        return a / b
    return map_exactly(lambda a, b: math.trunc(Fraction(a, b)), a, b)


def draw_power(s):
    if s.is_float:
        return {"a": s.draw_edge_values(), "b": s.choose_option(s.draw_normal(), 2, 0.1, -1.0)}
    exponents = s.draw_edge_values()
    exponents[exponents < 0] = min(64, get_limits(s.dtype)[1])
    return {"a": s.draw_edge_values(), "b": s.choose_option(exponents, s.draw_scalar())}


for name, dtypes, function in [
    ("add", ALL, np.add),
    ("subtract", NUMBERS, np.subtract),
    ("multiply", ALL, np.multiply),
    ("bitwise_and", BITS, np.bitwise_and),
    ("bitwise_or", BITS, np.bitwise_or),
    ("bitwise_xor", BITS, np.bitwise_xor),
]:
    add_binary_case(name, dtypes, lambda a, b, function=function: function(a, b))
for name in ("equal", "greater", "greater_equal"):
    add_binary_case(
        name, ALL, lambda a, b, name=name: getattr(np, name)(a, b), result_type=lambda *_: BOOL
    )
for name, functions in {"maximum": (np.maximum, np.fmax), "minimum": (np.minimum, np.fmin)}.items():
    add_binary_case(
        name,
        ALL,
        lambda a, b, nan, functions=functions: functions[nan == "ignore"](a, b),
        lambda s: {**draw_binary(s), "nan": s.choose_option(*NAN_MODES)},
    )
add_binary_case("divide", NUMBERS, divide, draw_division)
add_binary_case("power", NUMBERS, lambda a, b: np.power(a, b), draw_power, exact=False)
add_binary_case(
    "remainder",
    NUMBERS,
    lambda a, b, floored: (np.remainder if floored else np.fmod)(a, b),
    lambda s: {**draw_division(s), "floored": s.draw_flag()},
)
add_binary_case(
    "select",
    ALL,
    lambda condition, a, b: np.where(condition, a, b),
    lambda s: {"condition": s.draw_edge_values(dtype=BOOL), **draw_binary(s)},
)


def clamp(x, low, high, nan):
    return np.fmin(np.fmax(x, low), high) if nan == "ignore" else np.clip(x, low, high)


add_case(
    "clamp",
    ALL,
    lambda s: {
        "x": s.draw_edge_values(),
        "low": s.draw_operand(),
        "high": s.draw_operand(),
        "nan": s.choose_option(*NAN_MODES),
    },
    clamp,
    exact=True,
    rounds_scalars=("low", "high"),
)


def add_shift_case(name, shift, **attributes):
    """``shift`` takes Python integers: the value, the count and the width."""

    def draw(s):
        count = s.choose_option(
            s.draw_integers(-2, 70, dtype=s.choose_option(*INTEGERS)), s.draw_integers(0, 7), 3
        )
        return {
            "x": s.draw_edge_values(),
            "count": count,
            **{k: s.choose_option(*x) for k, x in attributes.items()},
        }

    def oracle(x, count, width, **options):
        return map_exactly(lambda x, n: shift(x, n if n >= 0 else 99, width, **options), x, count)

    add_case(name, INTEGERS, draw, oracle)


add_shift_case("shift_left", lambda x, count, width: x << count)
add_shift_case("shift_right_logical", lambda x, count, width: x % 2**width >> count)
add_shift_case(
    "shift_right",
    lambda x, count, width, nearest: (x + nearest * (1 << count >> 1)) >> count,
    nearest=(False, True),
)
add_case(
    "count_leading_zeros",
    INTEGERS,
    draw_unary,
    lambda x, width: map_exactly(lambda x: width - (x % 2**width).bit_length(), x),
)

# Conversions


def cast(x, dtype, rounding):
    if dtype in FLOATS:
        return round_to_type(x.astype(int) if x.dtype == BOOL else x, dtype, rounding)
    if dtype == BOOL or x.dtype != F64:
        return x != 0 if dtype == BOOL else x
    return clip_to(round_numbers(np.where(np.isnan(x), 0, x), rounding), dtype)


def draw_quantization(s, scale_type, zero_point_type):
    """Return a scale and a zero point for the tensor, for an axis, or for groups along it."""
    axis, group = s.choose_option((None, None), (1, None), (-1, 4))
    shape = (*s.shape[:2], -(-s.shape[2] // 4)) if group else s.shape[1:2]
    scale = (2.0 ** s.rng.integers(-4, 1, shape)).astype(scale_type)
    zero_point = s.draw_integers(-3, 5, *shape, dtype=zero_point_type)
    if axis is None:
        scale, zero_point = 0.125, 3
    zero_point = 0 if zero_point_type in FLOATS else zero_point
    return {"scale": scale, "zero_point": zero_point, "axis": axis, "group": group}


def expand_parameter(values, x, axis, group):
    if not np.ndim(values):
        return values
    return np.repeat(values, group, axis)[..., : x.shape[-1]] if group else values[:, None]


def draw_quantize(s):
    target = s.choose_option(*INTEGERS, *select_types("float8_e4m3fn float8_e5m2"))
    types = s.choose_option(
        {"dtype": target}, {"dtype": F64 if target.itemsize > 2 else F32, "codes": target}
    )
    return {
        "x": s.draw_normal(),
        **draw_quantization(s, s.dtype, target),
        **types,
        "rounding": s.choose_option(*ROUNDERS),
        "zero_point_first": s.draw_flag() and s.dtype.itemsize != 4,
        "saturating": s.draw_flag(),
        "quantized_range": None if target in FLOATS else s.choose_option(None, (0, 5)),
        "gradient_mask": s.choose_option("before_rounding", "after_rounding"),
    }


def quantize(x, scale, zero_point, axis, group, dtype, rounding, codes=None, **options):
    scale, zero_point = (expand_parameter(each, x, axis, group) for each in (scale, zero_point))
    steps, target = x / scale, dtype if codes is None else codes
    if target in FLOATS:
        limit = float(ml_dtypes.finfo(target).max) if options["saturating"] else np.inf
        return round_to_type(np.clip(steps, -limit, limit), target, rounding).astype(F64)
    if options.get("zero_point_first"):
        rounded = round_numbers(steps + zero_point, rounding)
    else:
        rounded = map_exactly(operator.add, round_numbers(steps, rounding), zero_point)
    low, high = options.get("quantized_range") or get_limits(np.dtype(target))
    return map_exactly(lambda x: min(max(x, low), high), rounded)


def dequantize(x, scale, zero_point, axis, group, **_):
    scale, zero_point = (expand_parameter(each, x, axis, group) for each in (scale, zero_point))
    return map_exactly(lambda x, zero, scale: (x - zero) * scale, x, zero_point, scale)


add_case(
    "cast",
    ALL,
    lambda s: {
        "x": s.draw_edge_values(),
        "dtype": s.choose_option(*ALL, *FLOATS),
        "rounding": s.choose_option(*ROUNDERS),
    },
    cast,
    exact=True,
)
add_case(
    "straight_through",
    FLOATS,
    lambda s: {"x": s.draw_edge_values(), "surrogate": s.draw_edge_values()},
    lambda x, surrogate: x,
    exact=True,
)
add_case(
    "allow_rounding",
    FLOATS,
    lambda s: {"x": s.draw_edge_values(), "to": s.choose_option("bfloat16", "float16")},
    lambda x, to: x,
    exact=True,
)
add_case("quantize", FLOATS, draw_quantize, quantize, exact=True)
add_case(
    "dequantize",
    ALL,
    lambda s: {
        "x": s.draw_edge_values(),
        **draw_quantization(s, F32, s.dtype),
        "dtype": s.choose_option(*select_types("bfloat16 float32 float64")),
    },
    dequantize,
)
add_case(
    "fake_quantize",
    FLOATS,
    lambda s: {
        "x": s.draw_normal(),
        **draw_quantization(s, s.dtype, np.dtype("int8")),
        "dtype": s.choose_option(*select_types("int4 int8 uint8 int16")),
        "rounding": s.choose_option(*ROUNDERS),
        "quantized_range": s.choose_option(None, (0, 5)),
        "gradient_mask": s.choose_option("before_rounding", "after_rounding"),
    },
    lambda x, **arguments: dequantize(quantize(x, **arguments), **arguments),
    result_type=lambda dtype, _: dtype,
)


def draw_rescale(s):
    axis = s.choose_option(-1, 1)
    multiplier = s.draw_integers(2**20, 2**31 - 1, s.shape[axis], dtype=INT32) * s.choose_option(
        1, -1
    )
    rounding = s.choose_option("single", "double", "float32", *ROUNDERS)
    return {
        "x": s.draw_normal() if rounding == "float32" else s.draw_edge_values(),
        "multiplier": s.choose_option(multiplier, 2**30),
        "shift": s.draw_integers(
            24 if rounding == "float32" else 0, 62, s.shape[axis], dtype=INT32
        ),
        "x_zero_point": s.choose_option(0, -100, 7),
        "y_zero_point": s.choose_option(0, 5),
        "dtype": s.choose_option(*select_types("int4 int8 uint8 int16 int32 uint32 int64"), INT64),
        "rounding": rounding,
        "axis": axis,
    }


def rescale(x, multiplier, shift, x_zero_point, y_zero_point, dtype, rounding, axis):
    def scale(value, multiplier, shift):
        value -= x_zero_point
        if rounding == "float32":
            return round(float(np.float32(value) * np.float32(multiplier / 2**shift)))
        if rounding not in ("single", "double"):
            return ROUNDERS[rounding](Fraction(value * multiplier, 2**shift))
        # apply_scale_32 of the TOSA specification.
        rounding_offset = (rounding == "double" and shift > 31) * (
            2**30 if value >= 0 else -(2**30)
        )
        return (value * multiplier + (1 << shift >> 1) + rounding_offset) >> shift

    factors = (np.reshape(each, (-1, 1) if axis == 1 else -1) for each in (multiplier, shift))
    return clip_to(map_exactly(scale, x, *factors) + y_zero_point, dtype)


def lookup(x, table):
    offset = x.astype(int) - np.iinfo(x.dtype).min
    if x.itemsize == 1:
        return table[offset]
    return np.interp(offset, np.arange(513) * 128, table * 128.0).astype(int)


add_case("rescale", tuple(x for x in INTEGERS if x != np.uint64), draw_rescale, rescale)
add_case(
    "multiply_shift",
    INTEGERS,
    lambda s: {
        **{name: s.draw_integers(-(2**31), 2**31 - 1) for name in "ab"},
        "shift": s.draw_integers(0, 63, dtype=INT32),
    },
    lambda a, b, shift: map_exactly(lambda a, b, n: (a * b + (1 << n >> 1)) >> n, a, b, shift),
    result_type=lambda *_: INT32,
)
add_case(
    "lookup",
    select_types("int8 uint8 int16"),
    lambda s: {
        "x": s.draw_edge_values(),
        "table": s.draw_edge_values(513 if s.dtype.itemsize == 2 else 256),
    },
    lookup,
    result_type=lambda dtype, _: INT32 if dtype.itemsize == 2 else dtype,
)

# Moving elements


def add_movement_case(name, oracle, **options):
    def draw(s):
        choices = {
            key: s.choose_option(*(x(s) if callable(x) else x)) for key, x in options.items()
        }
        return {"x": s.draw_edge_values(), **choices}

    add_case(name, ALL, draw, oracle, exact=True)


add_movement_case("reshape", lambda x, shape: x.reshape(shape), shape=[(-1,), (1, -1, 3)])
add_movement_case("transpose", lambda x, order: x.transpose(order), order=[None, (1, -1, 0)])
add_movement_case("tile", lambda x, multiples: np.tile(x, multiples), multiples=[(2,), (2, 1, 3)])
add_movement_case("reverse", lambda x, axis: np.flip(x, axis), axis=[None, -1, (0, 2)])
add_movement_case(
    "broadcast_to", lambda x, shape: np.broadcast_to(x, shape), shape=lambda s: [(2, *s.shape)]
)
add_movement_case(
    "convert_layout",
    lambda x, source, target, extents: (
        x.swapaxes(1, 2)
        if target == "NCX"
        else np.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % 3)])
        .reshape(*x.shape[:2], -1, 3)
        .swapaxes(1, 2)
    ),
    source=["NXC"],
    target=["NCX", "nCw3c"],
    extents=[None],
)
add_case(
    "convert_dense_weights",
    ALL,
    lambda s: {
        "w": s.draw_edge_values(4, 30),
        "shape": (1, 2, 3, 5),
        "source": "NCX",
        "target": "NXC",
        "weights_format": "OI",
    },
    lambda w, **_: w.reshape(4, 2, 15).swapaxes(1, 2).reshape(4, 30),
    exact=True,
)
add_movement_case(
    "strided_slice",
    lambda x, starts, stops, steps: x[tuple(map(slice, starts, stops, steps or (1, 1, 1)))],
    starts=[(0, 1, 2)],
    stops=[(3, 5, 6)],
    steps=[None, (2, 1, 3)],
)
add_movement_case(
    "positions",
    lambda x, start, axis, dtype: start + np.indices(x.shape)[axis],
    start=[0, 3],
    axis=[0, -1],
    dtype=select_types("int8 uint16 int64 float16"),
)
add_case(
    "concatenate",
    ALL,
    lambda s: {
        "tensors": [s.draw_edge_values(), s.draw_edge_values()],
        "axis": s.choose_option(0, -1),
    },
    lambda tensors, axis: np.concatenate(tensors, axis),
    exact=True,
)


def draw_pad(s):
    mode = s.choose_option("constant", "constant", "edge", "reflect", "wrap")
    fill = s.choose_option(s.draw_scalar(), s.draw_edge_values(1)) if mode == "constant" else 0
    return {
        "x": s.draw_edge_values(),
        "fill": fill,
        "padding": [(0, 1), (2, 0), (9, 3)],
        "mode": mode,
    }


def pad(x, fill, padding, mode):
    options = {"constant_values": np.asarray(fill, x.dtype)} if mode == "constant" else {}
    return np.pad(x, padding, mode, **options)


def gather(x, indices, axis, batch_axes):
    if not batch_axes:
        return np.take(x, indices.astype(int), axis)
    return np.stack([np.take(*pair, -1) for pair in zip(x, indices.astype(int), strict=True)])


def draw_scatter(s, **attributes):
    """Draw indices that broadcast and do not repeat, along an axis too long for int8."""
    indices = np.unique(s.draw_indices(100, 9))
    indices = indices[np.unique(indices.astype(int) % 300, return_index=True)[1]]
    updates = s.choose_option(s.draw_edge_values(3, len(indices)), s.draw_scalar())
    arguments = {"x": s.draw_edge_values(3, 300), "indices": indices[None], "updates": updates}
    return {**arguments, "axis": s.choose_option(1, -1), **attributes}


def scatter(x, indices, updates, axis, reduction=None):
    combine = {"add": np.add, "multiply": np.multiply, "max": np.maximum, "min": np.minimum}
    result, indices = x.copy(), indices.astype(int)
    if reduction is not None:
        updates = combine[reduction](np.take_along_axis(x, indices, axis), updates)
    np.put_along_axis(result, indices, updates, axis)
    return result


add_case("pad", ALL, draw_pad, pad, exact=True, rounds_scalars=("fill",))
add_case(
    "gather",
    ALL,
    lambda s: {
        "x": s.draw_edge_values(3, 300),
        "indices": s.draw_indices(300, 3, 4),
        "axis": s.choose_option(1, -1),
        "batch_axes": s.choose_option(0, 1),
    },
    gather,
    exact=True,
)
add_case(
    "gather_elements",
    ALL,
    lambda s: {
        "x": s.draw_edge_values(300, 3),
        "indices": s.draw_indices(300, 5, s.choose_option(1, 3)),
        "axis": 0,
    },
    lambda x, indices, axis: np.take_along_axis(x, indices.astype(int), axis),
    exact=True,
)
add_case("scatter_elements", ALL, draw_scatter, scatter, exact=True, rounds_scalars=("updates",))
add_case(
    "scatter_reduce",
    ALL,
    lambda s: draw_scatter(s, reduction=s.choose_option("add", "multiply", "max", "min")),
    scatter,
    rounds_scalars=("updates",),
)

# Reductions and orders


def get_sum_type(dtype, arguments):
    if dtype in FLOATS:
        return dtype
    if arguments.get("accumulator") is not None:
        return arguments["accumulator"]
    if dtype.name in ("uint32", "uint64"):
        return dtype
    return INT64 if dtype.itemsize in (2, 8) else INT32


def draw_reduction(s, values, **attributes):
    return {"x": values, "axis": s.draw_axes(), "keepdims": s.draw_flag(), **attributes}


def draw_sum(s):
    accumulator = s.choose_option(None, F64 if s.is_float else INT64)
    x = (
        s.draw_normal(3, 5, 7)
        if s.dtype.itemsize == 1
        else s.draw_normal()
        if s.is_float
        else s.draw_edge_values()
    )
    return draw_reduction(s, x, accumulator=accumulator)


def find_extreme_index(x, axis, keepdims, nan, last, dtype, sign):
    def find_in_row(row):
        numbers = [index for index, value in enumerate(row) if value == value]
        missing = [index for index, value in enumerate(row) if value != value]
        best = max((sign * row[index] for index in numbers), default=None)
        candidates = [index for index in numbers if sign * row[index] == best]
        return (missing if missing and (nan == "propagate" or not numbers) else candidates)[-last]

    result = np.apply_along_axis(lambda row: find_in_row(row.tolist()), axis, x)
    return np.expand_dims(result, axis) if keepdims else result


def argsort(x, axis, descending, dtype):
    def sort_row(row):
        keys = [(value != value, 0 if value != value else value) for value in row.tolist()]
        return sorted(range(len(row)), key=keys.__getitem__, reverse=descending)

    return np.apply_along_axis(sort_row, axis, x)


add_case(
    "reduce_sum",
    ALL,
    draw_sum,
    lambda x, axis, keepdims, accumulator: x.sum(axis, keepdims=keepdims),
    result_type=get_sum_type,
)
add_case(
    "reduce_mean",
    FLOATS,
    draw_sum,
    lambda x, axis, keepdims, accumulator: x.mean(axis, keepdims=keepdims),
)
add_case(
    "reduce_product",
    ALL,
    lambda s: draw_reduction(s, s.draw_positive(3, 2, 4) if s.is_float else s.draw_edge_values()),
    lambda x, axis, keepdims: x.prod(axis, keepdims=keepdims),
)
for name, functions in {
    "reduce_max": (np.maximum, np.fmax),
    "reduce_min": (np.minimum, np.fmin),
}.items():
    add_case(
        name,
        ALL,
        lambda s: draw_reduction(s, s.draw_edge_values(), nan=s.choose_option(*NAN_MODES)),
        lambda x, nan, functions=functions, **over: functions[nan == "ignore"].reduce(x, **over),
        exact=True,
    )
INDEX_TYPES = select_types("int8 uint8 int32 int64")
for name, sign in (("argmax", 1), ("argmin", -1)):
    add_case(
        name,
        ALL,
        lambda s: {
            "x": s.draw_edge_values(),
            "axis": s.choose_option(0, 1, -1),
            "keepdims": s.draw_flag(),
            "nan": s.choose_option(*NAN_MODES),
            "last": s.draw_flag(),
            "dtype": s.choose_option(*INDEX_TYPES),
        },
        lambda sign=sign, **arguments: find_extreme_index(**arguments, sign=sign),
    )
add_case(
    "argsort",
    ALL,
    lambda s: {
        "x": s.draw_edge_values(),
        "axis": s.choose_option(0, -1),
        "descending": s.draw_flag(),
        "dtype": s.choose_option(*INDEX_TYPES),
    },
    argsort,
)
add_case(
    "top_k",
    ALL,
    lambda s: {
        "x": s.draw_edge_values(),
        "k": s.choose_option(1, 3),
        "axis": s.choose_option(0, -1),
        "largest": s.draw_flag(),
        "sorted": s.draw_flag(),
        "index_dtype": s.choose_option(*INDEX_TYPES),
    },
    lambda x, k, axis, largest, sorted, index_dtype: np.take_along_axis(
        x, argsort(x, axis, largest, index_dtype).take(range(k), axis), axis
    ),
    exact=True,
)
for name in ("cumulative_sum", "running_sum"):
    add_case(
        name,
        NUMBERS,
        lambda s: {
            "x": s.draw_normal() if s.is_float else s.draw_edge_values(),
            "axis": s.choose_option(0, -1),
        },
        lambda x, axis: np.cumsum(x, axis),
    )

# Softmax and normalization


def draw_softmax(s):
    x = s.draw_normal(3, 5, 7) if s.dtype.itemsize == 1 else s.draw_normal()
    return {"x": x, "axis": s.draw_axes(), "dtype": s.choose_option(None, F32, F64)}


def draw_masked_softmax(s):
    arguments = {**draw_softmax(s), "masked_as_zero": s.draw_flag()}
    if s.is_float and s.dtype.name != "float8_e4m3fn":
        arguments["x"][0, 0] = -np.inf
    return arguments


def softmax(x, axis, masked_as_zero, dtype):
    result = np.exp(x) / np.exp(x).sum(axis, keepdims=True)
    return np.nan_to_num(result) if masked_as_zero else result


def normalize(x, gamma, beta, mean, variance, axis, epsilon, center, **_):
    if mean is None:
        mean = x.mean(axis, keepdim=True) * center
    if variance is None:
        variance = ((x - mean) ** 2).mean(axis, keepdim=True)
    return gamma * (x - mean) / (variance + epsilon).sqrt() + beta


def draw_normalize(s, is_given):
    extent = s.shape[-1]
    return {
        "x": s.draw_normal(),
        "gamma": s.draw_normal(extent),
        "beta": s.draw_normal(extent),
        "mean": s.draw_normal(extent) if is_given else None,
        "variance": s.draw_positive(extent) if is_given else None,
        "axis": s.choose_option(-1, (1, 2)),
        "epsilon": s.choose_option(1e-5, 0.1),
        "center": s.draw_flag(),
    }


def draw_channel_norm(s, **attributes):
    data_format = s.choose_option("NXC", "NCX")
    x = s.draw_normal(3, 5, 6) if data_format == "NXC" else s.draw_normal(3, 6, 5)
    arguments = {
        "x": x,
        "gamma": s.draw_normal(6),
        "beta": s.draw_normal(6),
        "data_format": data_format,
    }
    return {**arguments, "epsilon": s.choose_option(1e-5, 0.1), **attributes}


def make_channels_first_oracle(function):
    """Make an oracle from a PyTorch function of NCX data."""

    def apply(x, data_format, **arguments):
        if data_format == "NCX":
            return function(x, **arguments)
        return function(x.movedim(-1, 1), **arguments).movedim(1, -1)

    return make_torch_oracle(apply)


add_case("softmax", FLOATS, draw_masked_softmax, softmax)
add_case(
    "log_softmax",
    FLOATS,
    draw_softmax,
    lambda x, axis, dtype: x - np.log(np.exp(x).sum(axis, keepdims=True)),
)
add_case(
    "normalize", FLOATS, lambda s: draw_normalize(s, s.draw_flag()), make_torch_oracle(normalize)
)
add_case(
    "layer_norm",
    FLOATS,
    lambda s: {
        "x": s.draw_normal(),
        **{name: s.draw_normal(*s.shape[1:]) for name in ("gamma", "beta")},
        "axis": (1, 2),
        "epsilon": 0.1,
    },
    make_torch_oracle(
        lambda x, gamma, beta, axis, epsilon: F.layer_norm(x, x.shape[1:], gamma, beta, epsilon)
    ),
)
add_case(
    "rms_norm",
    FLOATS,
    lambda s: {
        "x": s.draw_normal(),
        "gamma": s.draw_normal(s.shape[-1]),
        "axis": -1,
        "epsilon": 0.1,
    },
    make_torch_oracle(lambda x, gamma, axis, epsilon: F.rms_norm(x, x.shape[-1:], gamma, epsilon)),
)
add_case(
    "batch_norm",
    FLOATS,
    lambda s: draw_channel_norm(
        s, **s.choose_option({}, {"mean": s.draw_normal(6), "variance": s.draw_positive(6)})
    ),
    make_channels_first_oracle(
        lambda x, gamma, beta, epsilon, mean=None, variance=None: F.batch_norm(
            x, mean, variance, gamma, beta, mean is None, eps=epsilon
        )
    ),
)
add_case(
    "fold_batch_norm",
    FLOATS,
    lambda s: {
        "w": s.draw_normal(6, 4, 3),
        **{name: s.draw_normal(6) for name in ("bias", "gamma", "beta", "mean")},
        "variance": s.draw_positive(6),
        "epsilon": 0.1,
        "weights_format": "OIX",
        "transposed_groups": 1,
    },
    lambda w, gamma, variance, epsilon, **_: (
        w * (gamma / np.sqrt(variance + epsilon))[:, None, None]
    ),
)
add_case(
    "group_norm",
    FLOATS,
    lambda s: draw_channel_norm(s, groups=s.choose_option(1, 3, 6)),
    make_channels_first_oracle(
        lambda x, gamma, beta, epsilon, groups: F.group_norm(x, groups, gamma, beta, epsilon)
    ),
)

# Products and windows


def get_product_type(dtype, arguments):
    if dtype in FLOATS:
        return np.dtype(arguments["dtype"] or dtype)
    return arguments["accumulator"] or (INT64 if dtype.itemsize in (2, 8) else INT32)


def draw_product(s, names, shapes, channel_count):
    """Draw the factors, bias, zero points and types that matmul and convolution share."""
    arguments = {name: s.draw_normal(*shape) for name, shape in zip(names, shapes, strict=True)}
    arguments["bias"] = s.choose_option(
        None, s.draw_normal(channel_count, dtype=None if s.is_float else INT32)
    )
    is_quantized = s.dtype in INTEGERS
    arguments[f"{names[0]}_zero_point"] = s.choose_option(0, 3) * is_quantized
    arguments[f"{names[1]}_zero_point"] = (
        s.draw_integers(0, 5, channel_count) if is_quantized else 0
    )
    arguments["accumulator"] = s.choose_option(None, F64 if s.is_float else INT64)
    return {**arguments, "dtype": s.choose_option(None, F32) if s.is_float else None}


def draw_matmul(s):
    transposes = {"transpose_a": s.draw_flag(), "transpose_b": s.draw_flag()}
    shapes = (2, 9, 4) if transposes["transpose_a"] else (2, 4, 9), (9, 5)
    shapes = shapes[0], shapes[1][:: -1 if transposes["transpose_b"] else 1]
    return {**draw_product(s, "ab", shapes, 5), **transposes, "hardware": None}


def matmul(a, b, bias, a_zero_point, b_zero_point, transpose_a, transpose_b, **_):
    a, b = a.swapaxes(-1, -2) if transpose_a else a, b.T if transpose_b else b
    product = (a.astype(float) - a_zero_point) @ (b.astype(float) - b_zero_point)
    return product + (0 if bias is None else bias)


def draw_fully_connected(s):
    layout = s.choose_option("IO", "OI")
    shapes = (4, 9), (9, 5) if layout == "IO" else (5, 9)
    return {**draw_product(s, "xw", shapes, 5), "weights_format": layout}


def draw_convolution(s, is_transposed):
    groups, data_format = s.choose_option(1, 2), s.choose_option("NXC", "NCX")
    x_shape = (2, 4, 7, 6) if data_format == "NCX" else (2, 7, 6, 4)
    w_shape = (4, 6 // groups, 3, 2) if is_transposed else (6, 4 // groups, 3, 2)
    arguments = draw_product(s, "xw", (x_shape, w_shape), 6)
    if is_transposed:
        arguments |= {
            "w_zero_point": 2 * (s.dtype in INTEGERS),
            "output_padding": s.choose_option(0, (1, 0)),
        }
    return {
        **arguments,
        "strides": s.choose_option(2, (2, 1)),
        "padding": s.choose_option(0, (1, 0)),
        "dilations": s.choose_option(1, (1, 2)),
        "groups": groups,
        "data_format": data_format,
        "weights_format": "IOX" if is_transposed else "OIX",
        "hardware": None,
    }


@make_channels_first_oracle
def convolve(x, w, bias, x_zero_point, w_zero_point, strides, padding, dilations, groups, **rest):
    w = w.double() - torch.as_tensor(w_zero_point).double().reshape(-1, 1, 1, 1)
    operands = x.double() - x_zero_point, w, None if bias is None else bias.double()
    if "output_padding" in rest:
        return F.conv_transpose2d(
            *operands, strides, padding, rest["output_padding"], groups, dilations
        )
    return F.conv2d(*operands, strides, padding, dilations, groups)


def sums_fit(x, w, bits, strides, padding, dilations, spread, groups, data_format):
    spaced = np.zeros((len(x), (x.shape[1] - 1) * spread + 1, x.shape[2]), int)
    spaced[:, ::spread] = x
    spaced = np.pad(spaced, [(0, 0), (padding, padding), (0, 0)])
    starts = range(0, spaced.shape[1] - (len(w) - 1) * dilations, strides)
    result = np.zeros((len(x), len(starts), w.shape[-1]), bool)
    for sample, position, output in np.ndindex(result.shape):
        taps = spaced[sample, starts[position] :: dilations][: len(w)]
        taps = np.split(taps, groups, -1)[output * groups // w.shape[-1]]
        sums = np.cumsum(taps * w[..., output].astype(int))
        result[sample, position, output] = (
            -(2 ** (bits - 1)) <= sums.min() <= sums.max() < 2 ** (bits - 1)
        )
    return result


add_case("matmul", ALL, draw_matmul, matmul, result_type=get_product_type)
add_case(
    "fully_connected",
    ALL,
    draw_fully_connected,
    lambda x, w, bias, x_zero_point, w_zero_point, weights_format, **_: matmul(
        x, w, bias, x_zero_point, w_zero_point, False, weights_format == "OI"
    ),
    result_type=get_product_type,
)
for name in ("conv", "conv_transpose"):
    add_case(
        name,
        ALL,
        lambda s, name=name: draw_convolution(s, name == "conv_transpose"),
        convolve,
        result_type=get_product_type,
    )
add_case(
    "sums_fit",
    BITS,
    lambda s: {
        "x": s.draw_normal(2, 9, 4),
        "w": s.draw_normal(3, 2, 4),
        "bits": s.choose_option(8, 15),
        **{name: s.choose_option(1, 2) for name in ("strides", "padding", "dilations", "spread")},
        "groups": 2,
        "data_format": "NXC",
    },
    sums_fit,
    result_type=lambda *_: BOOL,
)
# Small integers are summed exactly by every unit. tests/ops/test_mma.py covers the other cases.
add_case(
    "mma",
    select_types("float8_e4m3fn float8_e5m2 float16 bfloat16 float32"),
    lambda s: {
        "a": s.draw_integers(-4, 4, 4, 9),
        "b": s.draw_integers(-4, 4, 9, 5),
        "c": s.draw_integers(-4, 4, 4, 5, dtype=F32),
        "hardware": s.choose_option(
            *["v100"] * (s.dtype == np.float16),
            *["a100"] * (s.dtype.itemsize > 1),
            "ada",
            "h100",
            "b200",
        ),
    },
    lambda a, b, c, hardware: a @ b + c,
    exact=True,
    result_type=lambda *_: F32,
)
add_case(
    "contract_in_pairs",
    select_types("int8 uint8"),
    lambda s: {
        "x": s.draw_edge_values(4, 8),
        "w": s.draw_edge_values(8, 5, dtype=np.dtype("int8")),
        "bias": s.draw_normal(5, dtype=INT32),
        "x_zero_point": 0,
        "w_zero_point": 0,
        "of": "matmul",
        "settings": (),
    },
    lambda x, w, bias, **_: (
        bias
        + np.clip(
            ((x.astype(int) + 128 * (x.dtype == np.int8))[..., None] * w)
            .reshape(4, 4, 2, 5)
            .sum(2),
            -(2**15),
            2**15 - 1,
        ).sum(1)
        - 128 * (x.dtype == np.int8) * w.sum(0)
    ),
    result_type=lambda *_: INT32,
)


def draw_pool(s, values, **attributes):
    data_format = s.choose_option("NXC", "NCX")
    return {
        "x": values(2, 3, 10) if data_format == "NCX" else values(2, 10, 3),
        "kernel": s.choose_option(2, 3),
        "strides": s.choose_option(1, 2, 3),
        "padding": s.choose_option(0, 1),
        "dilations": s.choose_option(1, 2),
        "overhang": s.choose_option("drop", "keep", "keep_if_inside"),
        "data_format": data_format,
        **attributes,
    }


def reduce_windows(reduce, x, kernel, strides, padding, dilations, overhang, data_format):
    """Call ``reduce`` with each window's values, and its tap count inside the padded input."""
    axis = 1 if data_format == "NXC" else 2
    extent, span = x.shape[axis], (kernel - 1) * dilations + 1
    count = (math.floor if overhang == "drop" else math.ceil)(
        (extent + 2 * padding - span) / strides
    )
    starts = [index * strides - padding for index in range(count + 1)]
    if overhang == "keep_if_inside" and starts[-1] >= extent:
        starts.pop()

    def reduce_row(row):
        windows = [range(start, start + span, dilations) for start in starts]
        values = [[row[i].item() for i in window if 0 <= i < extent] for window in windows]
        counts = [sum(i < extent + padding for i in window) for window in windows]
        return np.array(list(map(reduce, values, counts)), object)

    return np.apply_along_axis(reduce_row, axis, x)


def max_pool(nan, **arguments):
    def reduce(values, _):
        numbers = [value for value in values if value == value]
        return max(numbers) if numbers and (nan == "ignore" or numbers == values) else np.nan

    return reduce_windows(reduce, **arguments)


def draw_avg_pool(s):
    arguments = draw_pool(s, s.draw_normal if s.is_float else s.draw_edge_values)
    zero_points = (
        {} if s.is_float else {"x_zero_point": 3, "y_zero_point": s.choose_option(None, 1)}
    )
    return {
        **arguments,
        **zero_points,
        "divisor": s.choose_option("inside", "padded", "kernel"),
        "rounding": s.choose_option("reciprocal", *ROUNDERS),
        "accumulator": s.choose_option(None, F64) if s.is_float else None,
    }


def avg_pool(
    divisor, rounding, accumulator, source_type, x_zero_point=0, y_zero_point=None, **rest
):
    def reduce(values, padded_count):
        count = {"inside": len(values), "padded": padded_count, "kernel": rest["kernel"]}[divisor]
        total = sum(value - x_zero_point for value in values)
        if source_type in FLOATS:
            return total / count
        # reciprocal_scale of the TOSA specification.
        bits = (count - 1).bit_length()
        ratio = Fraction(((2**30 + 1) << bits) // count, 2 ** (30 + bits))
        if rounding == "reciprocal":
            return ROUNDERS["half_up"](total * ratio)
        return ROUNDERS[rounding](Fraction(total, count))

    means = reduce_windows(reduce, **rest)
    offset = x_zero_point if y_zero_point is None else y_zero_point
    return means if source_type in FLOATS else clip_to(means + offset, source_type)


def avoid_empty_windows(arguments):
    """A window that holds padding only has no value to compare."""
    return (
        {**arguments, "padding": 0}
        if arguments["overhang"] == "keep" and arguments["strides"] > 1
        else arguments
    )


add_case(
    "max_pool",
    ALL,
    lambda s: avoid_empty_windows(
        draw_pool(s, s.draw_edge_values, nan=s.choose_option(*NAN_MODES))
    ),
    max_pool,
    exact=True,
)
add_case(
    "avg_pool",
    tuple(dtype for dtype in NUMBERS if dtype.name not in ("int64", "uint64")),
    lambda s: avoid_empty_windows(draw_avg_pool(s)),
    avg_pool,
)


def draw_resize(s):
    method = (
        s.choose_option("nearest", "linear", "cubic")
        if s.is_float
        else s.choose_option("nearest", "linear")
    )
    is_antialiased = method != "nearest" and s.is_float and s.draw_flag()
    named = ("half_pixel", "align_corners", "asymmetric")
    return {
        "x": s.draw_normal(2, 3, 9, 4),
        "sizes": (4, 7),
        **s.choose_option({"axes": (2, 3)}, {"data_format": "NCX"}),
        "method": method,
        "coordinates": "half_pixel"
        if is_antialiased
        else s.choose_option(*named[: 2 + (method == "nearest")]),
        "rounding": s.choose_option(*ROUNDERS),
        "cubic_a": -0.5 if is_antialiased else -0.75,
        "antialias": s.choose_option((9 / 4, 1.0), True) if is_antialiased else None,
        "exclude_outside": is_antialiased,
        "inexact_positions": s.choose_option(None, (False, False)),
    }


def resize(x, sizes, method, coordinates, rounding, antialias, **_):
    if method == "nearest":
        for axis, (old, new) in enumerate(zip(x.shape[2:], sizes, strict=True), 2):
            positions = {
                "half_pixel": [Fraction((2 * i + 1) * old - new, 2 * new) for i in range(new)],
                "align_corners": [Fraction(i * (old - 1), new - 1) for i in range(new)],
                "asymmetric": [Fraction(i * old, new) for i in range(new)],
            }[coordinates]
            x = np.take(x, list(map(ROUNDERS[rounding], positions)), axis, mode="clip")
        return x
    options = {"align_corners": coordinates == "align_corners", "antialias": bool(antialias)}
    result = F.interpolate(
        torch.tensor(x.astype(float)), sizes, mode=f"bi{method}", **options
    ).numpy()
    units = [size - 1 if options["align_corners"] else 2 * size for size in sizes]
    return result if x.dtype == F64 else np.rint(result * math.prod(units))


def get_resize_type(dtype, arguments):
    if dtype in FLOATS or arguments["method"] == "nearest":
        return dtype
    return INT64 if dtype.itemsize in (2, 8) else INT32


def fft2(real, imag, part, inverse, data_format):
    x = real + 1j * (0 if imag is None else imag)
    spectrum = np.fft.ifft2(x, norm="forward") if inverse else np.fft.fft2(x)
    return getattr(spectrum, part)[..., : x.shape[-1] // 2 + 1 if imag is None else None]


add_case("resize", ALL, draw_resize, resize, result_type=get_resize_type)
add_case(
    "fft2",
    FLOATS,
    lambda s: {
        "real": s.draw_normal(2, 4, 6),
        "imag": s.choose_option(None, s.draw_normal(2, 4, 6)),
        "part": s.choose_option("real", "imag"),
        "inverse": s.draw_flag(),
        "data_format": s.choose_option(None, "NX"),
    },
    fft2,
)


def draw_attention(s):
    return {
        "q": s.draw_normal(2, 4, 5, 8),
        "k": s.draw_normal(2, 2, 7, 8),
        "v": s.draw_normal(2, 2, 7, 6),
        "mask": s.choose_option(None, s.draw_normal(5, 7), s.rng.random((5, 7)) < 0.8),
        "key_lengths": s.choose_option(None, s.draw_integers(5, 7, 2, dtype=INT32)),
        "scale": s.choose_option(None, 0.1),
        "softcap": s.choose_option(None, 3.0),
        "return_log_sum_exp": s.draw_flag(),
        "causal": s.draw_flag(),
        "window": s.choose_option((None, None), (2, 1)),
        "alignment": s.choose_option("top_left", "bottom_right"),
    }


def attention(
    q,
    k,
    v,
    mask,
    key_lengths,
    scale,
    softcap,
    causal,
    window,
    alignment,
    return_log_sum_exp,
    source_type,
):
    k, v = np.repeat(k, 2, 1), np.repeat(v, 2, 1)
    scores = q @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5)
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    lengths = np.reshape(7 if key_lengths is None else key_lengths, (-1, 1, 1, 1))
    distance = np.arange(7) - np.arange(5)[:, None] - (lengths - 5) * (alignment == "bottom_right")
    kept = (np.arange(7) < lengths) & (distance <= (0 if causal else window[1] or 99))
    kept &= distance >= -(window[0] or 99)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == BOOL else scores + mask
    probabilities = softmax(np.where(kept, scores, -np.inf), -1, True, None)
    return round_to_type(probabilities, source_type).astype(F64) @ v


def rotate_pairs(x, cos, sin, pairing):
    indices = np.arange(2 * cos.shape[-1])
    first, second = indices.reshape(2, -1) if pairing == "half" else indices.reshape(-1, 2).T
    rotated, y = (x[..., first] + 1j * x[..., second]) * (cos + 1j * sin), x.copy()
    y[..., first], y[..., second] = rotated.real, rotated.imag
    return y


def rope(x, offset, base, pairing, rotary_features):
    count = rotary_features or x.shape[-1]
    angles = (np.arange(x.shape[-2])[:, None] + offset) / base ** (np.arange(0, count, 2) / count)
    return rotate_pairs(x, np.cos(angles), np.sin(angles), pairing)


add_case("attention", FLOATS, draw_attention, attention)
add_case(
    "rotate_pairs",
    FLOATS,
    lambda s: {
        "x": s.draw_normal(2, 5, s.choose_option(6, 7)),
        "cos": s.draw_normal(5, 3),
        "sin": s.draw_normal(5, 3),
        "pairing": s.choose_option("half", "interleaved"),
    },
    rotate_pairs,
)
add_case(
    "rope",
    FLOATS,
    lambda s: {
        "x": s.draw_normal(2, 3, 8),
        "offset": s.choose_option(0, 2, s.draw_integers(0, 2, 2, 1, 1, dtype=INT32)),
        "base": s.choose_option(10000.0, 50.0),
        "pairing": s.choose_option("half", "interleaved"),
        "rotary_features": s.choose_option(None, 6),
    },
    rope,
)
add_case(
    "log_sum_exp",
    FLOATS,
    lambda s: {
        "x": s.draw_normal(),
        "axis": s.draw_axes(),
        "keepdims": s.draw_flag(),
        "term_dtype": s.choose_option(None, "float16"),
    },
    lambda x, axis, keepdims, term_dtype: np.log(np.exp(x).sum(axis, keepdims=keepdims)),
)

# Training


def compute_gradient(function, x, dy):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x), x, dy)[0]


def draw_softmax_backward(s, convert):
    y = convert(torch.tensor(s.draw_normal(3, 5, 7, dtype=F64)), -1).numpy().astype(s.dtype)
    return {"y": y, "dy": s.draw_normal(3, 5, 7), "axis": -1, "dtype": s.choose_option(None, F32)}


def draw_normalize_backward(s):
    is_fixed = s.draw_flag()
    return {"dy": s.draw_normal(), **draw_normalize(s, is_fixed), "fixed_statistics": is_fixed}


def draw_gradient(s):
    """Draw a forward operator's name, and its arguments."""
    of = s.choose_option("tanh", "relu", "exp", "reduce_mean")
    settings = {"axis": 0, "keepdims": False, "accumulator": None} if of == "reduce_mean" else {}
    return of, s.draw_normal(3, 5, 7), s.draw_normal(*(3, 5, 7)[bool(settings) :]), settings


def draw_pullback(s):
    of, x, dy, settings = draw_gradient(s)
    attributes = {"of": of, "wrt": "x", "operands": ["x"], "settings": list(settings.items())}
    return {"dy": dy, "first": x, "second": None, "third": None, **attributes, "dtype": s.dtype}


def draw_vjp(s):
    of, x, dy, settings = draw_gradient(s)
    return {"of": of, "wrt": "x", "dy": dy, "x": x, **settings}


def compute_vjp(of, dy, x=None, first=None, **_):
    function = (lambda x: x.mean(0)) if of == "reduce_mean" else getattr(torch, of)
    return compute_gradient(function, first if x is None else x, dy)


def compute_philox(counter, key):
    """Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"."""
    for _ in range(10):
        first, second = (
            divmod(0xD2511F53 * counter[0], 2**32),
            divmod(0xCD9E8D57 * counter[2], 2**32),
        )
        counter = (
            second[0] ^ counter[1] ^ key[0],
            second[1],
            first[0] ^ counter[3] ^ key[1],
            first[1],
        )
        key = (key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32
    return counter


def dropout_mask(seed, offset, probability, shape, strides):
    indices = np.tensordot(strides or (shape[1], 1), np.indices(shape), 1)
    key = divmod(seed.item(), 2**32)[::-1]
    draws = map_exactly(lambda i: compute_philox((offset, 0, i - i % 4, 0), key)[i % 4], indices)
    return draws > (2**32 - 1) * probability


add_case(
    "softmax_backward",
    FLOATS,
    lambda s: draw_softmax_backward(s, F.softmax),
    make_torch_oracle(
        lambda y, dy, axis, dtype: torch._softmax_backward_data(dy, y, axis, y.dtype)
    ),
)
add_case(
    "log_softmax_backward",
    FLOATS,
    lambda s: draw_softmax_backward(s, F.log_softmax),
    make_torch_oracle(
        lambda y, dy, axis, dtype: torch._log_softmax_backward_data(dy, y, axis, y.dtype)
    ),
)
add_case(
    "normalize_backward",
    FLOATS,
    draw_normalize_backward,
    make_torch_oracle(
        lambda dy, x, **rest: compute_gradient(lambda x: normalize(x, **rest), x, dy)
    ),
)
add_case("pullback", FLOATS, draw_pullback, make_torch_oracle(compute_vjp))
add_case("vjp", FLOATS, draw_vjp, make_torch_oracle(compute_vjp))
add_case(
    "drop",
    FLOATS,
    lambda s: {
        "x": s.draw_normal(),
        "kept": s.draw_edge_values(dtype=BOOL),
        "probability": s.choose_option(0.5, 0.3),
    },
    lambda x, kept, probability: np.where(kept, x / (1 - probability), 0),
)
add_case(
    "dropout_mask",
    BITS,
    lambda s: {
        "seed": s.draw_integers(1, 2**62, 1),
        "offset": 5,
        "probability": 0.25,
        "shape": (6, 7),
        "strides": s.choose_option(None, (1, 8)),
    },
    dropout_mask,
    result_type=lambda *_: BOOL,
)

_NO_CONDITIONS = np.ones(0, bool)
add_case(
    "while_loop",
    BITS,
    lambda s: {
        "state": [s.draw_edge_values(), np.int32(s.choose_option(1, 3, 5))[None]],
        "active": s.draw_flag(),
        "test": lambda state: ([state[1] > 0], _NO_CONDITIONS),
        "body": lambda state: ([state[0][::-1], state[1] - 1], _NO_CONDITIONS),
        "limit": 9,
        "result": 0,
    },
    lambda state, active, **_: state[0][::-1] if active else state[0],
)
