"""A `contract` as batched matrices: which axes are rows, columns and terms of the sum."""

import operator

from gradsmith.backends.cpu.gemm.kernel import GemmSpec, index_of
from gradsmith.backends.cpu.gemm.packing import Tiles
from gradsmith.backends.cpu.operands import Operand
from gradsmith.ir import Call, Dim, Expr
from gradsmith.ir.dims import Atom, Counter, dim_max, dim_min, product, split_linear
from gradsmith.ir.dtypes import compute_dtype, is_float
from gradsmith.loops.scalars import Apply, Load, Rewriter, Scalar
from gradsmith.lower.kernel import KernelContext, clamp
from gradsmith.lower.nests.nest import Axis, by_stride, spread
from gradsmith.lower.nests.stages import StageBuilder
from gradsmith.lower.sizes import nominal
from gradsmith.lower.tensors import Tensor, counters_for
from gradsmith.ops.primitive import Reader
from gradsmith.ops.primitives.contraction import Contract
from gradsmith.ops.primitives.views import reshape

_SMALL_RESULT = 70_000  # elements: too few to share out, so the sum is shared out instead
_PART_TERMS = 256  # the fewest that repay storing a partial result and adding it up
_LONG_PART = 1024  # terms, from which a share costs next to nothing
_USUAL_PARTS, _MOST_PARTS = 8, 64  # fixed, so that the sum is the same on any number of threads


def lower_contraction(call: Call, stages: StageBuilder) -> Tensor:
    rules, readers = Contract.of(call), [_reader(stages, arg) for arg in call.args]
    first, second, result = rules.terms()
    extents = tuple(rules.sizes()[letter] for letter in rules.summed())
    (kept, at), (summed, over) = counters_for("a", call.shape), counters_for("r", extents)
    letters = [letter for letter, size in zip(result, call.shape, strict=True) if size != 1]
    owners = dict(zip(kept, [(c in first, c in second) for c in letters], strict=True))
    m, n, batch = (
        [c for c in kept if owners[c] == o] for o in ((True, False), (False, True), (True, True))
    )
    if not (m and n and summed and is_float(call.dtype)) or 0 in (*extents, *call.shape):
        return stages.reduction(
            call.shape,
            call.dtype,
            "add",
            extents,
            lambda at, over: operator.mul(*rules.factors(at, over, *readers)),
        )
    a, b = rules.factors(at, over, *readers)
    order = None
    if axes := stages.sink_order:
        # A gradient lies as its weight does, so that the update can be the epilogue.
        order = [*(axis for axis in range(call.ndim) if axis not in axes), *axes]
        kept = kept if axes == sorted(axes) else kept[::-1]
    if kept.index(m[-1]) > kept.index(n[-1]):  # vectors run along the result's rows
        a, b, m, n = b, a, n, m
    # The sum follows B in memory, so that packing reads it in runs.
    depth = [each.counter for each in by_stride(list(map(Axis, summed)), index_of(b))]
    matrix, row, column, term = flat = [
        Counter(name, product(counter.extent for counter in group))
        for name, group in (("batch", batch), ("m", m), ("n", n), ("k", depth))
    ]
    values: dict[Atom, Dim] = {}
    for counter, group in zip(flat, (batch, m, n, depth), strict=True):
        values |= spread(counter.dim, group)
    rewrite = Rewriter(values)
    a, b = rewrite(a), rewrite(b)
    tiles = Tiles(KernelContext(stages.target, (), {}), "float32", paired=True)
    is_long = nominal(term.extent) > tiles.k_alignment
    paired = stages.target.dots_bfloat16 and is_long and _is_bfloat16(a) and _is_bfloat16(b)
    if paired:
        word = Counter("k", tiles.word_count(term.extent))
        a, b = (tiles.words(Operand(x, (term,)).__call__, term.extent, word.dim) for x in (a, b))
        term = word

    tensor = stages.allocate(call.shape, compute_dtype(call.dtype), order)
    place, size = tensor.buffer[rewrite.index(tensor.place(at).index)], call.tensor_type.size
    small = isinstance(size, int) and size <= _SMALL_RESULT and stages.target.vector_bytes > 0
    parts = _parts(term.extent, int(size)) if small else 1
    if parts != 1:
        place = stages.allocate((parts, size), place.dtype).buffer[place.index]
    stages.add(GemmSpec(a, b, place, matrix, row, column, term, parts, paired))
    if parts != 1:
        stages.combine_parts(tensor.buffer, place.buffer, parts, "add")
    return tensor._replace(dtype=call.dtype)


def _parts(depth: Dim, size: int) -> Dim:
    """The shares of a sum for a small result. A very small one has no other way to make tasks."""
    most = clamp(_SMALL_RESULT * 2 // size, _USUAL_PARTS, _MOST_PARTS)
    usual = clamp(depth // _PART_TERMS, 1, _USUAL_PARTS)
    return usual if most == _USUAL_PARTS else dim_max(usual, dim_min(depth // _LONG_PART, most))


def _is_bfloat16(x: Scalar) -> bool:
    if isinstance(x, Load):
        return x.buffer.dtype == "bfloat16"
    return isinstance(x, Apply) and x.op == "round_bfloat16"


def _reader(stages: StageBuilder, operand: Expr) -> Reader:
    """Read in place, unless a reshape has left no axis contiguous, as flattening images does."""
    read, (counters, at) = stages.reader(operand), counters_for("a", operand.shape)
    if not isinstance(operand, Call) or operand.op is not reshape or not counters:
        return read
    strides = (split_linear(index_of(read(at)), counter) for counter in counters)
    if any(parts is not None and parts[0] == 1 for parts in strides):
        return read
    return stages.dense(operand).read
