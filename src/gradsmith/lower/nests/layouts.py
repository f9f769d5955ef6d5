"""Choosing the order of a buffer's axes for the sake of the loops that will read it."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

from gradsmith.ir import Call, Dim, Expr, TensorType
from gradsmith.ir.dims import Counter, split_linear, variables_of
from gradsmith.loops.scalars import Apply, Buffer, Load, Rewriter, Scalar, loads_of, walk
from gradsmith.lower.nests.nest import Nest
from gradsmith.lower.sizes import nominal
from gradsmith.lower.tensors import Tensor
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.primitives.views import permute_dims, reshape

_FARTHEST = 64  # nodes searched for a sink: an optimizer's update is shorter
_REREADS = 16  # of each element, from which a transposed copy costs next to nothing


def order_of_sink(
    node: Expr, users: Mapping[Expr, Sequence[Expr]], sink_of: Callable[[Expr], Tensor | None]
) -> list[int] | None:
    """The axes of `node` that are not 1, outermost first, in a sink that it maps to."""
    own = _long_axes(node)
    pending, seen = deque([(node, own)]), {node}
    while pending and len(seen) < _FARTHEST:
        value, axes = pending.popleft()
        if (sink := sink_of(value)) is not None:
            strides = {a: nominal(sink.strides[b]) for a, b in zip(own, axes, strict=True)}
            return sorted(own, key=lambda axis: -strides[axis])
        for user in (each for each in users.get(value, ()) if each not in seen):
            if (moved := _carried(user, value, axes)) is not None:
                seen.add(user)
                pending.append((user, moved))
    return None


def _long_axes(node: Expr) -> list[int]:
    return [axis for axis, size in enumerate(node.shape) if size != 1]


def _carried(user: Expr, value: Expr, axes: list[int]) -> list[int] | None:
    if not isinstance(user, Call) or not isinstance(user.type, TensorType):
        return None
    if user.op is permute_dims:
        return [user.attrs.axes.index(axis) for axis in axes]
    if user.op is not reshape and kind_of(user) is not Kind.ELEMENTWISE:
        return None
    if value.shape == user.shape:
        return axes
    before, after = _long_axes(value), _long_axes(user)
    is_same = [value.shape[axis] for axis in before] == [user.shape[axis] for axis in after]
    return [after[before.index(axis)] for axis in axes] if is_same else None


def strided_rereads(nest: Nest, sizes: Mapping[Buffer, Dim]) -> Iterator[tuple[Buffer, int]]:
    """The small buffers whose outermost axis the nest's vectors run along, each with that stride.

    A depthwise convolution reads its weights so.
    """
    if not nest.axes or not isinstance(width := (lane := nest.axes[-1].counter).extent, int):
        return
    by_buffer: dict[Buffer, list[Load]] = {}
    for load in loads_of(nest.value):
        by_buffer.setdefault(load.buffer, []).append(load)
    for buffer, loads in by_buffer.items():
        stride, *others = {_stride(load.index, lane) for load in loads}
        is_outermost = not others and stride > 1 and sizes.get(buffer) == stride * width
        repays = is_outermost and nominal(nest.work) * len(loads) >= _REREADS * stride * width > 0
        if repays and buffer not in _read_by_some_lanes(nest.value, lane):
            yield buffer, stride


def _read_by_some_lanes(value: Scalar, lane: Counter) -> set[Buffer]:
    """Only a load that is in bounds in every lane is sure to stay within that lane's own part."""
    guards = (x for x in walk([value]) if isinstance(x, Apply) and x.op == "guarded")
    in_first_lane = Rewriter({lane: 0})
    partial = (x for x in guards if in_first_lane(x.args[0]) is not x.args[0])
    return {load.buffer for guard in partial for load in loads_of(*guard.args[1:])}


def transposed_loads(value: Scalar, buffer: Buffer, copy: Tensor, lane: Counter) -> Scalar:
    """`value` reading `copy`, a matrix whose columns are the parts of `buffer` for each `lane`."""

    def moved(load: Load) -> Load:
        if load.buffer is not buffer:
            return load
        return copy.place((load.index - _stride(load.index, lane) * lane.dim, lane.dim))

    return Rewriter(on_load=moved)(value)


def _stride(index: Dim, lane: Counter) -> int:
    parts = split_linear(index, lane) if lane in variables_of(index) else None
    return parts[0] if parts is not None and isinstance(parts[0], int) else 0
