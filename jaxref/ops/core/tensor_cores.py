"""The arithmetic of NVIDIA's tensor cores, bit for bit. ``docs/gpu.md`` describes it.

The parameters are those that Khattak and Mikaitis (arXiv 2512.07004) and MMA-Sim (arXiv
2511.10909) measured. Only 32-bit types are used, so JAX's 64-bit types may be disabled.
"""

import functools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxref.errors import JaxrefError
from jaxref.ops.core.arguments import Arguments
from jaxref.ops.core.guards import get_bits
from jaxref.ops.core.rounding import F32
from jaxref.ops.core.sharding import match_varying_axes
from jaxref.tensors import get_element_type

Hardware = Literal["v100", "a100", "ada", "h100", "b200"]

TF32_FRACTION_BITS = 10
PROMOTION_INTERVAL = 128
"""A conforming fp8 kernel adds its partial sums into float32 at least every this many terms."""


@dataclass(frozen=True)
class TensorCore:
    """How one GPU sums the products of one operand type."""

    block_length: int
    """The number of products that are aligned and added at once."""
    aligned_bits: int
    """The fraction bits that each term keeps, below the largest exponent in its block."""
    adds_accumulator_last: bool = False
    """Whether the accumulator is added to each block's sum by a float32 addition."""

    @property
    def result_bits(self) -> int:
        """The fraction bits that a block's sum keeps."""
        return min(self.aligned_bits, 23)

    @property
    def needs_promotion(self) -> bool:
        """Whether the running sum is narrower than float32."""
        return self.result_bits < 23


_AMPERE = {"f16": TensorCore(8, 24), "bf16": TensorCore(8, 24), "tf32": TensorCore(4, 24)}
_HOPPER = {"f16": TensorCore(16, 25), "bf16": TensorCore(16, 25), "tf32": TensorCore(8, 25)}
TENSOR_CORES: dict[str, dict[str, TensorCore]] = {
    "v100": {"f16": TensorCore(4, 23)},
    "a100": _AMPERE,
    "ada": {**_AMPERE, "fp8": TensorCore(16, 13)},
    "h100": {**_HOPPER, "fp8": TensorCore(32, 13)},
    "b200": {**_HOPPER, "fp8": TensorCore(32, 25, adds_accumulator_last=True)},
}
_OPERAND_KINDS = {
    "float32": "tf32",
    "float16": "f16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "fp8",
    "float8_e5m2": "fp8",
}
# The exponent given to a zero, so low that no product with it sets a block's alignment.
_ZERO_EXPONENT = -1000


def simulates_hardware(arguments: Arguments) -> bool:
    """Tell whether a call computes as a tensor core does, in its operands' own types."""
    return arguments.get("hardware") is not None


def find_tensor_cores(a_dtype: np.dtype, b_dtype: np.dtype) -> dict[str, TensorCore]:
    """Return, by hardware name, every unit that multiplies operands of these two types."""
    kind, other = (_OPERAND_KINDS.get(dtype.name, "") for dtype in (a_dtype, b_dtype))
    return {name: units[kind] for name, units in TENSOR_CORES.items() if kind == other in units}


def get_tensor_core(
    hardware: str, a_dtype: np.dtype, b_dtype: np.dtype, accumulator: np.dtype | None
) -> TensorCore:
    """Return the unit of ``hardware`` for these types, or raise if it has none."""
    units = find_tensor_cores(a_dtype, b_dtype)
    if hardware not in units:
        raise JaxrefError(
            f"hardware={hardware!r} cannot multiply {a_dtype.name} by {b_dtype.name}; the operands"
            f" must both be {' or both '.join(TENSOR_CORES[hardware])}"
        )
    if accumulator is not None and accumulator != F32 and not accumulator == a_dtype == np.float16:
        raise JaxrefError(
            f"a tensor core cannot add {a_dtype.name} products into {accumulator.name}; the"
            " accumulator must be float32, or float16 with float16 operands"
        )
    return units[hardware]


class _Unpacked(NamedTuple):
    """``significand * 2**exponent``. A subnormal has its type's minimum exponent."""

    significand: Array
    exponent: Array


def _make_power_of_two(exponent: Array) -> Array:
    return lax.bitcast_convert_type((jnp.maximum(exponent, -64) + 127) << 23, F32)


def _unpack(x: Array, fraction_bits: int = 23) -> _Unpacked:
    """Split floats by their bits, since XLA's arithmetic would flush the subnormals."""
    bits = get_bits(x.astype(F32))
    field = (bits >> 23) & 255
    significand_bits = ((bits & 0x7FFFFF) | (jnp.minimum(field, 1) << 23)) & -(
        1 << 23 - fraction_bits
    )
    stored_exponent = jnp.maximum(field, 1) - 127
    exponent = jnp.maximum(stored_exponent, get_element_type(x.dtype).min_exponent)
    significand = jnp.where(bits < 0, -significand_bits, significand_bits).astype(F32)
    return _Unpacked(
        significand * _make_power_of_two(stored_exponent - exponent - 23),
        jnp.where(significand_bits == 0, _ZERO_EXPONENT, exponent),
    )


