"""What ONNX's node cases leave out: symbolic sizes, older opsets, rare forms and gradients."""

import re

import numpy as np
import pytest

import gradsmith as gs
from gradsmith.errors import UnsupportedError
from gradsmith.ir import Call, postorder
from tests.frontends.onnx.models import (
    assert_same,
    compiled,
    interpreted,
    model,
    normal,
    onnx_runtime,
)

END = np.iinfo(np.int64).max
IMAGE, VOLUME, ROWS, STEPS = "n, 4, h, w", "n, 4, h, w, 3", "n, h", "3, n, 4"
SIZES = [{"n": 1, "h": 5, "w": 8}, {"n": 3, "h": 10, "w": 7}]


def case(shape, nodes, opset=21, **initializers):
    outputs = ", ".join(
        f"float[] {name}" for name in ("y", "z", "u") if re.search(rf"\b{name}( =|,)", nodes)
    )
    proto = model(f"g (float[{shape}] x) => ({outputs}) {{ {nodes} }}", opset, **initializers)
    for output in proto.graph.output:
        output.ClearField("type")
    return pytest.param(shape, proto, id=" ".join(nodes.split())[:70])


def recurrent(kind, gates, attributes, extra="", **more):
    weights = {
        "a": normal(2, gates * 5, 4),
        "r": normal(2, gates * 5, 5),
        "b": normal(2, gates * 10),
    }
    nodes = f"""s = Shape <start = 1, end = 2> (x)  k = Squeeze(s)  i = Range(zero, k, one)
        j = Mod(i, three)  l = Add(j, one)  lengths = Cast <to = 6> (l)
        y, z = {kind} <hidden_size = 5, direction = "bidirectional", {attributes}>
            (x, a, r, b, lengths{extra})"""
    return case(STEPS, nodes, zero=0, one=1, three=3, **weights, **more)


