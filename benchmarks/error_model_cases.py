"""For each float operator, operands and conforming kernels on which to measure its error rule."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import ml_dtypes
import numpy as np

from benchmarks import error_model_kernels as k
from benchmarks import tensor_core_model

FLOAT_TYPES = ("float64", "float32", "float16", "bfloat16")
FP8_TYPES = ("float8_e4m3fn", "float8_e5m2")
PROPAGATED = "propagated"
"""The column in which float32 operands carry the error of a rounding to bfloat16."""
COLUMNS = (*FLOAT_TYPES, *FP8_TYPES, PROPAGATED)

SHAPE = ROW_COUNT, ROW_LENGTH = 256, 32
COMMON_SHAPES = (SHAPE, (ROW_COUNT, 1), (ROW_LENGTH, ROW_LENGTH), ())

OPERATORS_WITHOUT_CASES = {
    "takes or computes integers only": """bitwise_and bitwise_not bitwise_or bitwise_xor
        contract_in_pairs count_leading_zeros dropout_mask lookup multiply_shift positions rescale
        shift_left shift_right shift_right_logical sums_fit""".split(),
    "applies the rules of other operators": ["pullback", "straight_through", "while_loop"],
    "has the rounding error of a cast, which it does not perform": ["allow_rounding"],
}

MAX_LOOSENESS = 5
"""The factor by which a rule may exceed its worst kernel's errors; times 4 in float64."""

_COPYING = """add subtract remainder negate absolute maximum minimum clamp relu leaky_relu select
    cast identity transpose reverse strided_slice pad scatter_elements reduce_max reduce_min
    max_pool reduce_sum reduce_mean"""
_LIBRARY = """exp expm1 log log1p sqrt reciprocal sin cos tan tanh erf asin acos atan sinh cosh
    asinh acosh atanh sigmoid elu hard_sigmoid hard_swish silu softplus mish gelu power"""
LOOSE_RULES = {
    "The gradient copies or scales dy, but shares a rule that allows for several roundings.": (
        f"({'|'.join(_COPYING.split())}) gradient.*",
        FLOAT_TYPES,
    ),
    "All library gradients share one budget, which is the worst one's.": (
        f"({'|'.join(_LIBRARY.split())}) gradient",
        FLOAT_TYPES[:2],
    ),
    "The bound is that of terms of one sign, and these have random signs.": (
        "(broadcast_to|tile|gather|gather_elements) gradient",
        FLOAT_TYPES[:2],
    ),
    "The budget is shared with functions that need a polynomial, and these kernels have none.": (
        "hard_sigmoid|hard_swish|silu|gelu, tanh form",
        FLOAT_TYPES[:2],
    ),
    "The budget is that of a float32 polynomial, and these kernels are correctly rounded.": (
        "erf|elu|gelu|cosh|sinh",
        ("float64",),
    ),
    "The rule assumes that every product is truncated, but short ones fit the accumulator.": (
        "matmul, tensor cores.*",
        ("bfloat16", *FP8_TYPES),
    ),
    "The rule gives no bound, as an index is uncertain or it ignores an operand's error.": (
        "(top_k|scatter_elements) gradient",
        ("bfloat16", PROPAGATED),
    ),
    "dy is already as narrow as the rounding that it carries.": (
        "cast gradient, to (bfloat16|float8_e4m3fn)",
        (PROPAGATED,),
    ),
}
"""By reason, the cases and columns in which no kernel here comes within ``MAX_LOOSENESS``."""


