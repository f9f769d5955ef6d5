"""Random well-typed programs. Every choice comes from one `random.Random`."""

from typing import NamedTuple

import numpy as np

import gradsmith as gs
from gradsmith.ir import Graph, Tuple, postorder
from gradsmith.ir.dims import product, substitute, symbol, symbols_of
from gradsmith.ir.dims.bounds import at_bounds
from gradsmith.ir.dtypes import is_float, numpy_dtype
from gradsmith.ir.routine import Role, Routine, StateVar
from gradsmith.lower.memory.state import plan_state
from gradsmith.lower.sizes import SizeHints
from gradsmith.passes.autodiff.reverse import gradients
from tests.fuzz import quantized, rows, selections  # noqa: F401 - they register their moves
from tests.fuzz.moves import MOVES, binary

op = gs.op
SMALL = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16, 17)
LARGE = (24, 32, 33, 48, 64, 65, 100, 128, 130, 257, 300, 520, 700, 1031, 2100, 40_000)
DTYPES = ("float32",) * 9 + ("float64", "float64", "float16", "bfloat16", "int32", "int64", "int8")
MOST_ELEMENTS = 200_000


class Sample(NamedTuple):
    routine: Routine
    sizes: list[dict]  # several values for the symbols
    seed: int  # of the data
    hints: SizeHints  # which need not be true


class Builder:
    """A pool of values that moves add to."""

    def __init__(self, random):
        self.random, self.params, self.values = random, [], []
        self.large, self.symbolic = self.chance(0.45), self.chance(0.5)
        self.main_dtype = random.choice(DTYPES)
        # Few kinds of move and few sizes in one program make the coincidences that fusion needs.
        kinds = dict.fromkeys(MOVES)
        share = random.choice((0.15, 0.3, 1))
        chosen = {kind for kind in kinds if kind[0] is binary or self.chance(share)}
        self.moves = [kind for kind in MOVES if kind in chosen]
        self.sizes = []
        self.symbols = [symbol("n"), symbol("m")]
        self.largest = {
            atom: random.choice(LARGE[:-1] if self.large and self.chance(0.6) else SMALL[8:])
            for atom in symbols_of(self.symbols)
        }

    def chance(self, probability):
        return self.random.randrange(100) >= 100 - 100 * probability

    def size(self):
        if self.symbolic and self.chance(0.35):
            return self.random.choice(self.symbols)
        if self.chance(0.01):
            return 0
        if self.sizes and self.chance(0.35):
            return self.random.choice(self.sizes)
        self.sizes.append(self.random.choice(LARGE if self.large and self.chance(0.6) else SMALL))
        return self.sizes[-1]

    def elements(self, shape):
        return product(max(substitute(at_bounds(size), self.largest), 1) for size in shape)

    def shape(self, rank, beside=()):
        """A shape that stays affordable when it is joined to `beside`."""
        shape = [self.size() for _ in range(rank)]
        for axis in self.random.sample(range(rank), rank):
            if self.elements([*shape, *beside]) > MOST_ELEMENTS:
                shape[axis] = self.random.choice((2, 3, 4))
        return tuple(shape)

    def fresh(self, shape, dtype):
        if not symbols_of(shape) and self.elements(shape) < 64 and self.chance(0.15):
            rng = np.random.default_rng(self.random.randrange(100))
            return gs.const(data(rng, shape, dtype))
        var = gs.Var(f"x{len(self.params)}", gs.TensorType(shape, dtype))
        if self.affords(var):  # else its move is dropped, and it must not stay behind
            self.params.append(var)
        return var

    def affords(self, x):
        return self.elements(x.shape) <= 2 * MOST_ELEMENTS

    def pick(self):
        """Mostly a recent value, which makes chains; else any, which makes sharing."""
        return self.random.choice(self.values[-2:] if self.chance(0.7) else self.values)

    def like(self, shape, dtype):
        """A value of this type: one from the pool, perhaps transposed, or a new parameter."""
        known = [x for x in self.values + self.params if x.shape == tuple(shape)]
        known += [op.permute_dims(x) for x in self.values if x.shape[::-1] == tuple(shape)]
        if known and self.chance(0.7):
            return self.random.choice(known).astype(dtype)
        if len(shape) > 1 and self.chance(0.25):
            order = self.random.sample(range(len(shape)), len(shape))
            stored = self.fresh([shape[axis] for axis in order], dtype)
            return op.permute_dims(stored, [order.index(axis) for axis in range(len(shape))])
        return self.fresh(shape, dtype)

    def moved(self, x):
        """A list of one value made from `x`, or of none if the move did not fit."""
        try:
            y = self.random.choice([move for move, rank in self.moves if x.ndim >= rank])(self, x)
        except gs.Error:
            return []
        new = postorder([y], stop=set(self.values))
        return [y] if all(map(self.affords, new)) and y.ndim <= 6 else []


