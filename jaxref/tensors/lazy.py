"""Arrays that are decoded on demand, so that a file need not fit in memory."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Box: TypeAlias = tuple[slice, ...]
"""One ``start:stop`` for each axis."""

MAX_BOX_SIZE = 1 << 16
"""The number of elements decoded per call. The temporary arrays then fit in the CPU cache."""


def split_into_boxes(shape: tuple[int, ...], max_size: int = MAX_BOX_SIZE) -> Iterator[Box]:
    """Partition ``shape`` into boxes of at most ``max_size`` elements, in row-major order.

    >>> [np.arange(6).reshape(2, 3)[box].tolist() for box in split_into_boxes((2, 3), 2)]
    [[[0, 1]], [[2]], [[3, 4]], [[5]]]
    """
    if 0 in shape:
        return iter(())
    box_shape = [max(max_size // math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape))]
    axis_slices = (
        [slice(start, min(start + box_extent, extent)) for start in range(0, extent, box_extent)]
        for extent, box_extent in zip(shape, box_shape, strict=True)
    )
    return itertools.product(*axis_slices)


@dataclass(frozen=True, eq=False)
class LazyArray:
    """A read-only array whose values ``read`` returns, one box per call.

    Slicing reads only the selected elements, and ``np.asarray`` reads all of them.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Box], np.ndarray]

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def astype(self, dtype: Any) -> np.ndarray:
        """Read all the values, as ``dtype``."""
        return self[()].astype(dtype, copy=False)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return self.astype(self.dtype if dtype is None else dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        key = key if isinstance(key, tuple) else (key,)
        if not all(type(x) is int or (isinstance(x, slice) and x.step is None) for x in key):
            return self[()][key]
        key += (slice(None),) * (self.ndim - len(key))
        selections = [range(extent)[x] for extent, x in zip(self.shape, key, strict=True)]
        ranges = [x if isinstance(x, range) else range(x, x + 1) for x in selections]
        values = np.empty([len(axis_range) for axis_range in ranges], self.dtype)
        for box in split_into_boxes(values.shape):
            subranges = (
                axis_range[axis_slice] for axis_range, axis_slice in zip(ranges, box, strict=True)
            )
            values[box] = self.read(
                tuple(slice(subrange.start, subrange.stop) for subrange in subranges)
            )
        return values.reshape([len(x) for x in selections if isinstance(x, range)])


Array: TypeAlias = np.ndarray | LazyArray


def read_box(array: Array, box: Box) -> np.ndarray:
    """Return the elements of ``array`` in ``box``, in native byte order."""
    values = array.read(box) if isinstance(array, LazyArray) else array[(*box, ...)]
    return np.asarray(values, None if values.dtype.isnative else values.dtype.newbyteorder("="))
