"""Sparse gradients, each as a dense tensor with a mask of the rows that it has.

The values of such a tensor are all of its rows. PyTorch's optimizers treat them element by element,
so they run as written, and `passes.sparse_updates` then drops the rows that do not change.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsmith.capture.python.bytecode import is_program
from gradsmith.capture.tensors import Tensors, Traced
from gradsmith.ir import Expr, located
from gradsmith.ops import op
from gradsmith.passes.autodiff.lookups import lookups_of, rows_looked_up

# Their result has the rows of its tensors, if every other operand is a scalar.
_KEEPING = {"neg", "mul", "rmul", "div", "truediv", "clone", "detach", "to", "float", "double"}
_SUMS = {"add", "sub", "iadd", "isub"}
_PARTS = {"_values", "_indices", "values", "indices", "_nnz"}


class SparseGradients:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._rows: dict[Traced, Expr] = {}  # a bool column for each sparse tensor
        self._indices: dict[Traced, Expr] = {}  # the same, for what stands for its indices

    def rows_of_tables(self, outputs: Sequence[Expr], marks: Sequence[Expr]) -> dict[Expr, Expr]:
        """Those of the `marks` whose gradients PyTorch would make sparse, with their rows."""
        found = lookups_of(outputs, set(marks))
        sparse = {x: calls for x, calls in found.items() if all(c.attrs.sparse for c in calls)}
        return {x: rows_looked_up(calls) for x, calls in sparse.items()}

    def note(self, tensor: Tensor, rows: Expr | None) -> Tensor:
        """Make `tensor` sparse with these rows, or dense."""
        traced = self._tensors.of(tensor)
        self._rows.pop(traced, None) if rows is None else self._rows.update({traced: rows})
        return tensor

    def rows_of(self, x: Any) -> Expr | None:
        is_known = isinstance(x, Tensor) and self._tensors.is_known(x)
        return self._rows.get(self._tensors.of(x)) if is_known else None

    def rows_of_sum(self, a: Any, b: Any) -> Expr | None:
        first, second = self.rows_of(a), self.rows_of(b)
        return None if first is None or second is None else first | second

    def concerns(self, args: Sequence[Any]) -> bool:
        return bool(self._rows) and any(self._is_part(x) for x in args[:2])

    def _is_part(self, x: Any) -> bool:
        if not isinstance(x, Tensor) or not self._tensors.is_known(x):
            return False
        return (traced := self._tensors.of(x)) in self._rows or traced in self._indices

    def call(self, name: str, dense: Callable[[], Any], args: Any) -> Any:
        """The function or attribute `name` of `args`, which `dense` gives for dense tensors."""
        x, plain = args[0], name.strip("_")
        rows = self.rows_of(x)
        if name in ("sparse_coo_tensor", "new") and len(args) >= 3:
            indices, values = args[1:3] if name == "new" else args[:2]
            if torch.is_tensor(indices) and (key := self._tensors.of(indices)) in self._indices:
                return self._masked(values, self._indices[key])
        if name == "sparse_mask" and (mask := self.rows_of(args[1])) is not None:
            return self._masked(x, mask)
        if rows is None:
            return dense()
        if name in _PARTS:
            return self._part(name, x, rows)
        answers = {"is_sparse": True, "layout": torch.sparse_coo}
        if name in answers:
            return answers[name]
        if name in ("coalesce", "to_dense"):
            return x if name == "coalesce" else x.clone()
        if plain in _SUMS and len(args) > 1:
            total = self.rows_of_sum(*args[:2])
            return self.note(dense(), total)
        result = dense()
        scalars = all(not torch.is_tensor(each) or each.ndim == 0 for each in args[1:])
        is_kept = (plain in _KEEPING or name == "data") and scalars and torch.is_tensor(result)
        return self.note(result, rows) if is_kept else result

    def _part(self, name: str, x: Tensor, rows: Expr) -> Tensor:
        if is_program(sys._getframe(), past="gradsmith"):
            self._tensors.recording.refuse(
                f"it calls {name}() of a sparse gradient", "use to_dense(), whose rows are fixed"
            )
        if name.endswith("values"):
            return x.detach()
        indices = x.new_empty((1, 1), dtype=torch.int64)
        self._indices[self._tensors.of(indices)] = rows
        return indices

    def _masked(self, x: Tensor, rows: Expr) -> Tensor:
        traced = self._tensors.of(x)
        with located(self._tensors.recording.origin("sparse")):
            return self.note(
                self._tensors.made(op.where(rows, traced.read(), 0), traced.fake), rows
            )