@dataclass(frozen=True, eq=False)
class Case:
    """One call of an operator, or with ``is_gradient`` of its gradient for the first operand.

    A gradient's kernels take ``dy`` before the operands.
    """

    operator: str
    operands: Mapping[str, Callable]
    """For each float operand, a function from a random generator to its values."""
    kernels: Sequence[Callable]
    """They compute in float32 or float64. The first, in ``longdouble``, gives the exact result."""
    gradient: Callable | None = None
    """The first kernel of the gradient's case."""
    attributes: Mapping = field(default_factory=dict)
    label: str = ""
    narrow_kernels: Sequence[Callable] = ()
    """They take the operands in the declared type, in which NumPy rounds every operation."""
    narrow_gradient: Callable | None = None
    torch_function: str | None = None
    """The name of the equivalent in ``torch.nn.functional`` or ``torch``."""
    columns: Sequence[str] = (*FLOAT_TYPES, PROPAGATED)
    allow: Mapping = field(default_factory=dict)
    is_gradient: bool = False

    @property
    def name(self):
        name = f"{self.operator}{' gradient' * self.is_gradient}"
        return f"{name}, {self.label}" if self.label else name


def normal(mean=0.0, deviation=1.0, shape=SHAPE):
    return lambda generator: generator.normal(mean, deviation, shape)


def uniform(low, high, shape=SHAPE):
    return lambda generator: generator.uniform(low, high, shape)


def log_uniform(low, high, shape=SHAPE):
    return lambda generator: np.exp(generator.uniform(np.log(low), np.log(high), shape))


X, A_B = {"x": normal()}, {"a": normal(), "b": normal()}
POSITIVE, FLOAT32 = log_uniform(0.02, 50), ("float32",)
INDICES = np.random.RandomState(1).randint(0, ROW_LENGTH, SHAPE)
PERMUTATIONS = np.argsort(INDICES, kind="stable")


def create_library_case(name, x, kernels, derivative, from_result=None, **fields):
    """``derivative`` is a function of x, and ``from_result`` one of the saved, rounded result."""

    def compute_from_saved_result(dy, x):
        working = np.float64 if x.dtype == np.float64 else np.float32
        return dy * from_result(kernels[-1](x.astype(working)).astype(x.dtype))

    return Case(
        name,
        {"x": x},
        kernels,
        derivative and (lambda dy, x: dy * derivative(x)),
        narrow_gradient=from_result and compute_from_saved_result,
        **{"torch_function": name, **fields},
    )


