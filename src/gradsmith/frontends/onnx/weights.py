"""What becomes of initializers: parameters, frozen weights, states or constants."""

from collections.abc import Container
from typing import Literal

import numpy as np

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.backbone import Backbone
from gradsmith.frontends.onnx.folding import Folder
from gradsmith.ir import Array, Call, Constant, Expr, TensorType, Var, Weight, postorder
from gradsmith.ir.dtypes import is_float
from gradsmith.ops import op
from gradsmith.ops.primitives.arithmetic import as_dtype_of

# Larger tables of integers are kept out of the generated code, as frozen weights.
_LARGEST_CONSTANT = 4096
# No learned value comes near this. A tensor that does is a mask, and weight decay would spoil it.
_MASK_MAGNITUDE = 1e30


class Weights:
    """A model's initializers. Their roles are settled once every use of them has been seen."""

    def __init__(self) -> None:
        self._arrays: dict[Var, Array] = {}
        self._roles: dict[Var, Literal["frozen", "state"]] = {}
        self.updates: dict[Var, Expr] = {}
        self.folder = Folder()
        self._through_weights = Folder(self._arrays)

    def add(self, name: str, array: Array) -> Expr:
        floating = is_float(array.dtype.name)
        if array.ndim == 0 or (not floating and array.size <= _LARGEST_CONSTANT):
            return Constant(array)
        var = Var(name, TensorType(array.shape, array.dtype))
        self._arrays[var] = array
        if not floating or not _learned(array):
            self._roles[var] = "frozen"
        return var

    def resolve(self, x: Expr) -> Array | None:
        """The value of `x`. The weights that it takes to know it can no longer train."""
        value: Array | None = self.folder.value(x)
        if value is None and (value := self._through_weights.value(x)) is not None:
            for node in postorder([x]):
                if isinstance(node, Var):
                    self._roles.setdefault(node, "frozen")
        return value

    def make_state(self, x: Expr, update: Expr | None = None) -> None:
        """Make `x` a state, if it is an initializer or one converted to another dtype."""
        while isinstance(x, Call) and x.op is op.astype:
            x = x.args[0]
        if isinstance(x, Call) and x.op is op.where and x.args[1] in self._arrays:
            raise UnsupportedError("in a branch that is chosen as the model runs")
        if isinstance(x, Var) and x in self._arrays:
            self._roles[x] = "state"
            if update is not None:
                if x in self.updates:
                    raise UnsupportedError(f"updating {x} a second time")
                self.updates[x] = as_dtype_of(update, x.dtype)

    def declare(self, backbone: Backbone, used: Container[Expr]) -> dict[Expr, Var]:
        """Add the weights among `used` to `backbone`, and return its variable for each."""
        return {
            var: backbone.add_weight(
                var.name_hint, Weight(array, self._roles.get(var, "parameter"))
            )
            for var, array in self._arrays.items()
            if var in used
        }


def _learned(array: Array) -> bool:
    with np.errstate(invalid="ignore"):
        return array.size == 0 or float(np.abs(array).max()) < _MASK_MAGNITUDE
