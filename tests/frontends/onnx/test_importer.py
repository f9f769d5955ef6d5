import numpy as np
import pytest

import gradsmith as gs
from gradsmith.errors import UnsupportedError
from gradsmith.ir import Call, postorder
from tests.frontends.onnx.models import assert_same, interpreted, model, normal, onnx_runtime

FUNCTIONS = """
    <domain: "local", opset_import: ["": 21]>
    Leak <slope: float = 0.25> (p) => (q) { [leak] q = LeakyRelu <alpha: float = @slope> (p) }
    <domain: "local", opset_import: ["": 21, "local": 1]>
    Twice <s> (p) => (q) { a = local.Leak <slope: float = @s> (p)  [again] q = local.Leak(a) }
    <domain: "local", opset_import: ["": 21]>
    Odd (p) => (q) { [inner] q = Det(p) }
    <domain: "local", opset_import: ["": 21, "local": 1]>
    Endless (p) => (q) { q = local.Endless(p) }
"""


def unary(nodes, **options):
    return model(f"g (float[n, 3] x) => (float[n, 3] y) {{ {nodes} }}", **options)


def test_local_functions_with_attributes_and_defaults():
    module = gs.from_onnx(unary("[block] y = local.Twice <s = 0.5> (x)", functions=FUNCTIONS))
    x = normal(4, 3)
    assert_same(interpreted(module, x), [np.where(x > 0, x, x * 0.125)])
    assert module.graph("backbone").result.origin.layer == "block/again/leak"


def test_an_op_that_onnx_defines_by_a_body_keeps_its_own_layer():
    proto = unary("[squash] y = Shrink <lambd = 0.4, bias = 0.1> (x)", opset=11)
    module, x = gs.from_onnx(proto), normal(4, 3)
    assert_same(interpreted(module, x), onnx_runtime(proto, x))
    calls = [node for node in postorder([module.graph("backbone").result]) if type(node) is Call]
    assert {call.origin.layer for call in calls} == {"squash"}


def test_one_error_lists_everything_that_is_missing():
    proto = model(
        """g (float[n, 3] x, int64[2] s, uint16[1] u, bool c) => (float[n, 3] y) {
            [first] a = NonZero(x)  [second] b = NonZero(a)  [fine] d = Relu(b)
            [call] e = local.Odd(d)  [custom] f = local.Unknown(e)  [view] h = Reshape(x, s)
            [wide] k = Add(x, table)
            y = If(c) <then_branch = t () => (float[n, 3] p) { [branch] p = Unique(f) },
                       else_branch = e () => (float[n, 3] q) { [other] q = Compress(f, c) }>
        }""",
        functions=FUNCTIONS,
        table=np.uint32([1]),
    )
    with pytest.raises(UnsupportedError) as caught:
        gs.from_onnx(proto)
    assert [line.strip() for line in caught.value.message.splitlines()[1:]] == [
        "an input (on the element type uint16), in u",
        "NonZero, in first, second",
        "Det, in call/inner",
        "local.Unknown, in custom",
        "Reshape (with a shape that only running the model can tell), in view",
        "Add (on the element type uint32), in wide",
        "Unique, in branch",
        "Compress, in other",
    ]


@pytest.mark.parametrize(
    ("nodes", "opset", "message"),
    [
        ("y = Clip <min = 0.0> (x)", 6, "Clip .as it was before opset 11"),
        ("y = Relu(x)", 999, "needs a newer onnx package"),
        ("y = Relu <leak = 1> (x)", 21, "unknown attribute leak"),
        ("[act] y = Relu(x, x)", 21, "in act\nRelu: it cannot take 2 inputs"),
        ("y = Softmax <axis = 0.5> (x)", 21, "axis is of the wrong type"),
        ("y = Concat(x, x)", 21, "axis is missing"),
        ("y = Add(x, later)  later = Relu(x)", 21, "'later' is used, but nothing before"),
        ("z = Relu(x)", 21, "'y' is used"),
        ("y = DepthToSpace <blocksize = 2> (x)", 21, r"inputs \(float32\[n, 3\]\) do not fit"),
        ("y = local.Endless(x)", 21, "may not call itself"),
    ],
)
def test_bad_models(nodes, opset, message):
    with pytest.raises(gs.Error, match=message):
        gs.from_onnx(unary(nodes, opset=opset, functions=FUNCTIONS))


def test_any_name_stays_text():
    proto = unary("y = Add(x, w)", w=normal(3))
    name = 'a.b::c "\n) # \\'
    proto.graph.initializer[0].name = proto.graph.node[0].input[1] = proto.graph.node[0].name = name
    module = gs.from_onnx(proto)
    assert list(module.weights) == [name]
    gs.assert_structural_equal(gs.parse(module.script()), module)


def test_a_deep_model_needs_no_recursion():
    nodes = " ".join(f"v{index + 1} = Neg(v{index})" for index in range(3000))
    module, x = gs.from_onnx(unary(f"v0 = Neg(x) {nodes} y = Neg(v3000)")), normal(2, 3)
    assert_same(interpreted(module, x), [x])