def _pack(negative: Array, magnitude: Array, scale: Array, bits: int, dtype: np.dtype) -> Array:
    """Return ``magnitude * 2**scale`` in ``dtype``: float32 is truncated, and float16 rounded."""
    info, unsigned = get_element_type(dtype), np.uint32
    exponent = jnp.maximum(31 - lax.clz(magnitude).astype(np.int32) + scale, info.min_exponent)
    shift = exponent - min(bits, info.fraction_bits) - scale
    right, left = (jnp.maximum(count, 0).astype(unsigned) for count in (shift, -shift))
    if dtype != F32:
        half = unsigned(1) << right >> 1
        magnitude += jnp.where(right > 0, half - 1 + ((magnitude >> right) & 1), 0)
    significand_bits = magnitude >> right << left << max(info.fraction_bits - bits, 0)
    # The leading 1 of a normal number carries into the exponent field.
    encoded = (
        (exponent - info.min_exponent).astype(unsigned) << info.fraction_bits
    ) + significand_bits
    infinity = (1 << (info.bits - 1)) - (1 << info.fraction_bits)
    encoded = jnp.minimum(encoded, infinity) | (negative.astype(unsigned) << info.bits - 1)
    encoded = jnp.where(significand_bits == 0, 0, encoded)
    return lax.bitcast_convert_type(encoded.astype(f"uint{info.bits}"), dtype)


def _add_block(unit: TensorCore, accumulator: Array, columns: _Unpacked, rows: _Unpacked) -> Array:
    """Add one block of products to the accumulator."""
    terms = [
        _Unpacked(
            columns.significand[k] * rows.significand[k], columns.exponent[k] + rows.exponent[k]
        )
        for k in range(len(rows.exponent))
    ]
    if not unit.adds_accumulator_last:
        terms.append(_unpack(accumulator))
    scale = functools.reduce(jnp.maximum, (term.exponent for term in terms)) - unit.aligned_bits
    # Converting to an integer truncates toward zero.
    aligned = [(x * _make_power_of_two(exponent - scale)).astype(np.int32) for x, exponent in terms]
    # The sum may need 33 bits with its sign. Each half fits in int32, and the magnitude in uint32.
    even, odd = (sum(aligned[start::2], jnp.zeros_like(scale)) for start in (0, 1))
    negative = even < -odd
    magnitude = jnp.where(negative, -even - odd, even + odd).view(np.uint32)
    result = _pack(negative, magnitude, scale, unit.result_bits, accumulator.dtype)
    if unit.adds_accumulator_last:
        return jnp.where(result == 0, accumulator, accumulator + result)
    return jnp.where(jnp.isinf(accumulator), accumulator, result)


def _split_terms(x: Array, length: int) -> Array:
    """Split the leading axis into chunks of ``length``, and pad the last chunk with zeros."""
    x = jnp.pad(x, [(0, -len(x) % length)] + [(0, 0)] * (x.ndim - 1))
    return x.reshape(len(x) // length, length, *x.shape[1:])


def _add_in_order(unit: TensorCore, accumulator: Array, columns: Array, rows: Array) -> Array:
    length = min(unit.block_length, max(len(rows), 1))
    blocks = [_unpack(_split_terms(x, length), TF32_FRACTION_BITS) for x in (columns, rows)]
    return lax.scan(lambda sums, x: (_add_block(unit, sums, *x), None), accumulator, blocks)[0]


def _keep_non_finite(x: Array) -> Array:
    """Replace each finite value by its sign, so that a matmul finds the NaNs and infinities."""
    return jnp.where(jnp.isfinite(x), jnp.sign(_unpack(x).significand), x.astype(F32))


def _multiply_in_float32(a: Array, b: Array) -> Array:
    return jnp.matmul(a.astype(F32), b.astype(F32), precision=lax.Precision.HIGHEST)


def to_outer_factors(a: Array, b: Array) -> tuple[Array, Array]:
    """Return a's columns and b's rows along a leading axis, shaped to multiply each other."""
    rank = max(a.ndim, b.ndim)
    a, b = (lax.expand_dims(each, range(rank - each.ndim)) for each in (a, b))
    return jnp.moveaxis(a, -1, 0)[..., None], jnp.moveaxis(b, -2, 0)[..., None, :]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def multiply_accumulate(unit: TensorCore, promote: bool, a: Array, b: Array, c: Array) -> Array:
    """Return ``a @ b + c`` in c's type, as ``unit`` computes it with K in order.

    With ``promote``, each chunk of ``PROMOTION_INTERVAL`` terms starts from zero, and its sum is
    added to ``c`` in float32.
    """
    non_finite = _multiply_in_float32(_keep_non_finite(a), _keep_non_finite(b)) + _keep_non_finite(
        c
    )
    c = match_varying_axes(jnp.broadcast_to(c, non_finite.shape), non_finite)
    factors = to_outer_factors(a, b)

    def add_chunk(sums: Array, chunk: list[Array]) -> tuple[Array, None]:
        return sums + _add_in_order(unit, jnp.zeros_like(sums), *chunk), None

    if promote:
        result = lax.scan(add_chunk, c, [_split_terms(x, PROMOTION_INTERVAL) for x in factors])[0]
    else:
        result = _add_in_order(unit, c, *factors)
    return jnp.where(jnp.isfinite(non_finite), result, non_finite.astype(c.dtype))


@multiply_accumulate.defjvp
def _multiply_accumulate_jvp(
    unit: TensorCore, promote: bool, primals: tuple[Array, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    def compute_in_float32(a: Array, b: Array, c: Array) -> Array:
        return (_multiply_in_float32(a, b) + c.astype(F32)).astype(c.dtype)

    result = multiply_accumulate(unit, promote, *primals)
    return result, jax.jvp(compute_in_float32, primals, tangents)[1]
