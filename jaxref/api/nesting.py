"""Naming the leaves of nested arguments and results: tuples, lists, dicts and other pytrees."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxref.errors import JaxrefError


def is_tensor_like(value: Any) -> bool:
    """Tell whether ``value`` is an array of any library, a symbol or a ``TensorSpec``."""
    return hasattr(value, "dtype") and hasattr(value, "shape") and not isinstance(value, type)


def map_leaves(function: Callable[[str, Any], Any], tree: Any, name: str) -> Any:
    """Return ``tree`` with ``function(name, leaf)`` for each leaf. A name joins the keys by ``_``.

    >>> map_leaves(lambda name, leaf: name, {"w": [1, 2], "b": 3}, "layer")
    {'w': ['layer_w_0', 'layer_w_1'], 'b': 'layer_b'}
    """
    if is_tensor_like(tree):
        return function(name, tree)

    def map_child(key: Any, child: Any) -> Any:
        return map_leaves(function, child, f"{name}_{key}" if name else str(key))

    # Unlike jax.tree.map, this keeps the order of a dict, and takes unregistered mappings.
    if isinstance(tree, Mapping) and (type(tree) is dict or jax.tree_util.all_leaves([tree])):
        return {key: map_child(key, child) for key, child in tree.items()}
    if jax.tree_util.all_leaves([tree]):
        return function(name, tree)
    children, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda x: x is not tree)
    mapped = [map_child(jax.tree_util.keystr(path, simple=True), x) for path, x in children]
    return jax.tree.unflatten(structure, mapped)


def flatten_leaves(tree: Any, name: str) -> dict[str, Any]:
    """Return the leaves of ``tree`` by the names that ``map_leaves`` gives. None is no leaf."""
    leaves: dict[str, Any] = {}

    def add_leaf(leaf_name: str, leaf: Any) -> Any:
        if leaf_name in leaves:
            raise JaxrefError(f"two nested values are both named {leaf_name!r}; rename a key")
        leaves[leaf_name] = leaf
        return leaf

    map_leaves(add_leaf, tree, name)
    return leaves


def flatten_results(results: Any) -> dict[str, Any]:
    """Return a function's results by name: ``output``, ``output_0``, or the keys of a dict."""
    return flatten_leaves(results, "" if isinstance(results, Mapping) else "output")