def data(rng, shape, dtype):
    """Small multiples of a quarter, on which most arithmetic is exact in any order."""
    whole = rng.integers(-6, 7, shape)
    values = whole / 4 if is_float(dtype) else whole > 0 if dtype == "bool" else whole
    return np.asarray(values).astype(numpy_dtype(dtype))


def _slopes(b, y):
    wanted = [x for x in postorder([y]) if x in b.params and is_float(x.dtype)]
    if not wanted or not is_float(y.dtype) or not b.chance(0.5):
        return {}
    wanted = b.random.sample(wanted, min(len(wanted), 3))
    loss = op.sum(y * b.like(y.shape, y.dtype))
    return dict(zip(wanted, gradients(loss, wanted), strict=True))


def _writes(b, kept, slopes):
    """New values for slots: descent, a swap, an update in place, or anything of the right type."""
    writes = {}
    for x in kept:
        if x in slopes and b.chance(0.8):
            writes[x.name_hint] = x - slopes[x] * 0.5
        elif b.chance(0.7):
            fitting = [y for y in b.values + kept if y.type == x.type and y is not x]
            fitting += [y for _ in range(3) for y in b.moved(x) if y.type == x.type]
            if x.shape == x.shape[::-1]:
                fitting.append(op.permute_dims(x))
            if fitting:
                writes[x.name_hint] = b.random.choice(fitting)
    return writes


def sample(random):
    b = Builder(random)
    b.values.append(b.fresh(b.shape(random.choice((1, 2, 2, 2, 3, 3, 4))), b.main_dtype))
    for _ in range(random.randint(1, 12)):
        b.values += b.moved(b.pick())
    slopes = _slopes(b, b.values[-1])
    results = [b.values[-1], *(b.pick() for _ in range(random.choice((0, 0, 1, 2))))]
    stateful = b.chance(0.4)
    kept = [x for x in b.params if stateful and not symbols_of(x.shape) and b.chance(0.8)]
    writes = _writes(b, kept, slopes)
    results += [slope for x, slope in slopes.items() if x not in kept]

    # Each symbol must be the whole size of some argument's axis, so that it can be solved for.
    anchors = [gs.Var("sizes", gs.TensorType((*b.symbols, 0), "int8"))] if b.symbolic else []
    graph = Graph((*anchors, *b.params), Tuple(results))
    reads = {x: x.name_hint for x in kept}
    frozen = {x for x in kept if x.name_hint not in writes and b.chance(0.3)}
    state = [
        StateVar(x.name_hint, x.type, Role.FROZEN if x in frozen else Role.STATE) for x in kept
    ]
    routine = Routine(graph, reads, writes, plan_state(state, Routine(graph, reads)))
    sizes = [b.largest]
    for choices in ((0, 1, 1, 2), SMALL, LARGE) if b.symbolic else ():
        sizes.append({s: min(random.choice(choices), most - 1) for s, most in b.largest.items()})
    seed, hinted = random.randrange(1000), {s: random.choice(SMALL + LARGE) for s in b.largest}
    return Sample(routine, sizes, seed, SizeHints.of(hinted))
