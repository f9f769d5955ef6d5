"""Pickling and copying expressions of any depth. A node that is shared stays shared.

`pickle` and `copy` recurse into a node's arguments, but not into those that they have met. So a
node hands over everything beneath it first, leaves first, and the recursion is one level deep.
"""

import copyreg
import threading
from typing import Any

from gradsmith.ir.attrs import Attrs
from gradsmith.ir.graph import postorder
from gradsmith.ir.nodes import Call, Constant, Expr, Invoke, Tuple, TupleItem, Var
from gradsmith.ir.origin import NOWHERE


class _Met(threading.local):
    """The nodes that this thread's pickler has been handed, which keeps its work linear."""

    def __init__(self) -> None:
        self.ids: set[int] = set()

    def __contains__(self, node: object) -> bool:
        return id(node) in self.ids

    def __reduce__(self) -> tuple[Any, ...]:
        self.ids = set()  # a pickler reduces an object once, so this one has only just begun
        return list, ()


_met = _Met()


class _Beneath:
    """Pickles as the nodes beneath `node` that the pickler has not met."""

    def __init__(self, node: Expr) -> None:
        self.node = node

    def __reduce__(self) -> tuple[Any, ...]:
        order = postorder(self.node.args, stop=_met)
        _met.ids.update(map(id, order), [id(self.node)])
        return list, (order,)


def _reduce(node: Expr) -> tuple[Any, ...]:
    kind = type(node)
    fields = {name: getattr(node, name) for name in (*Expr.__slots__, *kind.__slots__)}
    return _restore, (_met, _Beneath(node), kind, fields)


def _restore(met: object, beneath: object, kind: type[Expr], fields: dict[str, Any]) -> Expr:
    node = object.__new__(kind)
    for name, value in fields.items():
        setattr(node, name, value)
    if node.origin == NOWHERE:  # passes know it by identity
        node.origin = NOWHERE
    if isinstance(node, Constant):
        node.data.flags.writeable = False
    return node


for _kind in (Var, Constant, Tuple, TupleItem, Invoke, Call):
    copyreg.pickle(_kind, _reduce)
copyreg.pickle(Attrs, lambda attrs: (Attrs, (dict(attrs.items()),)))
