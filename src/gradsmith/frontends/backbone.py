"""What the importers share: assembling a backbone, and reporting everything that is missing."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gradsmith.errors import InvalidValueError, ShapeError, UnsupportedError
from gradsmith.ir import Expr, Function, IRModule, TensorType, Tuple, Var, Weight
from gradsmith.ir.types import same_type
from gradsmith.names import listed
from gradsmith.ops.strided import VIEWS, StridedView

# Attributes of a module from PyTorch: pairs of a keyword that `forward` uses and the text of its
# value in the trace, and the JSON that describes a model of transformers.
UNTRACED, TRANSFORMERS = "keywords", "transformers"
ANY_KEY = "*"

_PLACES_SHOWN = 3


class BackboneBuilder:
    """A model's inputs and weights, declared in any order, on their way to a module."""

    def __init__(self) -> None:
        self._inputs: list[Var] = []
        self._weights: dict[Var, Weight] = {}
        self._updates: dict[Var, Expr] = {}
        self._views: list[StridedView] = []
        self._sharing: dict[str, str] = {}

    def add_input(self, name: str, type_: TensorType) -> Var:
        self._inputs.append(Var(name, type_))
        return self._inputs[-1]

    def add_weight(self, name: str, weight: Weight, dtype: str | None = None) -> Var:
        """Declare a weight. The module keeps its array, so that must be the importer's own."""
        var = Var(name, TensorType(weight.array.shape, dtype or weight.array.dtype))
        self._weights[var] = weight
        return var

    def share(self, names: Sequence[str], views: Iterable[StridedView] = ()) -> None:
        """Note tensors that have memory in common, and the `views` that tie them."""
        self._sharing |= zip(names, [*names[1:], names[0]], strict=True)
        self._views += views

    def update(self, var: Var, value: Expr) -> None:
        """Make the weight `var` a state, which each training step replaces by `value`."""
        if other := self._sharing.get(var.name_hint):
            raise UnsupportedError(
                f"the model's forward changes {var}, which shares memory with {other}",
                hint="keep one of them and take the view inside forward, or clone() one",
            )
        if not same_type(var.type, value.type):
            raise ShapeError(f"{var} is {var.type}, and cannot be updated to {value.type}")
        self._weights[var] = replace(self._weights[var], role="state")
        self._updates[var] = value

    def module(self, outputs: Sequence[Expr]) -> IRModule:
        """The module whose `backbone` returns `outputs`, then the new states."""
        if not outputs:
            raise InvalidValueError("the model returns no tensor")
        states = [var for var, weight in self._weights.items() if weight.role == "state"]
        params = [var for var, weight in self._weights.items() if weight.role != "state"]
        weights = {var.name_hint: self._weights[var] for var in (*params, *states)}
        assert len(weights) == len(self._weights), "two weights share a name"
        results = [*outputs, *(self._updates.get(var, var) for var in states)]
        result = results[0] if len(results) == 1 else Tuple(results)
        function = Function([*self._inputs, *params, *states], result, name="backbone")
        attrs: dict[str, object] = {"param_num": len(params), "state_num": len(states)}
        if self._views:
            attrs[VIEWS] = tuple(view[:-1] for view in self._views)
        return IRModule({"backbone": function}, attrs, weights)


class MissingOps:
    """The ops that a model uses and that cannot be imported, gathered into one error."""

    def __init__(self) -> None:
        self._places: dict[str, dict[str, None]] = {}
        self._line: str | None = None  # the first that is known

    def __bool__(self) -> bool:
        return bool(self._places)

    def add(self, op: str, where: str, reason: str = "", line: str | None = None) -> None:
        """Note a use of `op`. `reason` says what is wrong with it, if other uses are fine."""
        places = self._places.setdefault(f"{op} ({reason})" if reason else op, {})
        places[where or "the model itself"] = None
        self._line = self._line or line

    def check(self, hint: str | None = None) -> None:
        """Raise if anything was noted."""
        if self._places:
            lines = (f"  {op}, in {listed(at, _PLACES_SHOWN)}" for op, at in self._places.items())
            heading = "the model uses ops that cannot be imported:"
            raise UnsupportedError("\n".join([heading, *lines]), hint=hint, where=self._line)
