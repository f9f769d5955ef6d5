"""The sizes of one trace that depend on data: PyTorch's unbacked symbols, as counts."""

import re
from collections.abc import Iterable
from typing import Any

from gradsmith.ir import Dim, Expr, Shape
from gradsmith.ir.counts import definitions, with_definitions
from gradsmith.ir.dims import Bounded, counts_of
from gradsmith.ops import op

_UNBACKED = re.compile(r"u\d+")


class TraceCounts:
    """PyTorch may give one mask several symbols, or find that two masks have one. A mask has one
    count here, and a value is reshaped where PyTorch spells its size otherwise, which tests it."""

    def __init__(self) -> None:
        self.by_symbol: dict[str, Dim] = {}
        self.theirs: dict[Bounded, Any] = {}  # the first symbol of each, which PyTorch may replace
        self.conditions: dict[str, Dim] = {}  # assumed of counts, and not yet tested in the graph
        self._positions: dict[tuple[Expr, Shape], Expr] = {}

    def positions(self, mask: Expr, shape: Shape | None = None) -> Expr:
        """Where `mask`, stretched to `shape` and flattened, is not zero."""
        key = (mask, mask.shape if shape is None else shape)
        if key not in self._positions:
            whole = mask if key[1] == mask.shape else op.broadcast_to(mask, key[1])
            self._positions[key] = op.flatnonzero(whole, f"count{len(self._positions)}")
        return self._positions[key]

    def coordinates(self, mask: Expr) -> list[Expr]:
        """For each axis of `mask`, the indices of the elements that are not zero."""
        flat, found = self.positions(mask), []
        for size in mask.shape[:0:-1]:
            found.append(flat % size)
            flat = flat // size
        return [flat, *found[::-1]]

    def is_new(self, size: Any) -> bool:
        return not isinstance(size, int) and bool(
            _UNBACKED.fullmatch(text := str(size)) and text not in self.by_symbol
        )

    def adopt(self, theirs: Iterable[Any], ours: Shape) -> None:
        """Take the new symbols in a shape of PyTorch's to stand for our sizes of that tensor."""
        for size, dim in zip(theirs, ours, strict=True):
            if self.is_new(size):
                self.by_symbol[str(size)] = dim
                for count in counts_of([dim])[-1:]:
                    self.theirs.setdefault(count, size)

    def equate(self, a: Dim, b: Dim) -> bool:
        """Spell the later of two counts as the earlier from now on. False for any other sizes."""
        order = list(self.by_symbol.values())
        if a not in order or b not in order:
            return False
        earlier, later = sorted((a, b), key=order.index)
        self.by_symbol |= {name: earlier for name, dim in self.by_symbol.items() if dim == later}
        return True

    @property
    def definitions(self) -> list[Expr]:
        return list(self._positions.values())

    def tied(self, value: Expr) -> Expr:
        """`value`, made to depend on the selections of which it uses only the size."""
        return with_definitions(value, definitions(self.definitions))
