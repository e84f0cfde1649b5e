"""Removing the fake tensors that an export leaves in the user's caches."""

import functools
import gc
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from types import CodeType, FunctionType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from jaxref.formats.torch.call_sites import list_reachable_values

_LRU_CACHE_TYPE = type(functools.cache(len))


@contextmanager
def remove_fake_tensors(function: Any, traced_codes: Set[CodeType]) -> Iterator[None]:
    """On exit, restore the dicts of ``function`` that gained a fake tensor.

    It also clears the ``lru_cache`` of each function in ``traced_codes``, the code that called
    PyTorch. Such a cache cannot remove a single entry.
    """
    snapshots = [(x, dict(x)) for x in {id(x): x for x in _list_dicts(function)}.values()]
    try:
        yield
    finally:
        for current, previous in snapshots:
            if _has_fake_tensor(x for key, x in current.items() if x is not previous.get(key)):
                for key in current.keys() - previous.keys():
                    del current[key]
                current.update(previous)
        for cache in [x for x in gc.get_objects() if type(x) is _LRU_CACHE_TYPE]:
            if getattr(getattr(cache, "__wrapped__", None), "__code__", None) in traced_codes:
                cache.cache_clear()


def _list_dicts(function: Any) -> Iterator[dict[Any, Any]]:
    """Yield the dicts, globals and attribute dicts that ``function`` and its modules refer to."""
    values = [x for _, x in list_reachable_values(function)]
    modules = [x for root in values if isinstance(root, torch.nn.Module) for x in root.modules()]
    for forward in {type(module).forward for module in modules}:
        values += [x for _, x in list_reachable_values(forward)]
    for value in (*values, *modules):
        if isinstance(value, FunctionType):
            yield value.__globals__
        elif isinstance(value, dict):
            yield value
        elif isinstance(attributes := getattr(value, "__dict__", None), dict):
            yield attributes
            yield from (x for x in attributes.values() if type(x) is dict)


def _has_fake_tensor(values: Iterable[Any]) -> bool:
    return any(isinstance(leaf, FakeTensor) for leaf in tree_leaves(list(values)))
