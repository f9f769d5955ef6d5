import numpy as np
import pytest

from gradsmith import op
from gradsmith.driver import pipeline
from gradsmith.ir import Tuple
from gradsmith.ir.dims import Symbol
from gradsmith.lower.plan import plan
from gradsmith.lower.sizes import SizeHints
from gradsmith.passes.autodiff.reverse import gradients
from tests.ops.running import compiled, function_of, tensor


def hints_of(**sizes):
    return SizeHints.of({Symbol(name): size for name, size in sizes.items()})


def test_nearby_sizes_share_their_hints():
    assert len({hints_of(n=n) for n in range(33, 128)}) == 1
    assert len({hints_of(n=n) for n in range(4097)}) == 6


def products(x, w):
    return op.mean(op.tanh(x @ w * 0.3 + 0.1) * op.sum(x * x, 1, keepdims=True))


def lookups(x, w):
    rows = op.take(w, op.argmax(x, 1), 0)
    return op.sum(op.exp(rows * 0.3 + 0.1) * rows + op.sum(w, 0))


@pytest.mark.parametrize("loss", [products, lookups])
def test_hints_change_the_code_but_not_the_bits(loss, monkeypatch):
    monkeypatch.setenv("GRADSMITH_CACHE_MB", "0")
    params, random = [tensor("n", "k"), tensor("k", "m", name="w")], np.random.default_rng(0)
    arrays = [random.normal(size=shape).astype("float32") for shape in ((301, 531), (531, 275))]
    value, codes, bits = loss(*params), set(), set()
    for size in (1, 100_000):
        hints = hints_of(n=size, k=size, m=size)

        def hinted(routine, backend, target, profiled, _, hints=hints):
            lowered = plan(routine, backend, target, profiled, hints)
            codes.add(str(pipeline.module_text(lowered, target)))
            return lowered

        monkeypatch.setattr(pipeline, "plan", hinted)
        results = function_of(compiled, params, Tuple([value, *gradients(value, params)]))(*arrays)
        bits.add(b"".join(np.asarray(each).tobytes() for each in results))
    assert (len(codes), len(bits)) == (2, 1)
