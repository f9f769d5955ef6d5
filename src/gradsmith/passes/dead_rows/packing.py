"""The pass: gathering the rows that matter, computing on those, and scattering the results."""

import operator
from collections.abc import Mapping, Sequence
from functools import reduce

from gradsmith.ir import Call, Dim, Expr, Shape, const, located, postorder
from gradsmith.ir.dims import Symbol, product, substitute, variables_of
from gradsmith.ir.garbage import young_collections_only
from gradsmith.ir.graph import is_call, substituted, users_of
from gradsmith.ops import op
from gradsmith.ops.primitives.contraction import Contract
from gradsmith.ops.primitives.views import inverse
from gradsmith.ops.tensor.selection import flatnonzero
from gradsmith.ops.tensor.shapes import permuted, reshaped
from gradsmith.passes.autodiff.adjoints import with_rules_only
from gradsmith.passes.dead_rows.access import (
    Access,
    Axes,
    Other,
    counted_axis,
    packed_shape,
    with_packed,
)
from gradsmith.passes.dead_rows.demand import Liveness, RowWise

# The flops of a row's products for each of its elements that is gathered or scattered. At this
# ratio, moving the rows takes about a seventh of the time of the products.
LEAST_INTENSITY = 500
_ANY_SIZE = 64  # for a symbol in a row's width, which must not make the choice depend on a hint


@young_collections_only()
def skip_dead_rows(root: Expr, least_intensity: float = LEAST_INTENSITY) -> Expr:
    """`root` without the products for rows that nothing reads. Run it before gradients."""
    expanded = with_rules_only(root)
    order = postorder([expanded])
    if not any(_row_work(node) >= least_intensity for node in order):
        return root
    liveness, users = Liveness(order), users_of(order)
    chosen = {
        node: liveness.row_wise[node]
        for region in liveness.regions()
        if _is_worthwhile({x: liveness.row_wise[x] for x in region}, users, least_intensity)
        for node in region
    }
    if not chosen:
        return root
    packer, answers = _Packer(chosen), {}
    for node in (each for each in order if each in chosen):
        with located(node.origin):
            packer.pack(node)
            if not all(packer.reads_packed(user, node) for user in users[node]):
                answers[node] = packer.unpacked(node)
    return substituted(order, answers)


def _sized(dim: Dim) -> int:
    found = substitute(dim, {x: _ANY_SIZE for x in variables_of(dim) if isinstance(x, Symbol)})
    return found if isinstance(found, int) else _ANY_SIZE


def _row_work(node: Expr) -> int:
    """At most the flops of a product for each of its rows, if it has a matrix for all of them."""
    if is_call(node, op.contract) or is_call(node, op.nn.linear_logsumexp):
        return 2 * _sized(node.args[1].tensor_type.size)
    return 0


def _width(shape: Shape, axes: Axes) -> int:
    return _sized(product(size for axis, size in enumerate(shape) if axis not in axes))


def _is_worthwhile(
    region: Mapping[Expr, RowWise], users: Mapping[Expr, list[Expr]], least_intensity: float
) -> bool:
    # Rows on one axis are whole examples, which are seldom left out, unless they are a wide head's.
    heads = [node for node in region if is_call(node, op.nn.linear_logsumexp)]
    if least_intensity and not heads and all(len(x.demand.axes) < 2 for x in region.values()):
        return False
    flops, moved = sum(map(_row_work, heads)), dict[Expr, int]()
    for node, (demand, how) in region.items():
        if is_call(node, op.contract) and Other.WHOLE in how:
            sizes = (rules := Contract.of(node)).sizes()
            depth = _sized(product(sizes[letter] for letter in rules.summed()))
            flops += 2 * depth * _width(node.shape, demand.axes)
        if any(user not in region for user in users[node]):
            moved[node] = _width(node.shape, demand.axes)
        for arg, access in zip(node.args, how, strict=True):
            if isinstance(access, tuple) and arg not in region and arg.dtype == node.dtype:
                moved[arg] = _width(arg.shape, access) * arg.dtype.startswith(("f", "bf"))
    return flops > least_intensity * sum(moved.values())