def list_library_cases():
    case, correct, wide = create_library_case, k.round_correctly, uniform(-8, 8)
    sigmoids = [
        partial(f, exp=exp) for f in (k.sigmoid, k.sigmoid_by_symmetry) for exp in k.EXPONENTIALS
    ]
    sixth = lambda x: k.round_like(1 / 6, x)
    gate = lambda x: np.clip(x * sixth(x) + 0.5, 0, 1)
    mish_gate = lambda x: k.tanh(k.softplus(x))
    gaussian = lambda x: k.exp(-x * x) * k.round_like(2 / np.sqrt(k.PI), x)
    hyperbolic = lambda sign: lambda x: (k.exp_by_polynomial(x) + sign / k.exp_by_polynomial(x)) / 2
    root = lambda x: np.sqrt((1 - x) * (1 + x))
    arctan2, unit = correct(np.arctan2), uniform(-0.99, 0.99)
    right_angle = lambda x: k.round_like(k.PI / 2, x)
    return [
        case("exp", wide, k.EXPONENTIALS, k.exp, lambda y: y),
        case("exp", uniform(-80, 80), k.EXPONENTIALS, None, label="large x", columns=FLOAT32),
        case(
            "expm1",
            wide,
            [k.expm1, lambda x: np.where(abs(x) > 1, k.exp_by_exp2(x) - 1, k.expm1(x))],
            k.exp,
        ),
        case("log", POSITIVE, [k.log, k.log_by_reduction], lambda x: 1 / x),
        case("log1p", POSITIVE, [k.log1p, k.log1p_by_log], lambda x: 1 / (1 + x)),
        case(
            "sqrt",
            POSITIVE,
            [np.sqrt, lambda x: x * (1 / np.sqrt(x))],
            lambda x: 0.5 / np.sqrt(x),
            lambda y: 0.5 / y,
        ),
        case(
            "rsqrt",
            POSITIVE,
            [lambda x: 1 / np.sqrt(x), k.rsqrt_by_newton],
            lambda x: -0.5 / (x * np.sqrt(x)),
            lambda y: -0.5 * y * y * y,
        ),
        case("reciprocal", POSITIVE, [lambda x: 1 / x], lambda x: -1 / (x * x), lambda y: -y * y),
        case("sin", wide, [k.sin, partial(k.evaluate_in_turns, np.sin)], k.cos),
        case("cos", wide, [k.cos, partial(k.evaluate_in_turns, np.cos)], lambda x: -k.sin(x)),
        case(
            "tan",
            lambda generator: generator.uniform(-1.4, 1.4, SHAPE) + np.pi * (INDICES % 5 - 2),
            [correct(np.tan), partial(k.evaluate_in_turns, np.tan)],
            lambda x: 1 / np.square(k.cos(x)),
        ),
        case(
            "tanh",
            uniform(-4, 4),
            [k.tanh, k.tanh_by_sigmoid],
            lambda x: 1 - np.square(k.tanh(x)),
            lambda y: 1 - y * y,
        ),
        case("erf", uniform(-3, 3), [k.erf, k.erf_by_polynomial], gaussian),
        case(
            "asin", unit, [correct(np.arcsin), lambda x: arctan2(x, root(x))], lambda x: 1 / root(x)
        ),
        case(
            "acos",
            unit,
            [correct(np.arccos), lambda x: right_angle(x) - arctan2(x, root(x))],
            lambda x: -1 / root(x),
        ),
        case(
            "atan",
            wide,
            [
                correct(np.arctan),
                lambda x: np.where(
                    x > 1, right_angle(x) - correct(np.arctan)(1 / x), correct(np.arctan)(x)
                ),
            ],
            lambda x: 1 / (1 + x * x),
        ),
        case(
            "sinh",
            wide,
            [
                correct(np.sinh),
                lambda x: np.where(abs(x) > 1, hyperbolic(-1)(x), correct(np.sinh)(x)),
            ],
            hyperbolic(1),
        ),
        case("cosh", wide, [correct(np.cosh), hyperbolic(1)], correct(np.sinh)),
        case(
            "asinh",
            POSITIVE,
            [correct(np.arcsinh), lambda x: k.log1p_by_log(x + x * x / (1 + np.sqrt(1 + x * x)))],
            lambda x: 1 / np.sqrt(1 + x * x),
        ),
        case(
            "acosh",
            uniform(1.1, 4),
            [correct(np.arccosh), lambda x: k.log1p_by_log(x - 1 + np.sqrt((x - 1) * (x + 1)))],
            lambda x: 1 / np.sqrt((x - 1) * (x + 1)),
        ),
        case(
            "atanh",
            uniform(0.01, 0.99),
            [correct(np.arctanh), lambda x: k.log1p_by_log(2 * x / (1 - x)) / 2],
            lambda x: 1 / ((1 - x) * (1 + x)),
        ),
        case(
            "sigmoid", wide, sigmoids, lambda x: k.sigmoid(x) * k.sigmoid(-x), lambda y: y * (1 - y)
        ),
        case(
            "elu",
            uniform(-4, 1),
            [
                lambda x: np.where(x > 0, x, k.expm1(x)),
                lambda x: np.where(x > 0, x, k.exp_by_polynomial(x) - 1),
            ],
            lambda x: k.exp(np.minimum(x, 0)),
        ),
        case(
            "hard_sigmoid",
            uniform(-4, 4),
            [gate, lambda x: np.clip(x + 3, 0, 6) * sixth(x)],
            lambda x: (abs(x) < 3) * sixth(x),
            torch_function=None,
        ),
        case(
            "hard_swish",
            uniform(-2.9, 2.9),
            [lambda x: x * np.clip(x + 3, 0, 6) / 6, lambda x: x * gate(x)],
            lambda x: x / 3 + 0.5,
            torch_function="hardswish",
        ),
        case(
            "silu",
            wide,
            [lambda x, f=f: x * f(x) for f in sigmoids],
            lambda x: k.sigmoid(x) * (1 + x * (1 - k.sigmoid(x))),
        ),
        case("softplus", wide, [k.softplus, k.softplus_by_reduction], k.sigmoid),
        case(
            "mish",
            wide,
            [lambda x: x * mish_gate(x), lambda x: x * k.tanh_by_sigmoid(k.softplus(x))],
            lambda x: mish_gate(x) + x * k.sigmoid(x) * (1 - np.square(mish_gate(x))),
        ),
        case(
            "gelu",
            uniform(-4, 4),
            [k.gelu, partial(k.gelu, erf=k.erf_by_polynomial)],
            lambda x: (
                k.gelu(x) / x + x * k.exp(-x * x / 2) * k.round_like(1 / np.sqrt(2 * k.PI), x)
            ),
        ),
        case(
            "gelu",
            uniform(-4, 4),
            [k.gelu_by_tanh, partial(k.gelu_by_tanh, tanh=k.tanh_by_sigmoid)],
            None,
            attributes={"form": "tanh"},
            label="tanh form",
            torch_function=None,
        ),
        Case(
            "power",
            {"a": log_uniform(0.1, 10), "b": uniform(-3, 3)},
            [
                k.power,
                lambda a, b: k.exp2(b * k.log2(a)),
                lambda a, b: k.exp_by_polynomial(b * k.log(a)),
            ],
            lambda dy, a, b: dy * b * k.power(a, b) / a,
            torch_function="pow",
        ),
    ]


