"""Mutable tensors and their views, over immutable expressions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gradsmith.errors import UnsupportedError
from gradsmith.ir import Call, Expr, TensorType, Var, const, postorder, rewrite
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.graph import is_call
from gradsmith.ir.types import same_shape
from gradsmith.ops.gradient import watch
from gradsmith.ops.primitives.arithmetic import where
from gradsmith.ops.primitives.markers import stop_gradient
from gradsmith.ops.primitives.slices import slice_, unslice
from gradsmith.ops.primitives.views import broadcast_to, inverse, permute_dims, reshape


@dataclass
class _Storage:
    value: Expr


class MutableTensor:
    """A tensor of the traced program. Writing to it shows in every view of the same storage."""

    def __init__(
        self, value: Expr, view_of: MutableTensor | None = None, is_copy: bool = False
    ) -> None:
        """For a view, `value` is an expression of `view_of.read()`. The node of a copy is that of
        another tensor too."""
        self.is_copy, self.is_used = is_copy, False
        self._storage: _Storage = view_of._storage if view_of else _Storage(value)
        self._value, self._base = value, self._storage.value

    def read(self) -> Expr:
        if self._base is not self._storage.value:
            self._value = rewrite(self._value, replace={self._base: self._storage.value})
            self._base = self._storage.value
        return self._value

    def use(self) -> Expr:
        """`read`, for an op that computes with the value."""
        self.is_used = True
        return self.read()

    def set_apart(self) -> None:
        """Have the uses from here on pass through a new node."""
        self._value, self.is_copy = watch(self.read()), False

    def own_node(self) -> Expr:
        """The value, as a node that the uses of this tensor pass through, and no others."""
        if self.is_copy and self.is_used:
            raise UnsupportedError(
                "it wants the gradient of an exact copy or view of a tensor, after using it",
                hint="multiply it by 1.0 where it is made",
            )
        if self.is_copy:
            self.set_apart()
        return self.read()

    def write(self, value: Expr, has_gradient: Callable[[Expr], bool]) -> None:
        """Replace the elements by `value`, undoing each step of the view to reach the storage."""
        view = self.read()
        while view is not self._base:
            if is_call(view, stop_gradient) and has_gradient(self._base):
                raise UnsupportedError("it changes a differentiable tensor behind autograd's back")
            if is_call(view, stop_gradient) and has_gradient(value):
                raise UnsupportedError(
                    "it writes a differentiable value into a detached view",
                    hint="use detach().clone()",
                )
            value = _put_back(view, value)
            view = view.args[0]
        self._storage.value = value

    def shares_with(self, other: MutableTensor) -> bool:
        return self._storage is other._storage

    def detached(self) -> MutableTensor:
        value = self.read()
        return MutableTensor(stop_gradient(value), self)


def _put_back(view: Expr, value: Expr) -> Expr:
    """The source of `view`, with `value` in the place of the elements that `view` shows."""
    if isinstance(view, Call) and view.args:
        source = view.args[0]
        if view.op is permute_dims:
            return permute_dims(value, inverse(view.attrs.axes))
        if view.op is reshape:
            return reshape(value, source.shape)
        if view.op is slice_:
            if same_shape(view.shape, source.shape):
                return value
            lattice = (view.attrs.starts, source.shape, view.attrs.steps)
            inside = unslice(broadcast_to(const(True), view.shape), *lattice)
            return where(inside, unslice(value, *lattice), source)
        if view.op is stop_gradient:
            return stop_gradient(value)
        if view.op is watch:
            return value
    raise UnsupportedError("it writes to a view whose elements may overlap")


def has_gradient(trainable: set[Var], value: Expr) -> bool:
    reached: set[Expr] = set(trainable)
    for node in postorder([value]):
        stops = isinstance(node, Call) and node.op is stop_gradient
        discrete = isinstance(node.type, TensorType) and not is_float(node.dtype)
        if not stops and not discrete and not reached.isdisjoint(node.args):
            reached.add(node)
    return value in reached
