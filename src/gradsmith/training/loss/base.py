"""What every loss does: become a function, give a value, and split into a sum and a count."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from gradsmith.distributed.config import as_mesh
from gradsmith.errors import Error, InvalidTypeError, InvalidValueError, ShapeError
from gradsmith.ir import Dim, Expr, Function, TensorType, Var, apply_graph
from gradsmith.ir.dtypes import compute_dtype, is_float
from gradsmith.ir.types import broadcast_shapes, same_shape
from gradsmith.ops.attributes import Converter
from gradsmith.ops.nn.common import widened
from gradsmith.ops.nn.likelihood import REDUCTIONS, mean_of
from gradsmith.ops.primitives.arithmetic import as_dtype_of
from gradsmith.ops.primitives.reductions import reduce_sum
from gradsmith.ops.tensor.creation import scalar
from gradsmith.ops.tensor.statistics import mean
from gradsmith.passes.patterns.final_activation import before_softmax


class Loss:
    """A loss of a backbone's first `num_backbone_outputs` results and of targets.

    Called with types or variables it returns a `Function`, and with arrays its value. A subclass
    defines `unreduced`, whose parameters become the function's, and may define `count` and
    `target_types`. As in Relax, it may instead define `__call__` to return its own function, in
    which a trainer then finds the reduction.
    """

    reductions: ClassVar[Sequence[str]] = REDUCTIONS
    # The losses before reduction, from float32 or float64 predictions.
    unreduced: Callable[..., Expr]

    def __init__(
        self,
        loss_name: str,
        num_backbone_outputs: int,
        reduction: str = "mean",
        *,
        parallel_config: Any = None,
    ) -> None:
        if not isinstance(reduction, str) or reduction not in self.reductions:
            choices = ", ".join(map(repr, self.reductions))
            raise InvalidValueError(f"reduction must be one of {choices}, not {reduction!r:.80}")
        if not isinstance(num_backbone_outputs, int) or num_backbone_outputs < 1:
            raise InvalidValueError(
                f"a loss takes 1 or more predictions, not {num_backbone_outputs!r}"
            )
        self.loss_name = loss_name
        self.num_backbone_outputs = num_backbone_outputs
        self.reduction = reduction
        self.parallel_config = as_mesh(parallel_config)

    def count(self, losses: Expr, *args: Any) -> Expr:
        """What the mean divides by, given `unreduced`'s result and its arguments.

        It must not depend on the values of the predictions.
        """
        return scalar(losses.tensor_type.size, losses.dtype)

    def target_types(self, *predictions: TensorType) -> dict[str, TensorType]:
        """The required arguments after the predictions, for `Trainer.create`."""
        names = ["targets"] if self._builds_itself() else self._required()[len(predictions) :]
        return dict.fromkeys(
            names, TensorType(predictions[0].shape, compute_dtype(predictions[0].dtype))
        )

    def class_axis(self, predictions: Expr) -> int | None:
        """The axis, counted from 0, along which the loss takes a softmax, if it takes one."""
        return None

    def _logits(self, predictions: Expr) -> Expr:
        """What a trainer gives the loss: `predictions`, less a final op that it would repeat."""
        axis = self.class_axis(predictions) if predictions.ndim else None
        return predictions if axis is None else before_softmax(predictions, axis)

    def _declares_terms(self) -> bool:
        """Whether `terms` keeps the sum and the count apart, or only gives a function's value."""
        return not self._builds_itself() or type(self).terms is not Loss.terms

    def terms(self, *args: Expr | None) -> tuple[Expr, Expr | None]:
        """The numerator and, for a mean, the count. Those of several batches add up."""
        if not self._builds_itself():
            return self._terms(self._prepared(args))
        given = [arg for arg in args if arg is not None]
        return apply_graph(self(*(arg.type for arg in given)).graph(), given), None

    def finish(self, numerator: Expr, count: Expr | None) -> Expr:
        """The loss, given `terms` or their sums. It is linear in the numerator."""
        if count is None:
            return numerator
        return mean_of(numerator, as_dtype_of(count, numerator.dtype))

    def _expression(self, *args: Expr | None) -> Expr:
        """The loss of `args`, as ops."""
        return self.finish(*self._terms(self._prepared(args)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = self._bound(*args, **kwargs)
        given = {name: value for name, value in named.items() if value is not None}
        if all(isinstance(value, TensorType | Var) for value in given.values()):
            return self._function(named)
        if not all(map(_is_array, given.values())):
            found = ", ".join(f"{name}: {type(value).__name__}" for name, value in given.items())
            raise InvalidTypeError(
                f"{type(self).__name__} takes TensorTypes and variables, or else arrays, "
                f"but got ({found})"
            )
        # Imported here so that describing a loss does not load LLVM.
        from gradsmith.runtime.arrays import array
        from gradsmith.training.loss.values import value_of

        arrays = {name: array(value) for name, value in given.items()}
        types = {name: _type_of(each) for name, each in arrays.items()}

        def function_for(rows: Dim | None) -> Function:
            return self._function(named | (types if rows is None else self._with_rows(types, rows)))

        return value_of(function_for, list(arrays.values()), self.parallel_config)

    def _with_rows(self, types: Mapping[str, TensorType], rows: Dim) -> dict[str, TensorType]:
        """`types` with `rows` as the first axis of those that have a row for each prediction."""

        def by_row(type_: TensorType) -> TensorType:
            return TensorType((rows, *type_.shape[1:]), type_.dtype)

        first = next(iter(types.values()))
        named = {name: by_row(types[name]) for name in list(types)[: self.num_backbone_outputs]}
        targets = self.target_types(*named.values())
        if not first.ndim or any(each.shape[:1] != (rows,) for each in targets.values()):
            raise ShapeError(f"ranks share the first axis, which for {first} is not one of rows")
        for name, type_ in list(types.items())[len(named) :]:
            wanted = targets.get(name, first)
            if name == "mask" and type_.ndim != wanted.ndim:  # which may come in any shape
                named[name] = TensorType(wanted.shape, type_.dtype)
            elif type_.ndim == wanted.ndim and (
                name in targets or type_.shape[0] == first.shape[0]
            ):
                named[name] = by_row(type_)
            else:
                named[name] = type_
        return named

    def _builds_itself(self) -> bool:
        return type(self).__call__ is not Loss.__call__

    def _signature(self) -> inspect.Signature:
        if not hasattr(self, "unreduced"):
            raise InvalidTypeError(f"{type(self).__name__} must define unreduced or __call__")
        return inspect.signature(self.unreduced)

    def _required(self) -> list[str]:
        return [name for name, p in self._signature().parameters.items() if p.default is p.empty]

    def _bound(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Every argument of `unreduced` by name, with None for those left out."""
        signature = self._signature()
        call = f"{type(self).__name__}({', '.join(signature.parameters)})"
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InvalidTypeError(f"{call}: {error}") from None
        for name in self._required():
            if given[name] is None:
                raise InvalidTypeError(f"{call}: {name} cannot be None")
        return {name: given.get(name) for name in signature.parameters}

    def _prepared(self, args: Sequence[Expr | None]) -> list[Any]:
        """The arguments of `unreduced`, with half precision widened."""
        values = list(self._bound(*args).values())
        for each in values[: self.num_backbone_outputs]:
            if not is_float(each.dtype):
                raise InvalidTypeError(f"the predictions must be floating, not {each.type}")
        return [None if each is None else widened(each) for each in values]

    def _terms(self, args: Sequence[Any]) -> tuple[Expr, Expr | None]:
        losses = self.unreduced(*args)
        if self.reduction == "none":
            return losses, None
        return reduce_sum(losses), None if self.reduction == "sum" else self.count(losses, *args)

    def _with_reduction(self, losses: Expr) -> Expr:
        """`losses` under the op that `reduction` names. The name is the one Relax's losses use."""
        if self.reduction == "none":
            return losses
        return (reduce_sum if self.reduction == "sum" else mean)(losses)

    def _function(self, named: dict[str, Any]) -> Function:
        args = [_variable(name, value) for name, value in named.items()]
        params = [arg for arg in args if arg is not None]
        attrs = {"global_symbol": self.loss_name}
        return Function(params, self._expression(*args), attrs=attrs, name=self.loss_name)


def option(name: str, convert: Converter, value: Any) -> Any:
    """`value` through one of the converters of ops' attributes; an error names the option."""
    try:
        return convert(value, None)
    except Error as error:
        error.message = f"{name}: {error.message}"
        raise


def fitted(name: str, value: Expr, predictions: Expr) -> Expr:
    """`value` in the dtype of `predictions`, whose shape it must have or broadcast to."""
    try:
        fits = same_shape(broadcast_shapes(predictions.shape, value.shape), predictions.shape)
    except ShapeError:
        fits = False
    if not fits:
        raise ShapeError(
            f"{name} of shape {value.shape} do not fit predictions of {predictions.shape}"
        )
    return as_dtype_of(value, predictions.dtype)


def _variable(name: str, value: TensorType | Var | None) -> Var | None:
    if isinstance(value, Var):
        return Var(value.name_hint, value.type)
    return None if value is None else Var(name, value)


def _is_array(value: Any) -> bool:
    return any(hasattr(value, way) for way in ("__array__", "__array_interface__", "__dlpack__"))


def _type_of(data: Any) -> TensorType:
    return TensorType(data.shape, "int64" if data.dtype.kind in "iu" else data.dtype)
