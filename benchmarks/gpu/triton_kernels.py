"""Triton kernels in the style of the Triton tutorials, with every option at its default."""

import torch
import triton
import triton.language as tl

TILE = 64


@triton.jit
def _accumulate_tile(
    a, b, c, m, n, k, TILE: tl.constexpr, HALF: tl.constexpr, INTERVAL: tl.constexpr
):
    rows, columns = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    in_bounds = (rows < m) & (columns < n)
    sums = tl.load(c + rows * n + columns, in_bounds, 0.0)
    for start in range(0, k, TILE):
        index, valid = rows * k + start + columns, start + columns < k
        left = tl.load(a + index, valid & (rows < m), 0.0)
        right = tl.trans(tl.load(b + index, valid & (rows < n), 0.0))
        if HALF:
            sums = tl.dot(left, right, sums, out_dtype=tl.float16)
        else:
            sums = tl.dot(left, right, sums, max_num_imprecise_acc=INTERVAL)
    tl.store(c + rows * n + columns, sums, in_bounds)


@triton.jit
def _normalize_row(x, y, length, WIDTH: tl.constexpr):
    index = tl.program_id(0) * length + tl.arange(0, WIDTH)
    valid = tl.arange(0, WIDTH) < length
    scores = tl.load(x + index, valid, -float("inf")).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores, 0))
    tl.store(y + index, weights / tl.sum(weights, 0), valid)


def run_matmul(a, b, c=None, promotion_interval=None):
    """Return ``a @ b.T + c``, in one pass over K. ``a`` and ``b`` have at most ``TILE`` rows."""
    c = torch.zeros(len(a), len(b), device=a.device) if c is None else c.clone()
    half = c.dtype == torch.float16
    _accumulate_tile[(1,)](a, b, c, *c.shape, a.shape[1], TILE, half, promotion_interval)
    return c


def run_softmax(x):
    y = torch.empty_like(x)
    _normalize_row[(len(x),)](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y
