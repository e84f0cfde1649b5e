"""Sliding-window geometry, shared by convolution and pooling. Arrays here are NXC."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxref.errors import JaxrefError
from jaxref.ops.core.rounding import Operand

PerAxis: TypeAlias = int | Sequence[int]
"""One integer for all spatial axes, or one for each."""

Padding: TypeAlias = str | int | Sequence[int] | Sequence[Sequence[int]]
"""``"VALID"``, ``"SAME"``, ``"SAME_UPPER"``, ``"SAME_LOWER"``, a number, or for each spatial axis
a number or a ``(before, after)`` pair."""

Pads: TypeAlias = tuple[tuple[int, int], ...]

# Up to this many taps, one slice each is the fastest form. Above it, compilation is slow.
UNROLLED_TAPS = 49


@dataclass(frozen=True)
class Window:
    """A window that slides over ``sizes``. Every field has one entry for each spatial axis."""

    sizes: tuple[int, ...]
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads

    @property
    def spans(self) -> tuple[int, ...]:
        """The extent of the dilated kernel."""
        return compute_spans(self.kernel, self.dilations)

    @property
    def padded(self) -> tuple[int, ...]:
        """The extent of the padded input."""
        return tuple(size + sum(pad) for size, pad in zip(self.sizes, self.pads, strict=True))

    @property
    def outputs(self) -> tuple[int, ...]:
        """The number of window positions."""
        axes = zip(self.padded, self.spans, self.strides, strict=True)
        return tuple((padded - span) // stride + 1 for padded, span, stride in axes)

    @property
    def taps(self) -> int:
        """The number of elements in the window."""
        return math.prod(self.kernel)

    def positions(self, axis: int) -> np.ndarray:
        """Return the ``[output, tap]`` input positions along an axis; padding is out of range."""
        starts = np.arange(self.outputs[axis]) * self.strides[axis] - self.pads[axis][0]
        return starts[:, None] + np.arange(self.kernel[axis]) * self.dilations[axis]

    def pad(self, x: Array, fill: Operand) -> Array:
        """Pad ``x`` with ``fill``. Negative padding crops."""
        config = [(0, 0, 0), *((*pad, 0) for pad in self.pads), (0, 0, 0)]
        padded = lax.pad(x, jnp.asarray(fill).astype(x.dtype).reshape(()), config)
        # XLA would read the middle tap from x itself, and compute x a second time to do so.
        return lax.optimization_barrier(padded) if any(map(any, self.pads)) else padded

    def slices(self, padded: Array) -> Iterator[Array]:
        """Yield, for each tap in row-major order, its input values at every window position."""
        for tap in itertools.product(*map(range, self.kernel)):
            starts = [index * step for index, step in zip(tap, self.dilations, strict=True)]
            axes = zip(starts, self.outputs, self.strides, strict=True)
            stops = [start + (count - 1) * stride + 1 for start, count, stride in axes]
            limit = (padded.shape[0], *stops, padded.shape[-1])
            yield lax.slice(padded, (0, *starts, 0), limit, (1, *self.strides, 1))

    def patches(self, padded: Array) -> Array:
        """Return the contents of every window, as ``[N, *outputs, taps, C]``."""
        shape = (padded.shape[0], *self.outputs, self.taps, padded.shape[-1])
        if self.kernel == self.padded:
            return padded.reshape(shape)
        if self.taps <= UNROLLED_TAPS:
            # Slicing one axis at a time gives fewer and longer slices than one per tap.
            for axis in reversed(range(len(self.sizes))):
                stride, step = self.strides[axis], self.dilations[axis]
                length = (self.outputs[axis] - 1) * stride + 1
                taps = range(0, self.spans[axis], step)
                tap_slices = [
                    lax.slice_in_dim(padded, x, x + length, stride, axis + 1) for x in taps
                ]
                padded = jnp.concatenate(tap_slices, -1)
            return padded.reshape(shape)
        rank = len(self.sizes)
        for axis in reversed(range(rank)):
            starts = self.strides[axis] * jnp.arange(self.outputs[axis])
            indices = starts[:, None] + self.dilations[axis] * jnp.arange(self.kernel[axis])
            padded = jnp.take(padded, indices, axis + 1, mode="clip")
        order = (0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2), 2 * rank + 1)
        return padded.transpose(order).reshape(shape)


def compute_spans(kernel: Sequence[int], dilations: Sequence[int]) -> tuple[int, ...]:
    """Return the extent that each axis of a dilated kernel covers."""
    return tuple((size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True))


def expand_per_axis(name: str, value: PerAxis, rank: int, lowest: int = 1) -> tuple[int, ...]:
    """Return one number for each spatial axis."""
    values = (value,) * rank if isinstance(value, int) else tuple(value)
    if len(values) != rank or any(each < lowest for each in values):
        raise JaxrefError(
            f"{name}={value} must be one number, or {rank} (one per spatial axis), each at least"
            f" {lowest}"
        )
    return values


def resolve_padding(padding: Padding, same_totals: Sequence[int]) -> Pads:
    """Return a ``(before, after)`` pair per axis. SAME padding splits ``same_totals``."""
    rank = len(same_totals)
    if isinstance(padding, str):
        upper = tuple((max(total, 0) // 2, (max(total, 0) + 1) // 2) for total in same_totals)
        lower = tuple((after, before) for before, after in upper)
        pads_by_mode = {
            "VALID": ((0, 0),) * rank,
            "SAME": upper,
            "SAME_UPPER": upper,
            "SAME_LOWER": lower,
        }
        if padding.upper() not in pads_by_mode:
            raise JaxrefError(f"padding={padding!r} is not one of {', '.join(pads_by_mode)}")
        return pads_by_mode[padding.upper()]
    entries: Any = (padding,) * rank if isinstance(padding, int) else padding
    pads = [(entry, entry) if isinstance(entry, int) else tuple(entry) for entry in entries]
    if len(pads) != rank or any(len(pad) != 2 for pad in pads):
        raise JaxrefError(
            f"padding={padding} needs a number or a (before, after) pair for each of {rank}"
            " spatial axes"
        )
    return tuple((pad[0], pad[1]) for pad in pads)


def make_window(
    sizes: Sequence[int], kernel: PerAxis, strides: PerAxis, dilations: PerAxis, padding: Padding
) -> Window:
    """Validate the attributes of a sliding window, and resolve its padding.

    >>> make_window([6], 3, 2, 1, "SAME").pads
    ((0, 1),)
    """
    rank = len(sizes)
    if not rank:
        raise JaxrefError("needs 1 to 3 spatial axes, beside the batch and the channels")
    kernel, strides = (
        expand_per_axis("kernel", kernel, rank),
        expand_per_axis("strides", strides, rank),
    )
    dilations = expand_per_axis("dilations", dilations, rank)
    axes = zip(sizes, strides, compute_spans(kernel, dilations), strict=True)
    totals = [(-(-size // stride) - 1) * stride + span - size for size, stride, span in axes]
    return Window(tuple(sizes), kernel, strides, dilations, resolve_padding(padding, totals))


def require_fit(window: Window) -> Window:
    """Return ``window``, or raise ``JaxrefError`` if it has no output position."""
    if min(window.outputs) < 1:
        raise JaxrefError(
            f"the window spans {list(window.spans)}, more than the padded input's"
            f" {list(window.padded)}"
        )
    return window
