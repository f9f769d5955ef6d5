import numpy as np
import pytest

import gradsmith as gs
from gradsmith.script import I, R, T
from tests.ops.running import both_runners
from tests.script.texts import loops_of, round_trip


@both_runners
def test_a_loop_function_written_by_hand(runner):
    @I.ir_module
    class Module:
        @R.function
        def main(x: R.Tensor(("rows", "columns"))):
            sums, count = R.call_tir(Module.lower_sums, (x,))
            return sums * 2, count

        @T.prim_func
        def lower_sums(x: T.Buffer(("n", "m"), "float32")):
            n = T.int64()
            m = T.int64()
            sums = T.alloc_buffer((n,), "float32")
            count = T.alloc_buffer((), "int32")
            for i in T.parallel(n):
                total = T.float32(0)
                for k in range(m):
                    if k <= i:
                        total += x[i * m + k]
                sums[i] = total
            for k in range(1, n * m):
                count[0] += T.int32(x[k] > 4)
            return sums, count

    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    sums, count = runner(round_trip(Module), "main")(x)
    assert (sums.tolist(), count) == ((2 * np.tril(x).sum(1)).tolist(), 7)


@pytest.mark.parametrize(
    "statement",
    [
        "out[0] = x[0] - (x[1] - x[2]) * -2.5 / -(x[0] + 1.0)",
        'out[0] = T.float32("nan") if (x[0] < 0.0) == (n - 2 >= 0) else T.neg(T.float32(0.1))',
        "out[0] = T.float32(~(k[0] << 2 | 1) & k[1] // -3 ^ T.shr(k[0], k[1]) >> 1)",
        'out[-(n // 2) + min(3, n)] = T.bitcast(T.int32(T.int64(n) * k[0]), "float32")',
        "out[0] = T.select(T.invert(True) | False, T.float32(-0.0), T.exp(x[0]))",
    ],
)
def test_a_statement_prints_as_it_was_written(statement):
    assert f"    {statement}\n" in round_trip(loops_of(statement)).script()


def test_equality_ignores_names_and_nothing_else():
    def nest(inner, start=0):
        return loops_of(f"for i in range({start}, n):", f"    for {inner}")

    first = nest("j in range(n): out[i] = x[j]")
    assert gs.structural_equal(first, nest("a in range(n): out[i] = x[a]"))
    assert not gs.structural_equal(first, nest("j in range(n): out[j] = x[i]"))
    assert not gs.structural_equal(first, nest("j in range(n): out[i] = x[j]", start=1))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x[0] = 1", "allocated buffers"),
        ("out[0] = k[0]", "expected float32, not int64"),
        ("out[0] = x[0] << 1", "shl takes"),
        ("out[0] = T.float32(T.exp(k[0]))", "T.exp takes float32"),
        ("out[0] = T.exp(x[0], x[1])", "takes 1 arguments"),
        ('out[0] = T.bitcast(k[0], "float32")', "bits of int64"),
        ("a = T.int8(300)", "cannot hold"),
        ("out[k[0]] = 1", "T.index"),
        ("out[0, 0] = 1", "buffers are flat"),
        ("if x[0]: pass", "expected bool"),
        ("total = 0.0 | total = total + x[0]", "not a variable that can change"),
        ("if n > 0: a = x[0] | out[0] = a", "a is not defined"),
        ("a = x[0] | for i in T.parallel(n): out[i] = a", "a is not defined"),
        ("for i in range(n): i = k[0]", "not a variable that can change"),
        ("for i in range(-1, n): pass", "may be negative"),
        ("for i in range(n): |     for j in T.parallel(n): pass", "outermost"),
        ("for i, j in T.parallel(n): pass", "one name for each"),
        ("while True: pass", "cannot have this statement"),
        ("m = T.int64()", "m is not a dimension"),
        ('out[R.shape(["m"])[0]] = 1', "m is not a dimension"),
        ('b = T.alloc_buffer(("m",))', "m is not a dimension"),
        ("T.check(R.exp, x)", "T.check takes"),
    ],
)
def test_faulty_loops_are_refused_with_their_line(body, message):
    with pytest.raises(gs.Error, match=message) as caught:
        loops_of(*body.split(" | "))
    assert caught.value.where.startswith("<script>:")


def test_a_call_must_fit_the_signature():
    x, k = gs.Var("x", R.Tensor((3,))), gs.Var("k", R.Tensor((2,), "int64"))
    assert R.call_tir(loops_of("pass"), (x, k)).type == x.type
    for args, message in [((x,), "takes 2 tensors"), ((x, x), "argument k must have the type")]:
        with pytest.raises(gs.Error, match=message):
            R.call_tir(loops_of("pass"), args)
