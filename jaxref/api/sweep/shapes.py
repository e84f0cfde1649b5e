"""The input shapes of a sweep: their signature, and the extents to try for each dimension."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from jaxref.errors import JaxrefError

Shape: TypeAlias = dict[str, int]
"""The extent of each named dimension."""

Extents: TypeAlias = int | range | list[int]

DEFAULT_EXTENTS = range(1, 1026)
TILE_SIZES = tuple(sorted(factor << shift for factor in (2, 3) for shift in range(24)))
"""Powers of two, and three times each."""

_PRIMES = (11, 13, 23, 47, 97, 193, 389, 769, 1543, 3079, 6151)
# The product of a shape's extents may reach the larger of this limit, and this multiple of the
# smallest shape's. It is the number of products in a matmul.
_MAX_VOLUME, _MAX_VOLUME_FACTOR = 1 << 19, 256
_FACTOR = re.compile(r"[0-9]+|[^\W\d]\w*")


@dataclass(frozen=True)
class ShapeSpace:
    """A parsed signature such as ``"m k, k n"``, and the extents of its dimensions."""

    operands: tuple[tuple[tuple[str, ...], ...], ...]
    """For each axis of each operand, the names and integers whose product is its extent."""
    edges: Mapping[str, tuple[int, ...]]
    """The extents to try for each dimension, in ascending order."""
    domains: Mapping[str, Sequence[int]]
    """All valid extents of each dimension, in ascending order."""

    def get_operand_shapes(self, shape: Shape) -> list[tuple[int, ...]]:
        """Return the array shape of each operand."""
        return [
            tuple(math.prod(shape[x] if x in shape else int(x) for x in axis) for axis in operand)
            for operand in self.operands
        ]

    def plan_shapes(self, seed: int) -> list[Shape]:
        """Return distinct shapes that together have each of ``edges`` at least once."""
        shapes = [*self._list_equal_shapes(), *self._cover_edges(np.random.default_rng(seed))]
        return list({tuple(shape.values()): shape for shape in shapes}.values())

    def _list_equal_shapes(self) -> list[Shape]:
        """Return shapes of nearly equal extents: the smallest, whole tiles, and partial tiles."""
        shapes = [
            {name: _find_nearest(edges, extent) for name, edges in self.edges.items()}
            for extent in (0, 16, 17, 64, 65)
        ]
        return [shape for shape in shapes if self._fits_volume(shape)]

    def _cover_edges(self, rng: np.random.Generator) -> Iterator[Shape]:
        pending = {name: rng.permutation(edges).tolist() for name, edges in self.edges.items()}
        while any(pending.values()):
            shape = {x: (pending[x] or [int(rng.choice(self.edges[x]))])[-1] for x in pending}
            kept_name = max(pending, key=lambda name: len(pending[name]))
            while not self._fits_volume(shape):
                reducible = [x for x in shape if x != kept_name and shape[x] > self.edges[x][0]]
                if not reducible:
                    break
                name = max(reducible, key=shape.__getitem__)
                shape[name] = int(rng.choice([x for x in self.edges[name] if x < shape[name]]))
            pending = {name: [x for x in pending[name] if x != shape[name]] for name in pending}
            yield shape

    def _fits_volume(self, shape: Shape) -> bool:
        min_volume = math.prod(edges[0] for edges in self.edges.values())
        return math.prod(shape.values()) <= max(_MAX_VOLUME, _MAX_VOLUME_FACTOR * min_volume)


def parse_shape_space(
    signature: str, extents: Mapping[str, Extents], multiples: Mapping[str, int]
) -> ShapeSpace:
    """Parse ``signature``, and restrict its dimensions by ``extents`` and ``multiples``.

    >>> space = parse_shape_space("m 2*k, k", {"m": 5, "k": range(1, 33)}, {"k": 8})
    >>> space.edges, space.get_operand_shapes({"m": 5, "k": 8})
    ({'m': (5,), 'k': (8, 16, 24, 32)}, [(5, 16), (8,)])
    """
    if not isinstance(signature, str):
        raise JaxrefError(f"shapes must be a string such as 'm k, k n'; got {signature!r}")
    operands = tuple(
        tuple(tuple(axis.split("*")) for axis in operand.split())
        for operand in re.sub(r"\s*\*\s*", "*", signature).split(",")
    )
    factors = [factor for operand in operands for axis in operand for factor in axis]
    if invalid := [factor for factor in factors if not _FACTOR.fullmatch(factor)]:
        raise JaxrefError(
            f"shapes={signature!r} has {invalid[0]!r}; an axis is a name, an integer, or a product"
            " such as 2*k"
        )
    names = list(dict.fromkeys(factor for factor in factors if not factor.isdecimal()))
    for option, values in (("extents", extents), ("multiples", multiples)):
        if not isinstance(values, Mapping) or values.keys() - set(names):
            raise JaxrefError(f"{option}={values!r} must be a dict whose keys are among {names}")
    domains = {
        name: _create_domain(name, extents.get(name, DEFAULT_EXTENTS), multiples.get(name, 1))
        for name in names
    }
    return ShapeSpace(operands, {name: _list_edges(x) for name, x in domains.items()}, domains)


def format_shape(shape: Shape) -> str:
    """Return, for instance, ``m=1, k=33``."""
    return ", ".join(f"{name}={extent}" for name, extent in shape.items()) or "the only shape"


def _create_domain(name: str, extents: Extents, multiple: int) -> Sequence[int]:
    if not isinstance(multiple, int) or multiple < 1:
        raise JaxrefError(f"multiples[{name!r}]={multiple!r} must be a positive integer")
    domain: Sequence[int]
    if isinstance(extents, range) and extents.step > 0:
        step = math.lcm(extents.step, multiple)
        start = next((x for x in extents[:multiple] if not x % multiple), extents.stop)
        domain = range(start, extents.stop, step)
    else:
        choices: list[Any] = extents if isinstance(extents, list) else [extents]
        if not all(isinstance(x, int | np.integer) for x in choices):
            raise JaxrefError(
                f"extents[{name!r}]={extents!r} must be an integer, an ascending range, or a list"
                " of integers"
            )
        domain = sorted({int(x) for x in choices if not x % multiple})
    if not domain or domain[0] < 1:
        raise JaxrefError(
            f"extents[{name!r}]={extents!r} must be positive, and include a multiple of {multiple}"
        )
    return domain


def _list_edges(domain: Sequence[int]) -> tuple[int, ...]:
    """Return a list's extents, or those of a range at tile edges, at primes and at its ends."""
    if not isinstance(domain, range):
        return tuple(domain)
    step = domain.step
    targets = [domain[0], domain[0] + step, domain[-1], *_PRIMES, *TILE_SIZES]
    targets += [size + x for size in TILE_SIZES if size.bit_count() == 1 for x in (-step, step)]
    indices = {-((domain.start - x) // step) for x in targets if domain[0] <= x <= domain[-1]}
    return tuple(domain[index] for index in sorted(indices))


def _find_nearest(edges: Sequence[int], extent: int) -> int:
    return min(edges, key=lambda edge: abs(edge - extent))