def _rows_first(ndim: int, axes: Axes) -> list[int]:
    return [*axes, *(axis for axis in range(ndim) if axis not in axes)]


class _Packer:
    """Its nodes are built on the original ones, which `substituted` then replaces."""

    def __init__(self, chosen: Mapping[Expr, RowWise]) -> None:
        self._chosen = chosen
        self._packed: dict[Expr, Expr] = {}
        self._gathered: dict[tuple[Expr, Axes, Expr], Expr] = {}
        self._indices: dict[frozenset[Expr], Expr] = {}

    def _index(self, node: Expr) -> Expr:
        """The numbers of the rows of a chosen node."""
        masks = self._chosen[node].demand.masks
        if (key := frozenset(masks)) not in self._indices:
            name = f"live_rows_{len(self._indices)}"
            self._indices[key] = flatnonzero(reduce(operator.or_, masks), name)
        return self._indices[key]

    def _is_packed_as(self, node: Expr, axes: Access, index: Expr) -> bool:
        own = self._chosen.get(node)
        return own is not None and own.demand.axes == axes and self._index(node) is index

    def reads_packed(self, user: Expr, node: Expr) -> bool:
        if user not in self._chosen:
            return False
        pairs = zip(user.args, self._chosen[user].accesses, strict=True)
        return all(self._is_packed_as(x, how, self._index(user)) for x, how in pairs if x is node)

    def pack(self, call: Expr) -> None:
        assert isinstance(call, Call)
        (demand, accesses), index = self._chosen[call], self._index(call)
        pairs = zip(call.args, accesses, strict=True)
        args = [self._operand(call, arg, how, index) for arg, how in pairs]
        self._packed[call] = with_packed(call, args, demand.axes, index.shape[0])

    def _operand(self, call: Call, x: Expr, how: Access, index: Expr) -> Expr:
        axes, (count,) = self._chosen[call].demand.axes, index.shape
        if isinstance(how, tuple):
            return (
                self._packed[x] if self._is_packed_as(x, how, index) else self._rows(x, how, index)
            )
        if how is Other.STRETCHED:
            shape = (1,) * (call.ndim - x.ndim) + x.shape
            sizes = [call.shape[axis] if axis in axes else n for axis, n in enumerate(shape)]
            return self._rows(op.broadcast_to(x, sizes), axes, index)
        if how is Other.POSITIONS:
            leading = call.ndim - call.args[0].ndim + len(call.args) - 1
            is_first = counted_axis(x, leading) == axes[0]
            shape = packed_shape((1,) * leading, axes, count if is_first else 1)
            return op.reshape(op.iota(product(shape)), shape)
        return x

    def _rows(self, x: Expr, axes: Axes, index: Expr) -> Expr:
        if (x, axes, index) not in self._gathered:
            order, count = _rows_first(x.ndim, axes), index.shape[0]
            lying = permuted(x, order)
            rest = lying.shape[len(axes) :]
            rows = op.gather(reshaped(lying, (product(lying.shape[: len(axes)]), *rest)), [index])
            spread = reshaped(rows, (count, *[1] * (len(axes) - 1), *rest))
            self._gathered[x, axes, index] = permuted(spread, inverse(order))
        return self._gathered[x, axes, index]

    def unpacked(self, node: Expr) -> Expr:
        """`node` with zeros in the rows that were skipped."""
        axes, index = self._chosen[node].demand.axes, self._index(node)
        order = _rows_first(node.ndim, axes)
        shape: Sequence[Dim] = [node.shape[axis] for axis in order]
        rows = reshaped(permuted(self._packed[node], order), (*index.shape, *shape[len(axes) :]))
        rows = rows.astype("uint8") if node.dtype == "bool" else rows
        zeros = op.broadcast_to(
            const(0, rows.dtype), (product(shape[: len(axes)]), *rows.shape[1:])
        )
        whole = op.scatter(zeros, [index], rows)
        whole = whole.astype("bool") if node.dtype == "bool" else whole
        return permuted(reshaped(whole, shape), inverse(order))