CASES = [
    *(
        case(ROWS, "y = Slice(x, a, b, axis, c)", a=[a], b=[b], c=[c], axis=[1])
        for a, b, c in [
            (1, END, 1),
            (-1, END, 1),
            (-7, -1, 2),
            (2, 3, 1),
            (-1, 0, 1),
            (0, 7, 1),
            (-1, -END, -2),
            (7, 1, -1),
            (-3, -END, -1),
            (-70, -END, -1),
            (-70, -80, -2),
            (-70, 0, -1),
            (-END, -END, -1),
            (0, 2**31 - 1, 1),
        ]
    ),
    case(ROWS, "y, z = Split <axis = 1, num_outputs = 2> (x)"),
    case(IMAGE, "y, z = Split <axis = 1, split = [1, 3]> (x)", 11),
    case(IMAGE, "y = Softmax(x)", 11),
    case(IMAGE, "y = LogSoftmax <axis = 2> (x)", 12),
    case(IMAGE, "a = Unsqueeze <axes = [-1, 0]> (x)  y = Squeeze <axes = [0]> (a)", 11),
    case(IMAGE, "y = Reshape(x, s)", s=[0, -1, 2]),
    case(IMAGE, "y = Flatten <axis = -2> (x)"),
    case(ROWS, "y = Tile(x, r)", r=[2, 3]),
    case(ROWS, "y = Expand(x, s)", s=[2, 1, 1]),
    case(ROWS, "y = Gather <axis = 1> (x, last)", last=-1),
    case(ROWS, "y = Trilu(x, k)", k=1),
    case(ROWS, "y = CumSum <exclusive = 1, reverse = 1> (x, axis)", axis=1),
    case(ROWS, "y, z = TopK <largest = 0> (x, k)", k=[3]),
    case(ROWS, "y = ArgMax <axis = 1, select_last_index = 1> (x)"),
    case(ROWS, 'y = Einsum <equation = "...i,...j->...ij"> (x, x)'),
    *(
        case(ROWS, f'y = Pad <mode = "{mode}"> (x, p)', p=[0, 2, 0, -1])
        for mode in ("constant", "reflect", "edge")
    ),
    *(
        case(IMAGE, f"y = Conv <group = 2, {options}> (x, k, b)", k=normal(6, 2, 3, 2), b=normal(6))
        for options in (
            'auto_pad = "SAME_UPPER", strides = [2, 3]',
            'auto_pad = "SAME_LOWER"',
            "pads = [2, 0, 1, 1], dilations = [2, 1]",
        )
    ),
    case(VOLUME, "y = Conv <group = 2, strides = [2, 1, 1]> (x, k)", k=normal(2, 2, 2, 2, 2)),
    case(
        VOLUME,
        "y = ConvTranspose <group = 2, strides = [2, 1, 3], pads = [1, 0, 0, 0, 1, 1]> (x, k)",
        k=normal(4, 3, 2, 2, 2),
    ),
    case(
        IMAGE,
        'y = ConvTranspose <auto_pad = "SAME_LOWER", strides = [2, 2]> (x, k)',
        k=normal(4, 2, 3, 3),
    ),
    case(
        IMAGE,
        "y, z = MaxPool <kernel_shape = [3, 2], strides = [2, 2], "
        "pads = [1, 0, 1, 0], ceil_mode = 1> (x)",
        22,
    ),
    case(
        IMAGE,
        'y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], auto_pad = "SAME_UPPER"> (x)',
    ),
    case(
        VOLUME,
        "y = AveragePool <kernel_shape = [3, 3, 2], strides = [2, 2, 2], "
        "pads = [1, 1, 0, 1, 1, 0], ceil_mode = 1, count_include_pad = 1> (x)",
        22,
    ),
    *(
        case(
            IMAGE,
            f'y = Resize <mode = "{mode}", coordinate_transformation_mode = "{form}"> (x, , s)',
            s=np.float32([1, 1, 2, 1.5]),
        )
        for mode, form in [
            ("nearest", "asymmetric"),
            ("linear", "pytorch_half_pixel"),
            ("linear", "align_corners"),
            ("cubic", "half_pixel_symmetric"),
        ]
    ),
    case(
        IMAGE,
        's = Shape(x)  t = Add(s, more)  y = Resize <mode = "linear"> (x, , , t)',
        more=[0, 0, 3, -2],
    ),
    case(IMAGE, "y = InstanceNormalization(x, a, a)", a=normal(4)),
    case(IMAGE, "y = GroupNormalization <num_groups = 2> (x, a, a)", a=normal(4)),
    case(IMAGE, "y = LRN <size = 3> (x)"),
    case(IMAGE, "k = Concat <axis = 2> (x, x)  y = Attention <is_causal = 1> (x, k, k)", 23),
    case(IMAGE, "y, z, u = Attention <is_causal = 1> (x, x, x, , x, x)", 23),
    case(ROWS, "a = Mul(x, big)  y = Atan(a)  z = Asinh(a)", big=np.float32(1e30)),
    case(ROWS, "a = Unsqueeze(x, last)  y = DFT <onesided = 1> (a)", last=[-1]),
    case(ROWS, "a = Unsqueeze(x, last)  y = STFT(a, step, k)", last=[-1], step=2, k=normal(4)),
    case(ROWS, "a = Cast <to = 7> (x)  y = BitwiseXor(a, k)", k=[-(2**63) + 5]),
    recurrent("RNN", 1, 'activations = ["LeakyRelu", "Softsign"], activation_alpha = [0.25]'),
    recurrent("GRU", 3, "linear_before_reset = 1"),
    recurrent("GRU", 3, "clip = 0.5"),
    recurrent("LSTM", 4, "input_forget = 1"),
    recurrent("LSTM", 4, "clip = 0.75", ", , , p", p=normal(2, 15)),
]


@pytest.mark.parametrize(("shape", "proto"), CASES)
def test_one_compilation_matches_onnx_runtime_at_any_size(shape, proto):
    run = compiled(gs.from_onnx(proto))
    for sizes in SIZES:
        x = normal(*(int(sizes.get(name, name)) for name in shape.split(", ")))
        assert_same(run(x), onnx_runtime(proto, x))


def on_vector(nodes, dtype="double", **initializers):
    return gs.from_onnx(model(f"g ({dtype}[n] x) => ({dtype}[n] y) {{ {nodes} }}", **initializers))


def slopes(module, x):
    params, result = module.graph("backbone")
    total = gs.IRModule({"f": gs.Function(params, gs.op.sum(result))})
    adjoint = gs.transform.Gradient("f")(total)["f_adjoint"]
    return interpreted(gs.IRModule({"backbone": adjoint}), x)[1][0]


INSIDE = [-0.999, -0.3, 0, 1e-12, 0.7]
ANYWHERE = [-700, -2, -1e-12, 0, 0.5, 30]


