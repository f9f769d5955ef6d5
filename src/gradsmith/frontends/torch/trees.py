"""The tuples, lists and dicts that hold an op's arguments and results.

PyTorch's pytrees do this for any container, at several times the cost of converting the op.
"""

from collections.abc import Callable
from typing import Any

_NESTED = (tuple, list, dict)


def leaves_of(tree: Any) -> list[Any]:
    if not isinstance(tree, _NESTED):
        return [tree]
    leaves = []
    for each in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(each, _NESTED):
            leaves += leaves_of(each)
        else:
            leaves.append(each)
    return leaves


def mapped(function: Callable[[Any], Any], tree: Any, only: Any = object) -> Any:
    """`tree`, of plain containers, with `function` applied to the leaves of the types `only`."""
    if isinstance(tree, dict):
        return {key: mapped(function, each, only) for key, each in tree.items()}
    if not isinstance(tree, _NESTED):
        return function(tree) if isinstance(tree, only) else tree
    items = [
        mapped(function, x, only)
        if isinstance(x, _NESTED)
        else function(x)
        if isinstance(x, only)
        else x
        for x in tree
    ]
    return items if isinstance(tree, list) else tuple(items)
