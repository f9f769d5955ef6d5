from gradsmith.ir.dims import Symbol
from gradsmith.loops.nests import vector_loop
from gradsmith.loops.printer import to_text
from gradsmith.loops.scalars import TRUE, Buffer
from gradsmith.loops.statements import Launch, LoopFunction, Pointer, Return, Store

x, host, n = Buffer("0.weight", "float32"), Buffer("host", "int64"), Symbol("n")


def test_a_dump_shows_lanes_shared_values_and_callees():
    def square(i):
        return [Store(x, i, (x[i] + 1) * (x[i] + 1))]

    kernel = LoopFunction("square", (x, n), vector_loop("i", n.dim * 8, 8, square))
    launch = Launch(kernel, 2, (Pointer(x, 4), n.dim // 2), host, TRUE)
    assert to_text(LoopFunction("entry", (x, host, n), [launch, Return(0)])).splitlines() == [
        "def entry(v_0_weight: float32[], host: int64[], n):",
        "    T.launch(square, tasks=2, parallel=True)(v_0_weight[4:], (n // 2))",
        "    return 0",
        "",
        "def square(v_0_weight: float32[], n):",
        "    for i in range(n):",
        "        for lane in T.lanes(8):",
        "            v_0_weight[i * 8 + lane] = (t := v_0_weight[i * 8 + lane] + 1.0) * t",
    ]


def test_a_value_that_doubles_at_each_step_prints_short():
    value = x[0]
    for _ in range(60):
        value = value * value
    assert len(to_text(LoopFunction("f", (x,), [Store(x, 0, value)]))) < 2000