@pytest.mark.parametrize(
    ("name", "function", "derivative", "points"),
    [
        ("Atan", np.arctan, lambda x: 1 / (1 + x * x), ANYWHERE),
        ("Asin", np.arcsin, lambda x: (1 - x * x) ** -0.5, INSIDE),
        ("Acos", np.arccos, lambda x: -((1 - x * x) ** -0.5), INSIDE),
        ("Atanh", np.arctanh, lambda x: 1 / (1 - x * x), INSIDE),
        ("Sinh", np.sinh, np.cosh, ANYWHERE),
        ("Asinh", np.arcsinh, lambda x: 1 / np.hypot(1, x), [*ANYWHERE, -1e200]),
        ("Acosh", np.arccosh, lambda x: (x - 1) ** -0.5 * (x + 1) ** -0.5, [1.001, 3, 1e200]),
        ("Relu", lambda x: np.maximum(x, 0), lambda x: 1.0 * (x > 0), ANYWHERE),
    ],
)
def test_functions_and_their_slopes(name, function, derivative, points):
    module, x = on_vector(f"y = {name}(x)"), np.array(points, np.float64)
    np.testing.assert_allclose(interpreted(module, x)[0], function(x), 1e-12)
    np.testing.assert_allclose(slopes(module, x), derivative(x), 1e-9)


@pytest.mark.parametrize(
    ("dtype", "x", "exponent"),
    [
        ("float16", np.float16([30000, 9]), np.float32(1.0004)),
        ("float16", np.float16([-1, 1]), np.int32(2049)),
        ("int32", np.int32([0, 1]), np.int64(2**32)),
    ],
)
def test_an_exponent_is_not_rounded_to_the_dtype_of_the_base(dtype, x, exponent):
    (y,) = interpreted(on_vector("y = Pow(x, e)", dtype, e=exponent), x)
    exact = x.astype(float) ** float(exponent)
    np.testing.assert_array_equal(y, exact.astype(dtype), strict=True)


def test_a_running_statistic_that_an_exporter_merged_with_the_scale():
    text = """g (float[n, 2] x) => (float[n, 2] y) {
        y, m, v = BatchNormalization <training_mode = 1> (x, ones, bias, mean, ones)
    }"""
    merged = model(text, ones=np.ones(2, "f"), bias=normal(2), mean=normal(2))
    with pytest.raises(UnsupportedError, match="also its running statistic"):
        gs.from_onnx(merged)


def test_the_branch_that_is_not_taken_spoils_no_gradient():
    module = on_vector(
        """low = ReduceMin <keepdims = 0> (x)  c = Greater(low, zero)
        y = If(c) <then_branch = t () => (double[n] p) { p = Sqrt(x) },
                   else_branch = e () => (double[n] q) { q = Neg(x) }>""",
        zero=0.0,
    )
    np.testing.assert_array_equal(slopes(module, np.array([4.0, -1.0])), [-1, -1])
    np.testing.assert_array_equal(slopes(module, np.array([4.0, 1.0])), [0.25, 0.5])


def test_a_wholly_masked_softmax_that_is_zeroed_has_a_zero_gradient():
    module = on_vector("p = Softmax(x)  bad = IsNaN(p)  y = Where(bad, zero, p)", zero=0.0)
    for x, y in (([-np.inf, -np.inf], [0, 0]), ([-np.inf, 1], [0, 1])):
        np.testing.assert_array_equal(interpreted(module, np.array(x))[0], y)
        np.testing.assert_array_equal(slopes(module, np.array(x)), [0, 0])


@pytest.mark.parametrize("training", [False, True])
def test_dropout_acts_in_updates_if_the_model_asks(training):
    nodes = "a = Mul(x, w)  y = Dropout(a, rate, on)"
    module = on_vector(nodes, "float", w=np.float32([1]), rate=np.float32(0.5), on=training)
    trainer, x = gs.Trainer.create(module, gs.loss.L1Loss(), gs.optimizer.SGD(0)), np.ones(99, "f")
    assert_same([trainer.predict(x)], [x])
    assert trainer.update(x, x) == pytest.approx(float(training))


@pytest.mark.parametrize(
    ("nodes", "whole"),
    [
        ("y = Conv(x, k)", "nn.conv2d"),
        ("y = LayerNormalization(x, g, g)", "nn.layer_norm"),
        ("y = RMSNormalization(x, g)", "nn.rms_norm"),
        ("y = BatchNormalization(x, g, g, g, g)", "nn.batch_norm"),
        ("y = Softmax(x)", "nn.softmax"),
        ("y = Attention <is_causal = 1> (x, x, x)", "nn.attention"),
    ],
)
def test_layers_stay_whole(nodes, whole):
    text = f"g (float[n, 4, 4, 4] x) => (float[] y) {{ {nodes} }}"
    module = gs.from_onnx(model(text, 23, k=normal(4, 4, 1, 1), g=normal(4)))
    calls = (node for node in postorder([module.graph("backbone").result]) if type(node) is Call)
    assert {call.op.name for call in calls} - {"permute_dims"} == {whole}