def list_arithmetic_cases():
    quotient, unchanged = {"a": normal(), "b": POSITIVE}, lambda dy, *_: dy
    zero, limits = lambda dy, *_: 0 * dy, {"low": -0.5, "high": 1.0}
    scalar, close = np.float32(0.3), {"a": normal(1, 0.01), "b": normal(1, 0.01)}
    remainder_operands = {"a": normal(0, 3), "b": uniform(1, 2)}
    return [
        Case("add", A_B, [np.add], unchanged),
        Case("subtract", A_B, [np.subtract], unchanged),
        Case("multiply", A_B, [np.multiply], lambda dy, a, b: dy * b),
        Case(
            "multiply",
            {"a": normal()},
            [lambda a: a * scalar],
            None,
            {"b": float(scalar)},
            "scalar",
            [lambda a: a * scalar.astype(a.dtype)],
        ),
        Case(
            "divide",
            quotient,
            [np.divide],
            lambda dy, a, b: dy * (1 / b),
            narrow_kernels=[lambda a, b: a * np.reciprocal(b)],
        ),
        Case("remainder", remainder_operands, [np.fmod], unchanged),
        Case(
            "remainder",
            {"a": uniform(-1, -0.01), "b": uniform(1.1, 2)},
            [np.remainder],
            None,
            {"floored": True},
            "floored",
        ),
        Case("negate", X, [np.negative], lambda dy, x: -dy),
        Case("absolute", X, [np.abs], lambda dy, x: dy * np.sign(x)),
        Case("sign", X, [np.sign], zero),
        Case("round_whole", {"x": normal(0, 20)}, [np.round], zero),
        Case(
            "round_fraction",
            X,
            [partial(k.truncate_fraction, bit_count=5)],
            zero,
            {"bits": 5, "rounding": "toward_zero"},
        ),
        Case("maximum", A_B, [np.maximum], lambda dy, a, b: dy * (a >= b)),
        Case("minimum", A_B, [np.minimum], lambda dy, a, b: dy * (a <= b)),
        Case(
            "clamp",
            X,
            [lambda x: np.clip(x, -0.5, 1)],
            lambda dy, x: dy * ((x > -0.5) & (x < 1)),
            limits,
        ),
        Case("relu", X, [lambda x: np.maximum(x, 0)], lambda dy, x: dy * (x > 0)),
        Case(
            "leaky_relu",
            X,
            [lambda x: np.where(x > 0, x, x * scalar)],
            lambda dy, x: np.where(x > 0, dy, dy * scalar),
            {"slope": float(scalar)},
        ),
        Case("equal", close, [np.equal]),
        Case("greater", close, [np.greater]),
        Case("greater_equal", close, [np.greater_equal]),
        Case(
            "select",
            A_B,
            [partial(np.where, INDICES < 16)],
            lambda dy, a, b: dy * (INDICES < 16),
            {"condition": INDICES < 16},
        ),
    ]


