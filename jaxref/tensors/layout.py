"""Layouts: strings with one letter per axis, where ``X`` denotes all the spatial axes."""

import math
import re
from collections.abc import Sequence

from jaxref.errors import JaxrefError

_SPATIAL_AXES = "DHW"
_TAG_PATTERN = re.compile(r"(?:([a-zA-Z]+):)?([a-zA-Z]+)((?:[1-9][0-9]{0,8}[a-zA-Z])*)")


def expand_layout(layout: str, rank: int) -> str:
    """Return ``layout`` with one letter for each of ``rank`` axes.

    >>> expand_layout("NXC", 5), expand_layout("OIX", 3)
    ('NDHWC', 'OIW')
    """
    letters = layout.upper()
    if not letters.isalpha() or len(set(letters)) != len(letters):
        raise JaxrefError(f"layout {layout!r} must be letters, each used once, such as NXC or OIHW")
    if "X" not in letters:
        if len(letters) != rank:
            raise JaxrefError(f"layout {layout} has {len(letters)} axes, but the tensor has {rank}")
        return letters
    if set(letters) & set(_SPATIAL_AXES):
        raise JaxrefError(f"layout {layout} mixes X with the spatial letters D, H and W")
    spatial_rank = rank - len(letters) + 1
    if not 0 <= spatial_rank <= len(_SPATIAL_AXES):
        min_rank = len(letters) - 1
        raise JaxrefError(
            f"layout {layout} requires {min_rank} to {min_rank + 3} axes, but the tensor has {rank}"
        )
    return letters.replace("X", _SPATIAL_AXES[len(_SPATIAL_AXES) - spatial_rank :])


def layout_permutation(source: str, target: str, rank: int) -> tuple[int, ...]:
    """Return the axis permutation that converts layout ``source`` to layout ``target``.

    >>> layout_permutation("XIO", "OIX", 4)
    (3, 2, 0, 1)
    """
    source_axes, target_axes = expand_layout(source, rank), expand_layout(target, rank)
    if set(source_axes) != set(target_axes):
        raise JaxrefError(
            f"layouts {source} and {target} name different axes ({source_axes}, {target_axes})"
        )
    return tuple(source_axes.index(letter) for letter in target_axes)


def convert_shape(shape: Sequence[int], source: str, target: str) -> tuple[int, ...]:
    """Return the shape in layout ``target`` of a tensor that has ``shape`` in layout ``source``."""
    return tuple(shape[axis] for axis in layout_permutation(source, target, len(shape)))


def find_axis(layout: str, rank: int, letter: str) -> int:
    """Return the index of the axis ``letter`` in ``layout``."""
    letters = expand_layout(layout, rank)
    if letter not in letters:
        raise JaxrefError(f"layout {layout} has no axis {letter}")
    return letters.index(letter)


def list_spatial_axes(layout: str, rank: int) -> list[int]:
    """Return the indices of the spatial axes of ``layout``, in the order D, H, W.

    >>> list_spatial_axes("NCX", 4), list_spatial_axes("WHC", 3)
    ([2, 3], [1, 0])
    """
    letters = expand_layout(layout, rank)
    return [letters.index(letter) for letter in _SPATIAL_AXES if letter in letters]


def parse_format_tag(tag: str) -> tuple[str | None, str, list[tuple[str, int]]]:
    """Return the layout before a oneDNN format tag's colon, its outer axes, and its blocks.

    >>> parse_format_tag("OIhw8i16o2i")
    (None, 'oihw', [('i', 8), ('o', 16), ('i', 2)])
    """
    if not (match := _TAG_PATTERN.fullmatch(tag)):
        raise JaxrefError(
            f"layout {tag!r} is not a format tag such as NHWC, acdb, nChw16c or NCHW:NHWC"
        )
    logical_layout, outer, inner = match.groups()
    blocks = [(letter, int(n)) for n, letter in re.findall(r"([0-9]+)(.)", inner.lower())]
    blocked = {letter for letter, _ in blocks}
    capitals = {letter.lower() for letter in outer if letter.isupper()}
    if not blocked <= capitals - {"x"} or not (outer.isupper() or capitals == blocked):
        raise JaxrefError(f"layout {tag} must have a block for each capital letter, and no other")
    return logical_layout, outer.lower(), blocks


def list_stored_axes(
    shape: Sequence[int], order: Sequence[int], blocks: Sequence[tuple[int, int]]
) -> list[tuple[int, int]]:
    """Return the ``(logical axis, extent)`` of each axis in memory, outermost first.

    The axes in ``order`` count whole blocks, and the ``blocks`` follow them.

    >>> list_stored_axes((3, 20), (0, 1), [(1, 16)])
    [(0, 3), (1, 2), (1, 16)]
    """
    block_sizes = {axis: math.prod(n for each, n in blocks if each == axis) for axis in order}
    return [*((axis, (shape[axis] + n - 1) // n) for axis, n in block_sizes.items()), *blocks]
