"""Trading time for memory: activations that the backward pass rebuilds instead of keeping.

This is the checkpointing of Chen and others (2016), with segments chosen by their cost. The routine
is simplified, and activations are named by their positions in the postorder of its forward work.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from gradsmith.ir import Call, Dim, Expr, TensorType, Tuple, TupleItem, located, postorder, rewrite
from gradsmith.ir.routine import Routine
from gradsmith.ir.types import tensor_types
from gradsmith.ops.composite import body_of
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.primitives.contraction import Product

_FLOPS_PER_ELEMENT = 32  # of a contraction, in the time that storing an element takes
_NEGLIGIBLE = 16  # times less work
_BARGAIN = 0.6  # of the flops for each byte that rebuilding the whole pass takes
_SUMMARY = 8  # a value this many times smaller than its input is cheaper to keep than to rebuild


def rematerialize(routine: Routine, dropped: Collection[int], stored: Collection[Expr]) -> Routine:
    """Make the backward pass read copies of the `dropped` nodes, built from the others in `stored`.

    A copy is the same op on the same values, so dropout draws the same mask. Simplifying the result
    would merge the copies again.
    """
    root, forward, positions = routine.roots, postorder(routine.forward), set(dropped)
    copies: dict[Expr, Expr] = {}
    for position, node in enumerate(forward):
        # A fused value is always copied: shared between the passes, it would get a buffer.
        rebuilt = position in positions or node not in stored
        with located(node.origin):
            copies[node] = node.with_args([copies[arg] for arg in node.args]) if rebuilt else node
    fields = zip(root.args, rewrite(root, replace=copies).args, strict=True)
    return routine.with_roots(Tuple(old if old in copies else new for old, new in fields))


def not_worth_keeping(
    routine: Routine, stored: Collection[Expr], size: Callable[[Dim], int]
) -> list[int]:
    """The activations that take no time to rebuild, beside the backward products that read them."""
    forward = _Forward(routine, stored, size)
    return [v for v in forward.cheap if forward.flops[v] * _NEGLIGIBLE <= forward.read_flops[v]]


class Choice(NamedTuple):
    """Activations to drop, with estimates of the most that are then alive and of the extra work."""

    nbytes: int
    flops: int
    dropped: tuple[int, ...]


def choices(routine: Routine, stored: Collection[Expr], size: Callable[[Dim], int]) -> list[Choice]:
    """From dropping nothing to the leanest, each choice smaller and slower than the one before.

    `stored` are the nodes that get a buffer, and `size` gives the value of a dimension.
    """
    forward = _Forward(routine, stored, size)
    total = forward.bytes_of(forward.saved)
    found = [Choice(total, 0, ())]
    most, least = total, max((forward.nbytes[each] for each in forward.saved), default=0)
    tiers = sorted(forward.cheap), forward.bargains()
    while most >= max(least, 1):
        found += _plans(forward, forward.segments(most), tiers)
        most = most * 3 // 4
    frontier = found[:1]
    for choice in sorted(found, key=lambda choice: (choice.flops, choice.nbytes)):
        if choice.nbytes < frontier[-1].nbytes:
            frontier.append(choice)
    return frontier


class _Forward:
    """The stored values of the forward pass: what each reads, and who reads it."""

    def __init__(
        self, routine: Routine, stored: Collection[Expr], size: Callable[[Dim], int]
    ) -> None:
        root, order = routine.roots, postorder(routine.forward)
        nodes = {position: node for position, node in enumerate(order) if node in stored}
        self.flops = {position: size(_flops(node)) for position, node in nodes.items()}
        self.inputs: dict[int, set[int]] = {}
        buffers: dict[Expr, set[int]] = {}  # those that reading a node touches
        for position, node in enumerate(order):
            buffers[node] = {each for arg in node.args for each in buffers[arg]}
            if position in nodes:
                self.inputs[position], buffers[node] = buffers[node], {position}
        self.last_reader = {each: reader for reader in nodes for each in self.inputs[reader]}
        backward = postorder([root], stop=buffers)
        read_fields = {(x.args[0], x.index) for x in chain(order, backward) if type(x) is TupleItem}
        self.nbytes = {p: size(_bytes_read(node, read_fields)) for p, node in nodes.items()}
        self.saved = {each for n in backward for arg in n.args for each in buffers.get(arg, ())}
        results = {each for field in root.args for each in buffers.get(field, ())}
        self.read_flops: Counter[int] = Counter()  # of the backward products that read a value
        for node in backward:
            read = {each for arg in node.args for each in buffers.get(arg, ())}
            if kind_of(node) is Kind.CONTRACT:
                self.read_flops.update(dict.fromkeys(read, size(_contraction_flops(node))))
            elif node not in stored:
                buffers[node] = read
        # Checks have passed already, and an opaque op may talk to other processes.
        self.droppable = {
            position
            for position, node in nodes.items()
            if kind_of(node) not in (Kind.CHECK, Kind.OPAQUE) and not self._is_summary(position)
        } - results
        self.cheap: set[int] = set()  # each one elementwise step from values that are kept anyway
        for position in sorted(self.droppable & self.saved):
            inputs = self.inputs[position]
            is_map = kind_of(nodes[position]) in (Kind.ELEMENTWISE, Kind.REINDEX, Kind.GATHER)
            if is_map and inputs <= self.saved and inputs.isdisjoint(self.cheap):
                self.cheap.add(position)

    def bargains(self) -> list[int]:
        """The values, besides the cheap ones, that free far more bytes for their flops than is
        usual. Each is one op from values that are kept, as attention is."""
        kept, found = self.saved - self.cheap, []
        usual = self.flops_of(self.flops) / max(self.bytes_of(kept), 1)
        for value in sorted(kept & self.droppable):
            is_bargain = self.flops[value] <= _BARGAIN * usual * self.nbytes[value]
            if is_bargain and self.inputs[value] <= kept:
                kept.remove(value)
                found.append(value)
        return found

    def _is_summary(self, position: int) -> bool:
        return any(
            self.nbytes[position] * _SUMMARY <= self.nbytes[i] for i in self.inputs[position]
        )

    def bytes_of(self, values: Collection[int]) -> int:
        return sum(self.nbytes[each] for each in values)

    def flops_of(self, values: Collection[int]) -> int:
        return sum(self.flops[each] for each in values)

    def segments(self, most: int) -> Iterator[list[int]]:
        """Runs of values that save up to `most` bytes, and end where the fewest bytes cross."""
        values, change = list(self.nbytes), dict.fromkeys(self.nbytes, 0)
        for value, reader in self.last_reader.items():
            change[value] += self.nbytes[value]
            change[reader] -= self.nbytes[value]
        crossing = list(accumulate(change.values()))
        start = 0
        while start < len(values):
            saved, ends = 0, []
            for end in range(start, len(values)):
                saved += self.nbytes[values[end]] if values[end] in self.saved else 0
                if saved > most:
                    break
                if 2 * saved > most or end == len(values) - 1:
                    ends.append(end)
            end = min(reversed(ends or [end]), key=crossing.__getitem__)
            yield values[start : end + 1]
            start = end + 1


class _Segment(NamedTuple):
    """What rebuilding a run of the forward pass from its cut would take."""

    dropped: list[int]
    kept_bytes: int
    rebuilt_bytes: int
    flops: int


def _rebuilding(forward: _Forward, values: Sequence[int]) -> _Segment:
    inner = {v for v in values if forward.last_reader.get(v, v) <= values[-1]} & forward.droppable
    needed = inner & forward.saved
    rebuilt_bytes = forward.bytes_of(needed)
    for value in reversed(values):
        if value in needed:
            needed |= forward.inputs[value] & inner
    kept_bytes = forward.bytes_of(set(values) - inner)
    return _Segment(sorted(needed), kept_bytes, rebuilt_bytes, forward.flops_of(needed))


def _plans(
    forward: _Forward, runs: Iterator[list[int]], tiers: Sequence[list[int]]
) -> Iterator[Choice]:
    """Rebuild the first few runs. Later ones stay, since the backward pass frees them first.

    In those it may still drop single values: those of each of `tiers` in turn, from the front.
    """
    dropped: tuple[int, ...] = ()
    kept = peak = flops = 0
    for values in runs:
        tail = forward.bytes_of([each for each in forward.saved if each >= values[0]])
        singles: list[int] = []
        counts = {0}
        for tier in tiers:
            later = [each for each in tier if each >= values[0]]
            counts |= {len(singles) + len(later) * quarters // 4 for quarters in range(1, 5)}
            singles += later
        for some in (singles[:count] for count in sorted(counts)):
            nbytes = max(peak, kept + tail - forward.bytes_of(some))
            yield Choice(nbytes, flops + forward.flops_of(some), (*dropped, *some))
        segment = _rebuilding(forward, values)
        dropped += tuple(segment.dropped)
        kept, flops = kept + segment.kept_bytes, flops + segment.flops
        peak = max(peak, kept + segment.rebuilt_bytes)


def _bytes_read(node: Expr, read_fields: Collection[tuple[Expr, int]]) -> Dim:
    """A field that nothing reads gets no memory, as the gradient of a frozen head does not."""
    if isinstance(node.type, TensorType):
        return node.type.nbytes
    fields = (x for index, x in enumerate(node.type.fields) if (node, index) in read_fields)
    return sum(each.nbytes for field in fields for each in tensor_types(field))


def _flops(node: Expr) -> Dim:
    """The time that a stored node takes, in a contraction's flops."""
    elements = sum(each.size for each in tensor_types(node.type))
    return _FLOPS_PER_ELEMENT * elements + _contraction_flops(node)


def _contraction_flops(node: Expr) -> Dim:
    if not isinstance(node, Call):
        return 0
    if kind_of(node) is Kind.COMPOSITE:
        return sum(map(_contraction_flops, postorder([body_of(node)], stop=node.args)))
    return 2 * Product.of(node).multiplications() if kind_of(node) is Kind.CONTRACT else 0
