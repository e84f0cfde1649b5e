"""Reducing a failing shape, and probing its neighbours to find which extents matter."""

from collections.abc import Callable, Iterator, Sequence

from jaxref.api.sweep.shapes import TILE_SIZES, Shape, ShapeSpace

Predicate = Callable[[Shape], bool]
"""Tells whether a shape fails. Repeating a shape costs nothing."""

_MAX_PROBED_EXTENT = 257


def shrink_shape(space: ShapeSpace, shape: Shape, is_failing: Predicate) -> Shape:
    """Return a failing shape that passes with any one extent reduced to a smaller edge.

    Failures at tile edges are not monotonic in an extent, so edges are tried in ascending order.
    """
    while smaller := next(filter(is_failing, _list_smaller_shapes(space, shape)), None):
        shape = smaller
    for name in shape:
        shape = _bisect_extent(space, shape, name, is_failing)
    return shape


def probe_dimensions(space: ShapeSpace, shape: Shape, is_failing: Predicate) -> None:
    """Call ``is_failing`` on shapes that differ from the minimal ``shape`` in one extent."""
    for name, edges in space.edges.items():
        limit = max(_MAX_PROBED_EXTENT, 4 * shape[name])
        larger = [x for x in edges if shape[name] < x <= limit]
        tile_sizes = [x for x in larger if x in TILE_SIZES]
        # A dimension is irrelevant if its smallest extent fails, and so do these.
        samples = [*larger[:1], *tile_sizes[-1:]]
        if shape[name] > edges[0] or not all(is_failing(shape | {name: x}) for x in samples):
            for extent in [*tile_sizes, *larger[:1], *larger[-1:]]:
                is_failing(shape | {name: extent})


def _list_smaller_shapes(space: ShapeSpace, shape: Shape) -> Iterator[Shape]:
    """Yield candidates: first the smallest extents, which remove the irrelevant dimensions."""
    # Dimensions of equal extents also shrink together, as a fault on square matrices needs.
    groups = [[x for x in shape if shape[x] == extent] for extent in dict.fromkeys(shape.values())]
    groups = [[name] for name in shape] + [group for group in groups if len(group) > 1]
    for selected in (slice(1), slice(1, None)):
        for names in groups:
            for extent in space.edges[names[0]][selected]:
                if extent < shape[names[0]] and all(extent in space.domains[x] for x in names):
                    yield shape | dict.fromkeys(names, extent)


def _bisect_extent(space: ShapeSpace, shape: Shape, name: str, is_failing: Predicate) -> Shape:
    """Search the extents between that of ``name`` and the next smaller edge, which passes."""
    domain: Sequence[int] = space.domains[name]
    smaller_edges = [x for x in space.edges[name] if x < shape[name]]
    if not smaller_edges:
        return shape
    low, high = domain.index(smaller_edges[-1]), domain.index(shape[name])
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_failing(shape | {name: domain[middle]}) else (middle, high)
    return shape | {name: domain[high]}
