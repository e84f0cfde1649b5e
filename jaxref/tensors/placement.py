"""The offset of each element of a tensor in its buffer: strides, and oneDNN's format tags."""

import string
from dataclasses import dataclass

import numpy as np

from jaxref.errors import JaxrefError
from jaxref.tensors.layout import expand_layout, list_stored_axes, parse_format_tag
from jaxref.tensors.lazy import Box
from jaxref.tensors.spec import TensorSpec

BLOCKED = "blocked"
"""The tag of a blocked layout whose block sizes are unknown."""


@dataclass(frozen=True)
class Placement:
    """Each axis index as mixed-radix digits: an ``(extent, stride)`` per digit, innermost first.

    An unblocked axis has one digit. The channel axis of ``nChw16c`` has two: ``c % 16`` and ``c //
    16``.
    """

    digits: tuple[tuple[tuple[int, int], ...], ...]

    @property
    def strides(self) -> tuple[int, ...] | None:
        """The stride of each axis, or None if any axis is blocked."""
        is_unblocked = all(len(axis) == 1 for axis in self.digits)
        return tuple(axis[0][1] for axis in self.digits) if is_unblocked else None

    @property
    def span(self) -> int:
        """The largest offset plus 1, or 0 for an empty tensor."""
        if any(extent == 0 for axis in self.digits for extent, _ in axis):
            return 0
        return 1 + sum((extent - 1) * stride for stride, extent in self._sort_digits())

    @property
    def allocated_size(self) -> int:
        """The element count that oneDNN allocates, which includes the last row's padding."""
        return self.span and max([self.span, *(stride * n for stride, n in self._sort_digits())])

    @property
    def overlaps(self) -> bool:
        """Whether a stride is at most the largest offset of the digits with smaller strides."""
        max_offset = 0
        for stride, extent in self._sort_digits():
            if stride <= max_offset:
                return self.span > 0
            max_offset += (extent - 1) * stride
        return False

    def compute_offsets(self, box: Box) -> np.ndarray:
        """Return the offset of each element of ``box``, in elements."""
        offsets = np.zeros((), np.int64)
        for axis_slice, (*blocks, (_, outer)) in zip(box, self.digits, strict=True):
            index, inner = np.arange(axis_slice.start, axis_slice.stop), np.zeros((), np.int64)
            for extent, stride in blocks:
                index, inner = index // extent, inner + index % extent * stride
            offsets = offsets[..., None] + (index * outer + inner)
        return offsets

    def _sort_digits(self) -> list[tuple[int, int]]:
        return sorted((stride, n) for axis in self.digits for n, stride in axis if n > 1)


def get_placement(spec: TensorSpec) -> Placement:
    """Return the placement that a tensor's strides or tag describe. The default is row-major.

    >>> get_placement(TensorSpec("x", (2, 3, 4, 5), "f32", "NCHW", tag="NHWC")).strides
    (60, 1, 15, 3)
    >>> get_placement(TensorSpec("x", (1, 3, 2, 2), "f32", "NCHW", tag="nChw16c")).allocated_size
    64
    """
    if spec.strides is not None:
        if spec.tag is not None:
            raise JaxrefError(f"has both strides and the layout {spec.tag}; pass only one")
        if len(spec.strides) != spec.rank or not all(0 <= x < 1 << 59 for x in spec.strides):
            raise JaxrefError(
                f"strides {list(spec.strides)} must be one value in [0, 2**59) for each axis of"
                f" shape {list(spec.shape)}"
            )
        return Placement(tuple((pair,) for pair in zip(spec.shape, spec.strides, strict=True)))
    order, blocks = (list(range(spec.rank)), []) if spec.tag is None else _parse_tag(spec.tag, spec)
    digits: list[list[tuple[int, int]]] = [[] for _ in spec.shape]
    stride = 1
    for axis, extent in reversed(list_stored_axes(spec.shape, order, blocks)):
        digits[axis].append((extent, stride))
        stride *= extent
    return Placement(tuple(map(tuple, digits)))


def _parse_tag(tag: str, spec: TensorSpec) -> tuple[list[int], list[tuple[int, int]]]:
    """Return the axis order of ``tag``, outermost first, and its blocks as ``(axis, extent)``."""
    if tag == BLOCKED:
        raise JaxrefError("has blocks of an unknown size; specify its layout, such as nChw16c")
    logical_layout, outer, blocks = parse_format_tag(tag)
    names, letters = _resolve_axis_names(logical_layout or spec.layout, outer, tag, spec)
    return [names.index(x) for x in letters], [(names.index(x), n) for x, n in blocks]


def _resolve_axis_names(
    layout: str | None, letters: str, tag: str, spec: TensorSpec
) -> tuple[str, str]:
    """Return a letter for each logical axis, and the tag's ``letters`` with any x expanded."""
    names, explicit_letters = string.ascii_lowercase[: spec.rank], letters.replace("x", "", 1)
    if "".join(sorted(explicit_letters)) == string.ascii_lowercase[: len(explicit_letters)]:
        letters = letters.replace("x", names[len(explicit_letters) :])
        if len(letters) != spec.rank:
            raise JaxrefError(
                f"layout {tag} has {len(letters)} axes, but the tensor has {spec.rank}"
            )
        return names, letters
    letters = expand_layout(letters, spec.rank).lower()
    if layout is None:
        conventional_order = "".join(sorted(letters, key="ngoicdhw".find)).upper()
        raise JaxrefError(
            f"its axes have no names, so layout {tag} is ambiguous. If its shape"
            f" {list(spec.shape)} is in the order {conventional_order},"
            f" write {conventional_order}:{tag}"
        )
    names = expand_layout(layout, spec.rank).lower()
    if set(names) != set(letters):
        raise JaxrefError(f"its axes are {names.upper()}, but layout {tag} has different axes")
    return names, letters
