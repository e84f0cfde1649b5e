"""Conforming kernels in plain NumPy, independent of ``jaxref.ops``.

Each computes in the type of its operands, from IEEE operations and correctly rounded functions, so
its errors are the same on every platform. In ``numpy.longdouble`` it gives the exact result.
"""

import math

import numpy as np

PI = 4 * np.arctan(np.longdouble(1))
LN2 = np.log(np.longdouble(2))


def round_correctly(function):
    """Return ``function`` evaluated in ``longdouble`` and rounded to its first operand's type."""
    return lambda x, *rest: function(x.astype(np.longdouble), *rest).astype(x.dtype)


def _sum_erf_series(x):
    """Abramowitz and Stegun 7.1.6, which converges in 120 terms for ``abs(x) < 6``."""
    term, total, ratio = x.copy(), x.copy(), 2 * x * x
    for index in range(1, 120):
        term *= ratio / (2 * index + 1)
        total += term
    return 2 / np.sqrt(PI) * np.exp(-x * x) * total


exp, exp2, expm1, log, log2, log1p, power, sin, cos, tanh, erf = map(
    round_correctly,
    (
        *(np.exp, np.exp2, np.expm1, np.log, np.log2, np.log1p, np.power),
        *(np.sin, np.cos, np.tanh, _sum_erf_series),
    ),
)


def round_like(constant, x):
    return np.asarray(constant, np.longdouble).astype(x.dtype)


def exp_by_exp2(x):
    """``2 ** (x * log2(e))``, as on GPUs."""
    return exp2(x * round_like(1 / LN2, x))


def exp_by_polynomial(x):
    """oneDNN's range reduction and polynomial of degree 5, which are accurate for float32."""
    if x.dtype != np.float32:
        return exp(x)
    exponent = np.floor(x * round_like(1 / LN2, x) + 0.5)
    # The reduction is one fused multiply-add.
    reduced = (x - exponent.astype(np.float64) * round_like(LN2, x)).astype(x.dtype)
    coefficients = [0.00828929059, 0.0418978221, 0.166676521, 0.499991506, 0.999999701, 1]
    return np.ldexp(np.polyval(np.float32(coefficients), reduced), exponent.astype(int))


EXPONENTIALS = (exp, exp_by_exp2, exp_by_polynomial)


def erf_by_polynomial(x):
    """Abramowitz and Stegun 7.1.26, which is accurate for float32."""
    if x.dtype != np.float32:
        return erf(x)
    t = 1 / (1 + 0.3275911 * np.abs(x))
    coefficients = [1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0]
    return np.sign(x) * (1 - np.polyval(np.float32(coefficients), t) * exp_by_polynomial(-x * x))


def log_by_reduction(x):
    """``n * log(2) + log(m)`` with ``m`` in 0.5..1, whose terms cancel for ``x`` just above 1."""
    significand, exponent = np.frexp(x)
    return exponent.astype(x.dtype) * round_like(LN2, x) + log(significand)


def log1p_by_log(x):
    """Goldberg's ``x * log(1 + x) / ((1 + x) - 1)``."""
    return x * log(1 + x) / ((1 + x) - 1)


