"""Saying how a tensor is split over ranks, and the exchanges that the sharding pass inserts.

An exchange is among the `ranks` that differ only along the mesh axis `over`. Every rank must reach
exchanges in one order, which is that of their `turn`. Among one rank, each is the identity.
"""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Annotated, Any

from gradsmith.errors import InvalidValueError, ShapeError, UnsupportedError
from gradsmith.ir import Array, Dim, Expr, Requirement, TensorType
from gradsmith.ops.attributes import Flag, Int, Operand, Size, one_of
from gradsmith.ops.definition import Kind
from gradsmith.ops.primitive import Gradients, Primitive, Rules, common_dtype
from gradsmith.ops.primitives.markers import Identity

GROUPS = ("dp", "mp", "all")
REDUCTIONS = ("add", "max", "min")
SUMMABLE = ("float32", "float64", "int32", "int64")
Group = Annotated[str, one_of(*GROUPS)]


def mesh_axes(value: Any, _: Any = None) -> tuple[str | None, ...]:
    if (
        not isinstance(value, list | tuple)
        or any(each not in ("dp", "mp", None) for each in value)
        or max(value.count("dp"), value.count("mp")) > 1
    ):
        raise InvalidValueError(
            f'expected "dp", "mp" or None for each axis, and no name twice, not {value!r:.80}'
        )
    return tuple(value)


class Shard(Identity):
    """`x`, each axis split over the data ranks ("dp"), the model ranks ("mp") or not (None)."""

    axes: Annotated[Any, mesh_axes]

    def infer(self) -> TensorType:
        if len(self.axes) != self.x.ndim:
            raise ShapeError(f"{self.axes} needs an entry for each axis of {self.x.type}")
        return self.x.tensor_type

    def simplified(self) -> Expr | None:
        return None


shard = Primitive("shard", Shard)


class Collective(Rules):
    kind = Kind.OPAQUE
    x: Operand

    @abstractmethod
    def group_size(self) -> int: ...

    def counted(self) -> Iterable[Dim]:
        """How many elements a rank sends, and how many it gets."""
        return self.x.tensor_type.size, self.infer().size  # type: ignore[union-attr]

    def requirements(self) -> Iterable[Requirement]:
        for size in self.counted():
            yield Requirement((1 << 31) - 1 - size, "MPI cannot count {} elements", (size,))

    def reference(self, x: Array, *bounds: Array) -> Array:
        if self.group_size() != 1:
            raise UnsupportedError("the interpreter is one rank, and cannot reach others")
        return x

    def simplified(self) -> Expr | None:
        return self.x if self.group_size() == 1 else None


class AllReduce(Collective):
    """The sum, maximum or minimum of every rank's `x`."""

    over: Group = "dp"
    ranks: Int = 1
    reduction: Annotated[str, one_of(*REDUCTIONS)] = "add"
    turn: Int = 0

    def group_size(self) -> int:
        return self.ranks

    def infer(self) -> TensorType:
        return TensorType(self.x.shape, common_dtype(self.args, SUMMABLE))

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        if self.reduction != "add":
            raise UnsupportedError(f"all_reduce has no gradient for {self.reduction}")
        return (all_reduce(dy, self.over, self.ranks),)


all_reduce = Primitive("all_reduce", AllReduce)


class Resizing(Collective):
    """Rank `r` owns the rows from `bounds[r]` to `bounds[r + 1]`. The result has `size` rows."""

    bounds: Operand
    size: Size
    over: Group = "dp"
    turn: Int = 0

    def group_size(self) -> int:
        return int(self.bounds.shape[0]) - 1

    def infer(self) -> TensorType:
        common_dtype([self.bounds], ("int64",))
        count = self.bounds.shape[0] if self.bounds.ndim == 1 else None
        if not self.x.ndim or not isinstance(count, int) or count < 2:
            raise ShapeError(f"{self.bounds.type} cannot divide the rows of {self.x.type}")
        if count == 2 and self.size != self.x.shape[0]:
            raise ShapeError(f"one rank has all the rows of {self.x.type}, not {self.size}")
        return TensorType((self.size, *self.x.shape[1:]), self.x.dtype)


class AllGather(Resizing):
    """Every rank's rows `x`, joined: rank `r` has those from `bounds[r]` to `bounds[r + 1]`.

    With `commits`, it waits until every check has passed.
    """

    commits: Flag = False

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        return reduce_scatter(dy, self.bounds, self.x.shape[0], self.over), None


all_gather = Primitive("all_gather", AllGather)


class ReduceScatter(Resizing):
    """On rank `r`, the rows from `bounds[r]` to `bounds[r + 1]` of the sum of every rank's `x`."""

    def infer(self) -> TensorType:
        common_dtype([self.x], SUMMABLE)
        return super().infer()

    def counted(self) -> Iterable[Dim]:
        return self.x.tensor_type.size, self.infer().size * self.group_size()

    def gradient(self, dy: Expr, y: Expr) -> Gradients:
        return all_gather(dy, self.bounds, self.x.shape[0], self.over), None


reduce_scatter = Primitive("reduce_scatter", ReduceScatter)

COLLECTIVES = (all_reduce, all_gather, reduce_scatter)
