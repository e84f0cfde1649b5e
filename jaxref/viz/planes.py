"""Slicing a tensor of any rank into planes that fit a plot, without losing its worst element."""

import math
from dataclasses import dataclass

import numpy as np

from jaxref.errors import JaxrefError
from jaxref.tensors import TensorSpec, expand_layout


def get_axis_names(spec: TensorSpec) -> list[str]:
    """Return a letter for each axis if the layout is known, and else its number."""
    if spec.layout is None:
        return [f"axis {axis}" for axis in range(spec.rank)]
    return list(expand_layout(spec.layout, spec.rank))


def find_channel_axis(spec: TensorSpec) -> int | None:
    """Return the axis of the channels, which is the last if the layout names none."""
    names = get_axis_names(spec)
    last = spec.rank - 1 if spec.rank else None
    return next((names.index(name) for name in "CO" if name in names), last)


def get_plane_axes(spec: TensorSpec) -> tuple[int | None, int | None]:
    """Return the vertical and horizontal axes of a plane: the spatial ones, or else the last.

    >>> get_plane_axes(TensorSpec("x", (1, 8, 8, 4), "f32", "NXC"))
    (1, 2)
    >>> get_plane_axes(TensorSpec("x", (1, 10), "f32"))
    (None, 1)
    """
    names = get_axis_names(spec)
    nontrivial = [axis for axis in range(spec.rank) if spec.shape[axis] > 1]
    ranked = [None, None, *sorted(nontrivial, key=lambda axis: names[axis] in ("D", "H", "W"))]
    return ranked[-2], ranked[-1]


@dataclass(frozen=True)
class PlaneSelection:
    """Which elements of a tensor are drawn, and where."""

    spec: TensorSpec
    flat_indices: np.ndarray
    """``[planes, rows, columns]``: the row-major index of the element in each cell."""
    labels: tuple[str, ...]
    extents: tuple[int, int]
    """The height and width of a plane, in elements."""
    block: tuple[int, int]
    """The height and width of the block of elements that one cell represents."""
    plane_count: int
    """The number of planes in the tensor, including those that are not drawn."""

    def take(self, values: np.ndarray) -> np.ndarray:
        """Return the drawn elements of an array with the tensor's shape."""
        return np.broadcast_to(values, self.spec.shape).flat[self.flat_indices]

    def describe_omissions(self, adjective: str) -> list[str]:
        """Describe the downsampling. ``adjective``, such as "worst", describes what was kept."""
        notes = []
        if len(self.labels) < self.plane_count:
            notes.append(f"the {len(self.labels)} {adjective} of {self.plane_count:,} planes")
        if self.block != (1, 1):
            notes.append(f"each cell is the {adjective} of {self.block[0]:,} x {self.block[1]:,}")
        return notes


def arrange_planes(plane_count: int, extents: tuple[int, int]) -> tuple[int, int, float]:
    """Return the rows and columns of a grid of planes, and a plane's height over its width."""
    ratio = float(np.clip(extents[0] / extents[1], 1 / 8, 2))
    columns = min(math.ceil(math.sqrt(plane_count * ratio)), plane_count, 8)
    rows = math.ceil(plane_count / columns)
    return rows, math.ceil(plane_count / rows), ratio


def get_plane_geometry(spec: TensorSpec) -> tuple[int, tuple[int, int]]:
    """Return the number of planes, and the height and width of each."""
    if not spec.size:
        raise JaxrefError(f"tensor {spec.name!r} is {spec}, so there is nothing to draw")
    height, width = (1 if axis is None else spec.shape[axis] for axis in get_plane_axes(spec))
    return spec.size // (height * width), (height, width)


def select_planes(
    spec: TensorSpec, score: np.ndarray, max_planes: int, max_columns: int
) -> PlaneSelection:
    """Select the planes, and the element of each block, that have the highest ``score``."""
    plane_count, extents = get_plane_geometry(spec)
    inner_axes = [axis for axis in get_plane_axes(spec) if axis is not None]
    outer_axes = [axis for axis in range(spec.rank) if axis not in inner_axes]
    outer_shape = [spec.shape[axis] for axis in outer_axes]
    stack = score.transpose(*outer_axes, *inner_axes) if spec.rank else score
    selected = np.arange(plane_count)
    if plane_count > max_planes:
        maxima = stack.reshape(plane_count, -1).max(1)
        selected = np.sort(np.argsort(-maxima, kind="stable")[:max_planes])
    _, columns, ratio = arrange_planes(len(selected), extents)
    cells_per_row = max(max_columns // columns, 1)
    block = (
        math.ceil(extents[0] / max(int(cells_per_row * ratio), 1)),
        math.ceil(extents[1] / cells_per_row),
    )
    strides = [math.prod(spec.shape[axis + 1 :]) for axis in range(spec.rank)]
    row_stride, column_stride = (
        0 if axis is None else strides[axis] for axis in get_plane_axes(spec)
    )
    flat_indices, labels = [], []
    for plane in selected:
        index = np.unravel_index(plane, outer_shape) if outer_axes else ()
        row, column = find_block_maxima(stack[index].reshape(extents), block)
        start = sum(i * strides[axis] for i, axis in zip(index, outer_axes, strict=True))
        flat_indices.append(start + row * row_stride + column * column_stride)
        labels.append(_format_plane_label(spec, dict(zip(outer_axes, index, strict=True))))
    return PlaneSelection(spec, np.stack(flat_indices), tuple(labels), extents, block, plane_count)


def find_block_maxima(score: np.ndarray, block: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and the column of the highest score in each block of a matrix.

    >>> find_block_maxima(np.array([[0, 7, 1, 0, 3]]), (1, 2))[1]
    array([[1, 2, 4]])
    """
    (height, width), (block_height, block_width) = score.shape, block
    padded = np.pad(
        score, [(0, -height % block_height), (0, -width % block_width)], constant_values=-1
    )
    rows, columns = padded.shape[0] // block_height, padded.shape[1] // block_width
    blocks = (
        padded.reshape(rows, block_height, columns, block_width)
        .swapaxes(1, 2)
        .reshape(rows, columns, -1)
    )
    y, x = np.divmod(blocks.argmax(-1), block_width)
    return y + block_height * np.arange(rows)[:, None], x + block_width * np.arange(columns)


def _format_plane_label(spec: TensorSpec, index: dict[int, np.intp]) -> str:
    nontrivial = {axis: i for axis, i in index.items() if spec.shape[axis] > 1}
    if spec.layout is None:
        return f"[{','.join(map(str, nontrivial.values()))}]" if nontrivial else ""
    return " ".join(f"{get_axis_names(spec)[axis]}{i}" for axis, i in nontrivial.items())