def rsqrt_by_newton(x):
    """One Newton step from an estimate that has half of the bits, as after ``rsqrtps``."""
    significand, exponent = np.frexp(1 / np.sqrt(x))
    scale = 2.0 ** (np.finfo(x.dtype).nmant // 2 + 1)
    estimate = np.ldexp(np.round(significand * scale) / scale, exponent)
    return estimate * (1.5 - 0.5 * x * estimate * estimate)


def evaluate_in_turns(function, x):
    """Scale ``x`` by a rounded ``1 / (2 * pi)`` and evaluate a function of turns, as GPUs do."""
    turns = x * round_like(1 / (2 * PI), x)
    return function(2 * PI * turns.astype(np.longdouble)).astype(x.dtype)


def sigmoid(x, exp=exp):
    return 1 / (1 + exp(-x))


def sigmoid_by_symmetry(x, exp=exp):
    """``1 - sigmoid(-x)`` for positive ``x``, as in oneDNN."""
    power = exp(-np.abs(x))
    return np.where(x > 0, 1 - power / (power + 1), power / (power + 1))


def softplus(x):
    return np.maximum(x, 0) + log1p(exp(-np.abs(x)))


def softplus_by_reduction(x):
    """``n * log(2) + log(2**-n + exp(r))`` with ``x = n * log(2) + r``, as in oneDNN."""
    exponent = np.round(x * round_like(1 / LN2, x))
    offset = exponent * round_like(LN2, x)
    return offset + log_by_reduction(exp2(-exponent) + exp_by_polynomial(x - offset))


def gelu(x, erf=erf):
    return x / 2 * (1 + erf(x * round_like(1 / np.sqrt(np.longdouble(2)), x)))


def gelu_by_tanh(x, tanh=tanh):
    return x / 2 * (1 + tanh(round_like(np.sqrt(2 / PI), x) * (x + 0.044715 * x * x * x)))


def tanh_by_sigmoid(x):
    return 2 * sigmoid(2 * x, exp_by_polynomial) - 1


def sum_sequentially(terms):
    """Sum the last axis from left to right, keeping it with extent 1."""
    return np.cumsum(terms, -1, terms.dtype)[..., -1:]


def average(x):
    return sum_sequentially(x) * round_like(1 / np.longdouble(x.shape[-1]), x)


def multiply_matrices(a, b, start=None):
    """Sum the rounded products in order, from ``start`` or zero."""
    total = 0 if start is None else start
    for column, row in zip(np.moveaxis(a, -1, 0), b, strict=True):
        total = total + column[..., None] * row
    return total


def extract_windows(x, length, fill=0):
    """Return the centered windows along axis 1 of ``[N, X, C]``, as ``[N, X, C, length]``."""
    padded = np.pad(x, [(0, 0), (length // 2,) * 2, (0, 0)], constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, length, 1)


def correlate(x, w):
    """Convolve NXC data with XIO weights, with SAME padding."""
    patches = extract_windows(x, len(w)).swapaxes(-1, -2).reshape(*x.shape[:2], -1)
    return multiply_matrices(patches, w.reshape(-1, w.shape[-1]))


def correlate_transposed(x, w):
    return correlate(x, w[::-1].swapaxes(1, 2))


def correlate_directly(x, w):
    """Convolve NCHW data with OIHW weights, without padding."""
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[2:], (2, 3))
    return np.einsum("ncyxij,ocij->noyx", windows, w)


def correlate_by_winograd(x, w):
    """Lavin and Gray's F(4x4, 3x3), for one 6x6 tile of NCHW data and OIHW weights."""
    data_rows = "4 0 -5 0 1 0  0 -4 -4 1 1 0  0 4 -4 -1 1 0  0 -2 -1 2 1 0  0 2 -1 -2 1 0"
    bt = np.array(f"{data_rows}  0 4 0 -5 0 1".split(), x.dtype).reshape(6, 6)
    g = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], x.dtype)
    at = np.array("1 1 1 1 1 0  0 1 -1 2 -2 0  0 1 1 4 4 0  0 1 -1 8 -8 1".split(), x.dtype)

    def transform(matrix, tiles):
        return multiply_matrices(multiply_matrices(tiles, matrix.T).mT, matrix.T).mT

    products = transform(bt, x)[:, None] * transform(g / 24, w)
    return transform(at.reshape(4, 6), sum_sequentially(np.moveaxis(products, 2, -1))[..., 0])


def transform_directly(real, imag):
    """The real part of a 2-D DFT as one sum, with angles that are not reduced modulo ``2 * pi``."""
    height, width = real.shape[-2:]
    rows, columns = np.indices((height, width), real.dtype).reshape(2, -1)
    turns = np.outer(rows, rows) / height + np.outer(columns, columns) / width
    angles = round_like(2 * PI, real) * turns
    factors = np.concatenate([real, imag], -2).reshape(len(real), -1)
    return multiply_matrices(factors, np.vstack([cos(angles), sin(angles)])).reshape(real.shape)


def resize(x, size, cubic=False):
    """Interpolate the last axis at half-pixel positions that are computed in the type of ``x``."""
    scale = round_like(x.shape[-1], x) / size
    positions = (np.arange(size, dtype=x.dtype) + 0.5) * scale - 0.5
    total = 0
    for offset in range(-1, 3) if cubic else range(2):
        indices = np.floor(positions) + offset
        d = np.abs(positions - indices)
        near, far = (1.25 * d - 2.25) * d * d + 1, ((-0.75 * d + 3.75) * d - 6) * d + 3
        weights = np.where(d <= 1, near, far) if cubic else 1 - d
        total = total + x[..., np.clip(indices.astype(int), 0, x.shape[-1] - 1)] * weights
    return total


def normalize(x, gamma=1, beta=0, mean=None, variance=None, *, epsilon=1e-5, fold=False):
    """Normalize the last axis in two passes. ``fold`` applies the result as ``x * a + b``."""
    mean = average(x) if mean is None else mean
    variance = average(np.square(x - mean)) if variance is None else variance
    scale = gamma * rsqrt_by_newton(variance + epsilon)
    return x * scale + (beta - mean * scale) if fold else (x - mean) * scale + beta


def normalize_backward(dy, x):
    centered = x - average(x)
    scale = rsqrt_by_newton(average(np.square(centered)) + 1e-5)
    normalized = centered * scale
    return scale * (dy - average(dy) - normalized * average(dy * normalized))


def softmax(x, exp=exp):
    exponentials = exp(x - x.max(-1, keepdims=True))
    return exponentials * (1 / sum_sequentially(exponentials))


def log_softmax(x, exp=exp):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - log(sum_sequentially(exp(shifted)))


def log_sum_exp(x, exp=exp):
    row_max = x.max(-1, keepdims=True)
    return row_max + log(sum_sequentially(exp(x - row_max)))


def subtract_logsumexp(x):
    return x - log_sum_exp(x)


def rotate_halves(x, cos, sin):
    first, second = np.split(x, 2, -1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def scatter(ufunc, x, indices, updates):
    """Combine ``updates`` into the last axis of ``x``, in order."""
    result = x.copy()
    ufunc.at(result, (np.arange(len(x))[:, None], indices), updates)
    return result


def truncate_fraction(x, bit_count):
    significand, exponent = np.frexp(x)
    scale = math.ldexp(2, bit_count)
    return np.ldexp(np.trunc(significand * scale) / scale, exponent)


def transpose_linear(function):
    """Return the gradient kernel of a linear function of axis 1, which is the last or before it."""

    def compute_gradient(dy, x):
        basis = np.eye(x.shape[1], dtype=x.dtype).reshape(x.shape[1], *x.shape[1:])
        weights = function(basis).reshape(len(basis), -1)
        return multiply_matrices(dy.reshape(len(dy), -1), weights.T).reshape(x.shape)

    return compute_gradient
