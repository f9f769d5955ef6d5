"""Small programs that ask the processor itself: how fast it multiplies, and whether rightly."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from gradsmith.codegen.functions import ModuleText
from gradsmith.codegen.objects import emit_object
from gradsmith.ir import Array, Dim
from gradsmith.ir.dtypes import numpy_dtype
from gradsmith.loops.nests import BodyAt, in_lanes, loop
from gradsmith.loops.scalars import Buffer, Local, apply
from gradsmith.loops.statements import Assign, CallFunction, LoopFunction, Pointer, Statement, Store
from gradsmith.runtime.loader import load
from gradsmith.target import Target

_DATA = Buffer("data", "float32")
_CHAINS = 12  # of sums: enough to hide the latency of two FMA units, and few enough for registers
_UNROLL = 4  # some processors decode a short loop at half speed
_TURNS, _TRIES = 500_000, 7  # about 4 ms each


def _compiled(target: Target, body: BodyAt) -> Callable[[Array], None]:
    """A function of an array, which runs `body` for one vector."""
    vector = LoopFunction("vector", (_DATA,), in_lanes(target.lanes(4), body))
    module = ModuleText(target)
    module.add(LoopFunction("probe", (_DATA,), [CallFunction(vector, (Pointer(_DATA),))]), True)
    library = load(emit_object(str(module), target), ["probe"])
    return lambda data: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["probe"])(data.ctypes.data)


@cache
def fma_peak(target: Target, threads: int) -> float:
    """The float32 flops in a second, of multiply-adds in registers on all `threads` at once."""
    lanes = target.lanes(4)
    factor, *sums = every = [Local(f"sum{n}", "float32", lanes) for n in range(_CHAINS + 1)]

    def body(lane: Dim) -> list[Statement]:
        step: list[Statement] = [Assign(each, apply("fma", factor, factor, each)) for each in sums]
        return [
            *(Assign(each, _DATA[n * lanes + lane]) for n, each in enumerate(every)),
            *loop("turn", _TURNS, lambda _: step * _UNROLL),
            *(Store(_DATA, n * lanes + lane, each) for n, each in enumerate(every)),
        ]

    run, times = _compiled(target, body), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_TRIES):
            start = time.perf_counter()
            list(pool.map(run, np.zeros((threads, len(every) * lanes), np.float32)))
            times.append(time.perf_counter() - start)
    return 2 * _CHAINS * _UNROLL * lanes * _TURNS * threads / min(times)


@cache
def dots_are_right(target: Target) -> bool:
    """Whether its bfloat16 dot product gives the sums of the plain form, on exact integers."""
    lanes = target.lanes(4)

    def body(lane: Dim) -> list[Statement]:
        terms = (_DATA[n * lanes + lane] for n in range(3))
        return [Store(_DATA, 2 * lanes + lane, apply("dot_bfloat16", *terms))]

    rng = np.random.default_rng(0)
    pairs, totals = rng.integers(-99, 100, (2, lanes, 2)), rng.integers(-99, 100, (1, lanes))
    words = pairs.astype(numpy_dtype("bfloat16")).view(np.float32)[..., 0]
    data = np.concatenate([words, totals.astype(np.float32)])
    _compiled(target, body)(data)
    return np.array_equal(data[2], (pairs[0] * pairs[1]).sum(1) + totals[0])
