"""What becomes of initializers: parameters, frozen weights, states or constants."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias

from gradsmith.errors import UnsupportedError
from gradsmith.frontends.backbone import BackboneBuilder
from gradsmith.frontends.folding import Folder
from gradsmith.frontends.onnx.masks import is_additive_mask, is_binary_mask
from gradsmith.ir import Array, Call, Constant, Expr, TensorType, Var, Weight, postorder
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.graph import users_of
from gradsmith.ir.subgraph import nested_nodes
from gradsmith.ops import op
from gradsmith.ops.primitives.arithmetic import as_dtype_of

# Larger tables of integers are kept out of the generated code, as frozen weights.
_LARGEST_CONSTANT = 4096
_Role: TypeAlias = Literal["parameter", "frozen", "state"]


class OnnxWeights:
    """A model's initializers. Their roles are settled once every use of them has been seen."""

    def __init__(self) -> None:
        self._arrays: dict[Var, Array] = {}
        self._roles: dict[Var, _Role] = {}
        self._originals: dict[Var, str] = {}
        self.updates: dict[Var, Expr] = {}
        self.folder = Folder()
        self._through_weights = Folder(self._arrays)

    def add(self, name: str, array: Array, copy_of: str | None = None) -> Expr:
        floating = is_float(array.dtype.name)
        if array.ndim == 0 or (not floating and array.size <= _LARGEST_CONSTANT):
            return Constant(array)
        var = Var(name, TensorType(array.shape, array.dtype))
        self._arrays[var] = array
        if copy_of is not None:
            self._originals[var] = copy_of
        if not floating or is_additive_mask(array):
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
        if isinstance(x, Var) and x in self._arrays:
            self._roles[x] = "state"
            if update is not None:
                if x in self.updates:
                    raise UnsupportedError(f"updating {x} a second time")
                self.updates[x] = as_dtype_of(update, x.dtype)

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        """A block that settles nothing about the weights if it raises."""
        before = dict(self._roles), dict(self.updates)
        try:
            yield
        except Exception:
            self._roles, self.updates = before
            raise

    def declare(self, backbone: BackboneBuilder, results: Expr) -> dict[Expr, Var]:
        """Add the weights that `results` need to `backbone`, and return its variable for each."""
        users = users_of(list(nested_nodes(postorder([results, *self.updates]))))
        declared: dict[Expr, Var] = {}
        for var, array in self._arrays.items():
            if var in users:
                is_mask = var not in self._roles and is_binary_mask(var, array, users)
                role: _Role = "frozen" if is_mask else self._roles.get(var, "parameter")
                weight = Weight(array, role, copy_of=self._originals.get(var), is_mask=is_mask)
                declared[var] = backbone.add_weight(var.name_hint, weight)
        return declared
