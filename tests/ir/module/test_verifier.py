import pytest

import gradsmith as gs
from gradsmith import op
from gradsmith.ir import Binding, Block, Call, Invoke, TensorType
from gradsmith.ir.module.verifier import verify

x, a, b = (gs.Var(name, TensorType((3,))) for name in "xab")
scalar = gs.Var("scalar", TensorType(()))


def module(result, *bindings, dataflow=False, outputs=(), params=(x,)):
    block = Block(tuple(Binding(*each) for each in bindings), dataflow, frozenset(outputs))
    return gs.IRModule({"main": gs.Function(params, result, blocks=[block])})


def test_a_valid_module_and_its_function_pass():
    valid = module(b, (a, -x), (b, a), dataflow=True, outputs=[b])
    assert gs.well_formed(valid) and gs.well_formed(valid["main"])


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (module(a), "uses a without defining it"),
        (module(b, (b, -a), (a, -x)), "uses a without defining it"),
        (module(a, (a, -x), (a, -x)), "defines the variable a twice"),
        (module(x, params=(x, x)), "defines the variable x twice"),
        (module(a, (a, -x), dataflow=True), "outside its dataflow block"),
        (module(a, (a, -x), dataflow=True, outputs=[a, x]), "does not bind it"),
        (module(a, (a, op.exp(-x))), "without binding it"),
        (module(-x), "without binding it"),
        (module(scalar, (scalar, -x)), r"scalar is float32\[\], but is given float32\[3\]"),
        (module(scalar, (scalar, Call(op.exp, (x,), (None,), (-x).attrs, scalar.type))), "claims"),
        (module(scalar, (scalar, op.dim_value("k", "float32"))), "dimension k is in no parameter"),
        (module(a, (a, Invoke("other", [x], x.type))), "no function 'other'"),
        (module(a, (a, Invoke("main", [x, x], x.type))), "takes 1 arguments"),
        (module(a, (a, Invoke("main", [x], x.type))), "recursive: main -> main"),
    ],
)
def test_faults_are_found(faulty, message):
    assert not gs.well_formed(faulty)
    with pytest.raises(gs.Error, match=message):
        verify(faulty)