def list_conversion_cases():
    scale, columns = np.float32(0.03), (*FLOAT_TYPES, *FP8_TYPES, PROPAGATED)
    to_int8 = lambda x: np.clip(np.round(x), -128, 127)
    to_e4m3 = lambda x: x.astype(np.float64).astype(ml_dtypes.float8_e4m3fn)
    dividing = [lambda x: x / scale, lambda x: x * (1 / x.dtype.type(scale))]
    return [
        *(
            Case(
                "cast",
                X,
                [lambda x: x],
                lambda dy, x: dy,
                {"dtype": dtype},
                f"to {dtype}",
                columns=[source for source in columns if source != dtype],
            )
            for dtype in ("float32", "bfloat16", "float8_e4m3fn")
        ),
        Case(
            "quantize",
            {"x": normal(0, 0.7)},
            [lambda x, f=f: to_int8(f(x)) for f in dividing],
            lambda dy, x: dy / scale,
            {"scale": float(scale), "dtype": "float32", "codes": "int8"},
        ),
        Case(
            "quantize",
            X,
            [lambda x, f=f: to_e4m3(f(x)) for f in dividing],
            None,
            {"scale": float(scale), "dtype": "float8_e4m3fn"},
            "to float8_e4m3fn",
            columns=("float32", PROPAGATED),
        ),
        Case(
            "dequantize",
            {"x": normal(0, 20), "scale": uniform(0.01, 0.1, ROW_LENGTH)},
            [np.multiply],
            lambda dy, x, scale: dy * scale,
            {"axis": 1},
            columns=columns,
        ),
    ]


def create_linear_case(name, function, attributes, operands=X, **fields):
    return Case(name, operands, [function], k.transpose_linear(function), attributes, **fields)


def list_movement_cases():
    case, along_rows = create_linear_case, {"axis": 1}
    put = lambda x, updates: k.scatter(np.add, 0 * x, PERMUTATIONS, updates)
    return [
        case("identity", lambda x: x, {}),
        Case(
            "reshape",
            X,
            [lambda x: x.reshape(32, -1)],
            lambda dy, x: dy.reshape(SHAPE),
            {"shape": (32, -1)},
        ),
        Case("transpose", X, [np.transpose], lambda dy, x: dy.T),
        case(
            "broadcast_to",
            lambda x: x.repeat(ROW_LENGTH, 1),
            {"shape": SHAPE},
            {"x": normal(shape=(ROW_COUNT, 1))},
        ),
        case(
            "tile",
            lambda x: np.tile(x, 4),
            {"multiples": (1, 4)},
            {"x": normal(shape=(ROW_COUNT, 8))},
        ),
        case("reverse", np.fliplr, along_rows),
        case("strided_slice", lambda x: x[:, :8], {"starts": (0, 0), "stops": (ROW_COUNT, 8)}),
        case(
            "pad",
            lambda x: np.pad(x, [(0, 0), (12, 12)]),
            {"padding": [(0, 0), (12, 12)]},
            {"x": normal(shape=(ROW_COUNT, 8))},
        ),
        Case(
            "concatenate",
            {"tensors": normal(shape=(ROW_COUNT, 8))},
            [lambda x: np.tile(x, 4)],
            lambda dy, x: dy[:, :8],
            along_rows,
        ),
        case("gather", lambda x: x[:, INDICES[0]], {"indices": INDICES[0], **along_rows}),
        Case(
            "gather_elements",
            X,
            [lambda x: np.take_along_axis(x, INDICES, 1)],
            lambda dy, x: k.scatter(np.add, 0 * x, INDICES, dy),
            {"indices": INDICES, **along_rows},
        ),
        Case(
            "scatter_elements",
            {"updates": normal(), **X},
            [lambda updates, x: put(x, updates)],
            lambda dy, *_: np.take_along_axis(dy, PERMUTATIONS, 1),
            {"indices": PERMUTATIONS, **along_rows},
        ),
    ]


