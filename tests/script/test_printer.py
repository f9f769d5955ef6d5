import runpy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradsmith as gs
from gradsmith import op
from gradsmith.ir import Tuple, symbol
from gradsmith.ir.dtypes import DTYPES, numpy_dtype
from tests.script.texts import function_of, round_trip

x = gs.Var("x", gs.TensorType(("n", 3)))
AWKWARD = [
    "", "0.weight", "0_weight", "v_0_weight", "R", "T", "cls", "Module", "float", "min", "class",
    "None", "x", "x_1", "lv", "__x", "__const_0__", "a b", 'say "hi"', "it's", "\\", "a\nb", "\0",
    "\ud800", "\ufb01", "größe", "n + 1", "#", "z" * 300,
]  # fmt: skip


def test_the_text_is_plain():
    function = function_of(
        "with R.dataflow(): z = R.sum(x * 0.1, 1); R.output(z) | return z, R.reshape(y, (-1,))"
    )
    expected = """\
from gradsmith.script import I, R, T


@R.function
def f(
    x: R.Tensor(("n", 3), "float32"),
    y: R.Tensor(("n", 3), "float32"),
) -> R.Tuple(R.Tensor(("n",), "float32"), R.Tensor(("n * 3",), "float32")):
    n = T.int64()
    with R.dataflow():
        lv: R.Tensor((n, 3), "float32") = R.multiply(x, R.const(0.1, "float32"))
        z: R.Tensor((n,), "float32") = R.sum(lv, axis=(1,))
        R.output(z)
    lv_1: R.Tensor((n * 3,), "float32") = R.reshape(y, shape=(n * 3,))
    return (z, lv_1)
"""
    assert function.script() == expected


def module_named(names):
    """Every name as that of a function, a parameter, a dimension and a variable."""
    params = [gs.Var(name, gs.TensorType((symbol(name), symbol(name) // 2))) for name in names]
    bb, callees = gs.BlockBuilder(), []
    for name in dict.fromkeys(names):
        with bb.function(name, params, {name: name}):
            results = [bb.emit(op.reshape(p, (-1,)), p.name_hint) for p in params]
            results += [callee(*params) for callee in callees[-1:]]
            callees.append(bb.emit_func_output([results[0], gs.const(np.arange(20))]))
    return bb.get()


def assert_names_survive(names):
    for function in round_trip(module_named(names)).functions.values():
        assert [param.name_hint for param in function.params] == names
        assert [param.shape[0] for param in function.params] == [symbol(name) for name in names]


def test_awkward_names_survive():
    assert_names_survive(AWKWARD)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.text(max_size=6) | st.sampled_from(AWKWARD), min_size=1, max_size=4))
def test_any_names_survive(names):
    assert_names_survive(names)


def test_the_text_is_also_a_python_file(tmp_path):
    module = module_named(AWKWARD[:12]).with_attr("state", (np.zeros(40), np.float32([np.nan])))
    path = tmp_path / "net.py"
    path.write_text(module.script(), encoding="utf-8")
    gs.assert_structural_equal(runpy.run_path(str(path))["Module"], module)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 1, 3), (300, 70)])
def test_constants_are_exact(dtype, shape):
    rng, kind = np.random.default_rng(0), numpy_dtype(dtype)
    raw = rng.integers(0, 2 if dtype == "bool" else 256, (*shape, kind.itemsize), np.uint8)
    random, ones = (each.view(kind).reshape(shape) for each in (raw, raw | raw.max(initial=0)))
    for data in (random, ones, np.zeros(shape, kind)):
        parsed = round_trip(gs.Function([], gs.const(data))).result.data
        assert (parsed.dtype, parsed.shape, parsed.tobytes()) == (kind, shape, data.tobytes())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_special_floats_are_exact(dtype):
    for value in (np.nan, -np.nan, np.inf, -np.inf, -0.0, 1e-40, 5e-324):
        for data in (np.array(value, numpy_dtype(dtype)), np.full(40, value, numpy_dtype(dtype))):
            parsed = round_trip(gs.Function([], gs.const(data))).result.data
            assert parsed.tobytes() == data.tobytes()


def test_a_large_constant_is_written_once():
    table = gs.const(np.arange(3000, dtype=np.float32).reshape(1000, 1, 3))
    text = gs.Function([x], x + table + table * table).script()
    assert text.count(table.data.tobytes().hex()) == 1


def test_attributes_hold_plain_data_and_arrays():
    state = (np.zeros((), np.int64), np.zeros((2000, 2000), np.float32), np.eye(5).T.astype(">f4"))
    attrs = {"optim_state": state, "more": {"a": [None, True, -np.inf, ("x", 1)]}, "k": np.int8(3)}
    module = gs.IRModule({}, attrs)
    assert len(module.script()) < 1000
    parsed = round_trip(module).attrs
    assert parsed["more"] == attrs["more"]
    assert all(map(np.array_equal, parsed["optim_state"], state))
    with pytest.raises(gs.Error, match="cannot hold"):
        module.with_attr("callback", print).script()


@pytest.mark.parametrize("name", ["blend", "mine.blend", "my blend", "output", "add.mine", "_x"])
def test_a_users_composite_is_found_by_its_name(name, monkeypatch):
    from gradsmith.ops import definition

    monkeypatch.setattr(definition, "_registry", dict(definition._registry))

    def blend(a, b=None, c=None, weight=0.5, *, label="", bounds=(0, 1)):
        return a * weight if c is None else a + c

    blended = gs.composite(name)(blend)
    function = gs.Function([x], [blended(x), blended(x, c=x, weight=np.inf, label='"\n')])
    round_trip(function)
    gs.composite(name)(blend)
    assert "an earlier definition" in function.script()


def test_tuples_and_known_shapes():
    pair = gs.Var("pair", [x.type, [gs.TensorType((), "bool")], []])
    round_trip(gs.Function([x, pair], [pair[1], Tuple([x, x])[1], (), op.shape_of(x)]))
    round_trip(gs.IRModule())
