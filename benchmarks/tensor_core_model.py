"""A plain NumPy model of NVIDIA's tensor cores, in float64, independent of ``jaxref.ops``."""

import ml_dtypes
import numpy as np

# (products per block, retained fraction bits) by GPU and operand size in bytes.
PARAMETERS = {
    "v100": {2: (4, 23)},
    "a100": {2: (8, 24), 4: (4, 24)},
    "ada": {2: (8, 24), 4: (4, 24), 1: (16, 13)},
    "h100": {2: (16, 25), 4: (8, 25), 1: (32, 13)},
    "b200": {2: (16, 25), 4: (8, 25), 1: (32, 25)},
}


def get_exponents(x, dtype):
    exponents = np.maximum(np.frexp(x)[1] - 1, ml_dtypes.finfo(dtype).minexp)
    return np.where(x == 0, -500, exponents)


def truncate_fraction(x, exponents, bit_count):
    quantum = np.ldexp(1.0, np.maximum(exponents - bit_count, -1000))
    return np.trunc(x / quantum) * quantum


def multiply_matrices(a, b, hardware, c=0.0):
    """Return ``a @ b + c`` for finite matrices, in float32, in one pass over K."""
    length, bit_count = PARAMETERS[hardware][a.dtype.itemsize]
    adds_last = hardware == "b200" and a.dtype.itemsize == 1
    factors = [x.astype(np.float64) for x in (a, b)]
    exponents = [get_exponents(x, y.dtype) for x, y in zip(factors, (a, b), strict=True)]
    left, right = (truncate_fraction(x, e, 10) for x, e in zip(factors, exponents, strict=True))
    result = np.zeros((len(a), b.shape[1])) + c
    for start in range(0, len(b), length):
        block = slice(start, start + length)
        products = left[:, block, None] * right[block]
        max_exponents = (exponents[0][:, block, None] + exponents[1][block]).max(1)
        accumulator = np.zeros_like(result) if adds_last else result
        max_exponents = np.maximum(max_exponents, get_exponents(accumulator, np.float32))
        sums = truncate_fraction(products, max_exponents[:, None], bit_count).sum(
            1
        ) + truncate_fraction(accumulator, max_exponents, bit_count)
        sums = truncate_fraction(sums, get_exponents(sums, np.float32), min(bit_count, 23))
        result = (result + sums).astype(np.float32).astype(np.float64) if adds_last else sums
    return result.astype(np.float32)


def multiply_in_parts(a, b, hardware, part_length):
    """Return ``a @ b``, adding the sums of each ``part_length`` terms in float32."""
    parts = (slice(start, start + part_length) for start in range(0, len(b), part_length))
    return sum(multiply_matrices(a[:, part], b[part], hardware) for part in parts)