def list_selection_cases():
    rows, image = {"axis": 1, "keepdims": True}, {"x": normal(shape=(ROW_COUNT, ROW_LENGTH, 1))}
    close = {"x": normal(1, 0.05)}
    windows = lambda x: x.reshape(ROW_COUNT, -1, 4)
    one_hot = lambda find, x: np.arange(x.shape[-1]) == find(x, -1, keepdims=True)
    return [
        Case(
            "reduce_max",
            X,
            [partial(np.max, **rows)],
            lambda dy, x: dy * one_hot(np.argmax, x),
            rows,
        ),
        Case(
            "reduce_min",
            X,
            [partial(np.min, **rows)],
            lambda dy, x: dy * one_hot(np.argmin, x),
            rows,
        ),
        Case("argmax", close, [partial(np.argmax, **rows)], None, rows),
        Case("argmin", close, [partial(np.argmin, **rows)], None, rows),
        Case(
            "top_k",
            X,
            [lambda x: -np.sort(-x)[:, :1]],
            lambda dy, x: dy * one_hot(np.argmax, x),
            {"k": 1},
        ),
        Case("argsort", X, [partial(np.argsort, kind="stable")]),
        Case(
            "max_pool",
            image,
            [lambda x: windows(x).max(-1, keepdims=True)],
            lambda dy, x: (dy * one_hot(np.argmax, windows(x))).reshape(x.shape),
            {"kernel": 4},
        ),
    ]


def list_reduction_cases():
    case, rows, positive = create_linear_case, {"axis": 1, "keepdims": True}, {"x": uniform(0, 1)}
    image, short = (
        {"x": normal(shape=(ROW_COUNT, ROW_LENGTH, 1))},
        {"x": normal(shape=(ROW_COUNT, 3))},
    )
    pool = {"kernel": 5, "strides": 1, "padding": 2, "divisor": "kernel"}
    scatter = lambda ufunc: lambda x, updates: k.scatter(ufunc, x, INDICES, updates)
    scattered = lambda name: {"indices": INDICES, "axis": 1, "reduction": name}
    planes = {name: normal(shape=(128, 8, 8)) for name in ("real", "imag")}
    resized = lambda method: {"sizes": (45,), "axes": (1,), "method": method}
    return [
        case("reduce_sum", k.sum_sequentially, rows),
        Case("reduce_sum", positive, [k.sum_sequentially], None, rows, "positive"),
        case("reduce_mean", k.average, rows, short),
        case("avg_pool", lambda x: k.average(k.extract_windows(x, 5))[..., 0], pool, image),
        Case(
            "reduce_product",
            {"x": log_uniform(0.7, 1.4)},
            [lambda x: np.cumprod(x, 1)[:, -1:]],
            None,
            rows,
        ),
        Case("cumulative_sum", X, [partial(np.cumsum, axis=1)]),
        Case("running_sum", X, [partial(np.cumsum, axis=1)]),
        Case(
            "scatter_reduce",
            {**X, "updates": normal()},
            [scatter(np.add)],
            None,
            scattered("add"),
            "add",
        ),
        Case(
            "scatter_reduce",
            dict.fromkeys(["x", "updates"], log_uniform(0.7, 1.4)),
            [scatter(np.multiply)],
            None,
            scattered("multiply"),
            "multiply",
        ),
        Case(
            "scatter_reduce",
            {**X, "updates": normal()},
            [scatter(np.maximum)],
            None,
            scattered("max"),
            "max",
        ),
        Case("fft2", planes, [k.transform_directly]),
        case("resize", partial(k.resize, size=45), resized("linear"), label="linear"),
        case("resize", partial(k.resize, size=45, cubic=True), resized("cubic"), label="cubic"),
        case(
            "resize",
            partial(k.resize, size=7),
            {**resized("linear"), "sizes": (7,)},
            label="downsampling",
            columns=FLOAT32,
        ),
        Case(
            "resize",
            short,
            [partial(k.resize, size=45)],
            None,
            resized("linear"),
            "3 elements",
            columns=FLOAT32,
        ),
    ]


