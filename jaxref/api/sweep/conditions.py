"""Inferring what the failing shapes of a sweep have in common."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from jaxref.api.sweep.shapes import TILE_SIZES, Shape

_MAX_CONDITIONS = 3


def infer_conditions(failing: Sequence[Shape], passing: Sequence[Shape]) -> list[str]:
    """Return few conditions that hold for all ``failing`` shapes, and together for no other.

    The list is empty if there are none, or if no shape passes.

    >>> infer_conditions([{"k": 33}, {"k": 48}, {"k": 97}], [{"k": 5}, {"k": 32}, {"k": 96}])
    ['k is at least 33', 'k is no multiple of 32']
    """
    excluded = {
        text: {index for index, shape in enumerate(passing) if not holds(shape)}
        for text, holds in _list_conditions(failing)
        if all(map(holds, failing))
    }
    # Of conditions that exclude the same shapes, the first is the simplest.
    distinct = {frozenset(indices): text for text, indices in reversed(excluded.items()) if indices}
    texts = [text for text in excluded if text in distinct.values()]
    for count in range(1, _MAX_CONDITIONS + 1):
        for selected in itertools.combinations(texts, count):
            if len(set().union(*(excluded[text] for text in selected))) == len(passing):
                return list(selected)
    return []


def _list_conditions(failing: Sequence[Shape]) -> Iterator[tuple[str, Callable[[Shape], bool]]]:
    for name in failing[0]:
        extents = [shape[name] for shape in failing]
        low, high = min(extents), max(extents)
        yield f"{name} is at least {low}", partial(_is_in_range, name, low, high=None)
        sizes = [size for size in TILE_SIZES if size <= 2 * high]
        for size in sizes:
            yield f"{name} is no multiple of {size}", partial(_has_divisor, name, size, False)
        if low == high:
            yield f"{name} is {low}", partial(_is_in_range, name, low, high=high)
        for size in reversed(sizes):
            yield f"{name} is a multiple of {size}", partial(_has_divisor, name, size, True)
        yield f"{name} is at most {high}", partial(_is_in_range, name, 0, high=high)
    for a, b in itertools.combinations(failing[0], 2):
        for text, signs in _RELATIONS.items():
            yield f"{a} {text} {b}", partial(_has_difference_sign, a, b, signs)


_RELATIONS = {"equals": (0,), "differs from": (-1, 1), "exceeds": (1,), "is less than": (-1,)}


def _is_in_range(name: str, low: int, shape: Shape, *, high: int | None) -> bool:
    return low <= shape[name] and (high is None or shape[name] <= high)


def _has_divisor(name: str, divisor: int, expected: bool, shape: Shape) -> bool:
    return (shape[name] % divisor == 0) == expected


def _has_difference_sign(a: str, b: str, signs: Sequence[int], shape: Shape) -> bool:
    return (shape[a] > shape[b]) - (shape[a] < shape[b]) in signs