def list_tensor_core_kernels(byte_count):
    """Return a kernel for each unit. That of fp8 sums in float32 after every 128 products."""
    return [
        partial(tensor_core_model.multiply_in_parts, hardware=name, part_length=128)
        if byte_count == 1
        else lambda a, b, c=0.0, name=name: tensor_core_model.multiply_matrices(
            a, b, name, np.float64(c)
        )
        for name, units in tensor_core_model.PARAMETERS.items()
        if byte_count in units
    ]


def list_contraction_cases():
    matrices = {"a": normal(), "b": normal(shape=(ROW_LENGTH, ROW_LENGTH))}
    image = {"x": normal(shape=(8, 32, 32)), "w": normal(shape=(3, 32, 32))}
    tile = {"x": normal(shape=(64, 8, 6, 6)), "w": normal(shape=(8, 8, 3, 3))}
    long = lambda generate: {"a": generate(shape=(32, 256)), "b": generate(shape=(256, 32))}
    positive, float32 = partial(log_uniform, 0.1, 4), {"dtype": "float32"}
    tf32 = lambda a, b: k.multiply_matrices(*(k.truncate_fraction(x, 10) for x in (a, b)))
    with_fp8 = (*FLOAT_TYPES, *FP8_TYPES, PROPAGATED)
    return [
        Case(
            "matmul",
            matrices,
            [k.multiply_matrices],
            lambda dy, a, b: k.multiply_matrices(dy, b.T),
            torch_function="matmul",
        ),
        Case(
            "matmul",
            {**matrices, "bias": normal(0, 30)},
            [k.multiply_matrices, lambda a, b, bias: k.multiply_matrices(a, b) + bias],
            label="bias",
        ),
        Case(
            "matmul",
            matrices,
            [k.multiply_matrices, tf32],
            label="TF32",
            columns=FLOAT32,
            allow={"operand_bits": 10},
        ),
        *(
            Case(
                "matmul",
                operands,
                [k.multiply_matrices],
                None,
                float32,
                f"tensor cores, {label}",
                list_tensor_core_kernels(byte_count),
                columns=columns,
            )
            for byte_count, columns, prefix in ((2, FLOAT_TYPES[2:], ""), (1, FP8_TYPES, "fp8 "))
            for label, operands in (
                (f"{prefix}short", matrices),
                (f"{prefix}normal", long(normal)),
                (f"{prefix}positive", long(positive)),
                *[("bias", {**matrices, "bias": normal(0, 30)})] * (byte_count == 2),
            )
        ),
        Case(
            "conv",
            image,
            [k.correlate],
            lambda dy, x, w: k.correlate_transposed(dy, w),
            {"padding": 1},
            columns=with_fp8,
        ),
        Case(
            "conv_transpose",
            image,
            [k.correlate_transposed],
            lambda dy, x, w: k.correlate(dy, w),
            {"padding": 1},
            columns=with_fp8,
        ),
        Case(
            "conv",
            tile,
            [
                lambda x, w: (
                    k.correlate_directly if x.dtype == np.longdouble else k.correlate_by_winograd
                )(x, w)
            ],
            None,
            {"data_format": "NCX", "weights_format": "OIX"},
            "Winograd",
            columns=FLOAT32,
            allow={"winograd": True},
        ),
    ]


def list_normalization_cases():
    norms = [k.normalize, partial(k.normalize, fold=True)]
    softmaxes = [partial(k.softmax, exp=exp) for exp in k.EXPONENTIALS]
    by_logsumexp = lambda x: k.exp(k.subtract_logsumexp(x))
    log_softmaxes = [
        *(partial(k.log_softmax, exp=exp) for exp in k.EXPONENTIALS),
        k.subtract_logsumexp,
    ]
    affine = {**X, "gamma": normal(1, 0.2), "beta": normal(0, 3)}
    given = {**affine, "mean": normal(), "variance": uniform(0.5, 2)}

    def compute_softmax_gradient(dy, x):
        return k.softmax(x) * (dy - k.sum_sequentially(dy * k.softmax(x)))

    def compute_log_softmax_gradient(dy, x):
        return dy - k.exp(k.log_softmax(x)) * k.sum_sequentially(dy)

    return [
        Case("normalize", X, norms, k.normalize_backward),
        Case("normalize", affine, norms, label="affine"),
        Case("normalize", given, norms, label="given statistics"),
        Case("normalize", X, [partial(k.normalize, mean=0)], None, {"center": False}, "RMS"),
        Case("normalize", {"x": normal(100)}, norms, label="mean 100", columns=FLOAT32),
        Case("normalize", {"x": normal(1e4, 0.003)}, norms, label="mean 10000", columns=FLOAT32),
        Case("softmax", {"x": normal(0, 2)}, [*softmaxes, by_logsumexp], compute_softmax_gradient),
        Case("softmax", {"x": uniform(-60, 0)}, softmaxes, label="wide", columns=FLOAT32),
        Case(
            "softmax",
            {"x": normal(200)},
            [*softmaxes, by_logsumexp],
            label="mean 200",
            columns=FLOAT32,
        ),
        Case("log_softmax", {"x": normal(0, 2)}, log_softmaxes, compute_log_softmax_gradient),
        Case("log_softmax", {"x": normal(200)}, log_softmaxes, label="mean 200", columns=FLOAT32),
        Case(
            "log_sum_exp",
            {"x": normal(0, 2)},
            [partial(k.log_sum_exp, exp=exp) for exp in k.EXPONENTIALS],
            lambda dy, x: dy * k.softmax(x),
            {"keepdims": True},
        ),
        Case(
            "rotate_pairs",
            {**X, **dict.fromkeys(("cos", "sin"), uniform(-1, 1, (ROW_COUNT, ROW_LENGTH // 2)))},
            [k.rotate_halves],
            lambda dy, x, cos, sin: k.rotate_halves(dy, cos, -sin),
            narrow_kernels=[k.rotate_halves],
        ),
    ]


def list_cases():
    """Return every case, each followed by that of its gradient."""
    cases = []
    for case in (
        *list_arithmetic_cases(),
        *list_library_cases(),
        *list_conversion_cases(),
        *list_movement_cases(),
        *list_selection_cases(),
        *list_reduction_cases(),
        *list_contraction_cases(),
        *list_normalization_cases(),
    ):
        cases.append(case)
        if case.gradient is not None:
            narrow_kernels = [case.narrow_gradient] if case.narrow_gradient else []
            columns = [column for column in case.columns if column not in FP8_TYPES]
            cases.append(
                replace(
                    case,
                    is_gradient=True,
                    kernels=[case.gradient],
                    narrow_kernels=narrow_kernels,
                    columns=columns,
                )
            )
    return cases


CASES = list_cases()
