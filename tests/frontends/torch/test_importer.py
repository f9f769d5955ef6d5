import copy
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradsmith as gs
from gradsmith.errors import ShapeError, UnsupportedError
from gradsmith.ir import Call, Constant, postorder
from tests.frontends.torch.agreement import Lambda, assert_agrees, check, run


def rows(n):
    return (torch.randn(n, 4),)


def doubles(n):
    return (torch.randn(n, 4).double(),)


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 2))


def calls(module):
    return [node for node in postorder([module.graph("backbone").result]) if isinstance(node, Call)]


def test_layers_stay_whole_and_keep_their_names():
    module = gs.from_torch(nn.Sequential(network()).eval(), rows(1))
    assert [(call.op.name, call.origin.layer) for call in calls(module)] == [
        ("linear", "0.0"), ("nn.batch_norm", "0.1"), ("nn.relu", "0.2"), ("linear", "0.3")
    ]  # fmt: skip
    assert module["backbone"].params[0].type == gs.TensorType(("batch", 4))
    gs.assert_structural_equal(gs.parse(module.script()), module)


def test_the_model_is_neither_changed_nor_kept():
    class Counting(nn.Sequential):
        count = 0

        def forward(self, x):
            self.count += 1
            return super().forward(x if x.shape[0] > 1 else x * 1)

    model = Counting(network(), nn.Dropout(), nn.BatchNorm1d(2).eval())
    example = rows(3)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    modes = [each.training for each in model.modules()]
    module = gs.from_torch(model, example)

    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [each.training for each in model.modules()] == modes and model.count == 0
    assert torch.equal(torch.get_rng_state(), random_state)
    weight = model[0][0].weight
    assert not np.shares_memory(module.weights["0.0.weight"].array, weight.detach().numpy())
    references = weakref.ref(model), weakref.ref(weight)
    del model, weight
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_weights_are_the_state_dict():
    model = nn.Sequential(nn.Linear(4, 4), network(), nn.Identity())
    model[2].unused = nn.Linear(4, 4)
    model[2].unused.weight = model[0].weight
    model[0].bias.requires_grad = False
    weights = gs.from_torch(model, rows(2)).weights
    assert weights["0.weight"].aliases == ("2.unused.weight",)
    assert (weights["0.bias"].role, weights["1.1.num_batches_tracked"].role) == ("frozen", "state")
    named = {n: torch.tensor(w.array) for name, w in weights.items() for n in (name, *w.aliases)}
    torch.testing.assert_close(named, dict(model.state_dict()), rtol=0, atol=0)


def test_bfloat16():
    model = nn.Linear(4, 3).bfloat16()
    module = gs.from_torch(model, torch.ones(2, 4).bfloat16())
    assert module["backbone"].ret_type.dtype == "bfloat16"
    assert module.weights["bias"].array.dtype == ml_dtypes.bfloat16
    assert module.weights["bias"].array.astype(float).tolist() == model.bias.tolist()


def test_position_tables_take_no_memory():
    model = Lambda(lambda x: x + model.positions[:, :4] + model.zeros[:4])
    model.register_buffer("positions", torch.arange(512)[None], persistent=False)
    model.register_buffer("zeros", torch.zeros(512), persistent=False)
    module = check(model, rows)
    nodes = postorder([module.graph("backbone").result])
    assert not module.weights and all(n.ndim == 0 for n in nodes if isinstance(n, Constant))


class Keywords(nn.Module):
    def forward(self, x, pair=None, *, scale=1, table=None):
        return {"a": x * scale + pair[0], "nothing": None, "b": (pair[1] + table.sum(),)}


def test_nested_keyword_and_constant_arguments():
    def inputs(n):
        return {"x": torch.randn(n, 4), "scale": 3, "pair": rows(n) * 2, "table": torch.rand(5)}

    module = check(Keywords(), inputs, dynamic={"table": {0: None}})
    assert [str(var) for var in module["backbone"].params] == ["x", "pair_0", "pair_1", "table"]


def test_batch_norm_trains_on_two_rows_and_predicts_on_one():
    module = check(network(), rows, sizes=(5,))
    with pytest.raises(ShapeError, match="1"):
        run(module, *rows(1), training=True)


def test_eval_mode_stays_so_in_training():
    model = nn.Sequential(network(), nn.Dropout())
    model(*rows(8))
    assert check(model.eval(), rows).attrs["state_num"] == 0


@pytest.mark.parametrize("layer", [nn.Dropout(0.25), nn.Dropout1d(0.25), nn.Dropout(0.25, True)])
def test_dropout_acts_only_in_training(layer):
    x = torch.ones(50, 40, 2)
    module = gs.from_torch(layer, x)
    (y,) = run(module, x, training=True)
    assert np.unique(y).tolist() == pytest.approx([0, 1 / 0.75])
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert (y[..., 0] == y[..., 1]).all() == isinstance(layer, nn.Dropout1d)
    assert (run(module, x)[0] == 1).all()


class Noisy(nn.Module):
    def forward(self, x):
        if not self.training:
            return x, x, x
        return (
            x * x.new_empty(x.shape[0], 1).bernoulli_(0.8),
            torch.randn_like(x),
            torch.rand_like(x),
        )


def test_code_that_reads_the_mode():
    x = torch.ones(2000, 4)
    module = gs.from_torch(Noisy(), x)
    kept, normal, uniform = run(module, x, training=True)
    assert kept.mean() == pytest.approx(0.8, abs=0.03) and (kept == kept[:, :1]).all()
    assert (normal.mean(), normal.std()) == pytest.approx((0, 1), abs=0.04)
    assert (uniform.mean(), uniform.var()) == pytest.approx((1 / 2, 1 / 12), abs=0.01)
    assert (run(module, x, training=True, seed=1)[1] != normal).any()
    assert all((y == 1).all() for y in run(module, x))


@pytest.mark.parametrize(
    ("function", "good", "bad", "message"),
    [
        (lambda x: x + 1 if x.shape[0] == 1 else x, 3, 1, "batch != 1, but batch is 1"),
        (lambda x: x * 2 if x.shape[0] > 5 else x, 5, 6, "batch <= 5, but batch is 6"),
        (lambda x: x * 2 if x.shape[0] % 2 else x, 6, 3, "batch is 3"),
        (lambda x: x + torch.arange(7.0)[: x.shape[0], None], 7, 8, "batch <= 7"),
        (lambda x: x.squeeze().sum(0), 3, 1, "batch != 1"),
    ],
)
def test_a_trace_is_used_only_at_sizes_where_it_is_the_model(function, good, bad, message):
    model = Lambda(function)
    module = gs.from_torch(model, torch.zeros(1, 4))
    assert_agrees(module, model, rows(good))
    with pytest.raises(ShapeError, match=message):
        run(module, *rows(bad))


def test_a_scale_that_pytorch_would_ignore_at_a_small_size():
    model = Lambda(lambda x: nn.functional.interpolate(x, scale_factor=1.25, mode="linear")).eval()
    module = gs.from_torch(model, torch.zeros(2, 2, 8), {"x": {2: "length"}})
    assert_agrees(module, model, (torch.randn(2, 2, 5),))
    with pytest.raises(ShapeError, match="length is 3"):
        run(module, torch.randn(2, 2, 3))


def test_a_harmless_short_cut_excludes_no_size():
    model = Lambda(lambda x: x.sum(1, keepdim=True) if x.numel() > x.shape[0] else x[:, :1])
    module = gs.from_torch(model, rows(2), {"x": {1: "width"}})
    for shape in ((5, 1), (1, 1), (0, 3), (1, 6)):
        assert_agrees(module, model, (torch.randn(shape),))


def test_squeeze_keeps_a_batch_of_one():
    module = gs.from_torch(Lambda(lambda x: x[:, :1].squeeze()), rows(3))
    assert run(module, torch.full((1, 4), 2.0))[0].tolist() == [2]


def test_a_size_that_the_model_fixes():
    model = Lambda(lambda x: x.view(3, 2, 2))
    with pytest.raises(UnsupportedError, match=r'dynamic=\{"x": \{0: None\}\}'):
        gs.from_torch(model, rows(3))
    assert_agrees(gs.from_torch(model, rows(3), {"x": {0: None}}), model, rows(3))


def test_one_error_lists_every_missing_op():
    model = nn.Sequential(
        Lambda(torch.special.airy_ai),
        Lambda(lambda x: torch.special.airy_ai(x.igamma(x))),
        Lambda(lambda x: x.unique().igammac(x[0, 0])),
    )
    with pytest.raises(UnsupportedError) as caught:
        gs.from_torch(model, rows(2))
    assert caught.value.message.splitlines()[1:] == [
        "  aten.special_airy_ai, in 0, 1",
        "  aten.igamma, in 1",
        "  aten._unique2 (a size depends on the data), in 2",
        "  aten.igammac, in 2",
    ]


def reentrant(x, w):
    return checkpoint(torch.sin, x * w, use_reentrant=True)


def hooked():
    layer = nn.Linear(4, 1)
    layer.register_backward_hook(lambda layer, inputs, outputs: None)
    return nn.Sequential(layer)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (len, (rows(2),), "takes a torch.nn.Module"),
        (nn.ReLU(), ({"x": torch.ones(2)},), "unexpected keyword argument 'x'"),
        (nn.ReLU(), (), "tuple or a dict"),
        (nn.ReLU(), ((3,),), "holds no tensor"),
        (nn.ReLU(), (rows(0),), "is empty"),
        (nn.ReLU(), (rows(2), {"x": {}}), "the inputs are input"),
        (nn.ReLU(), (rows(2), {"input": {2: "seq"}}), "no axis 2"),
        (nn.ReLU(), (rows(2), {"input": {1: "a b"}}), "identifier"),
        (nn.ReLU(), (rows(2), {"input": [1]}), "must look like"),
        (nn.ReLU(), (torch.ones(2, dtype=torch.int16),), "int16"),
        (nn.Bilinear(4, 4, 1), (rows(2) + rows(3),), "batch is 2 in input1 but 3 in input2"),
        (nn.Linear(5, 1), (rows(2),), "cannot trace"),
        (nn.LazyLinear(1), (rows(2),), "weight is not initialized"),
        (nn.Linear(4, 1, device="meta"), (torch.ones(2, 4, device="meta"),), "meta device"),
        (Lambda(lambda x: x if x.sum().item() > 0 else -x), (rows(2),), r"test_importer.py:\d+\n"),
        (Lambda(lambda x: (x, "text")), (rows(2),), "returns a str"),
        (hooked(), (rows(2),), "0 has a backward hook"),
        (Keywords(), ({"pair": rows(2), "pair_0": torch.ones(2)},), "two inputs .* named pair_0"),
        (Lambda(reentrant, torch.ones(4)), (rows(2),), "use_reentrant=False"),
    ],
)
def test_bad_input(model, arguments, message):
    with pytest.raises(gs.Error, match=message):
        gs.from_torch(model, *arguments)


def saved_and_loaded(program, folder):
    torch.export.save(program, folder / "model.pt2")
    return torch.export.load(folder / "model.pt2")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("decomposed", [False, True])
def test_a_saved_program(decomposed, tmp_path):
    attend = Lambda(lambda x: nn.functional.scaled_dot_product_attention(x, x, x).relu_())
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), attend, network()).double()
    model[1].weight = model[0].weight
    batch = torch.export.Dim("n", max=9)
    program = torch.export.export(model, doubles(3), dynamic_shapes=({0: batch},))
    program = program.run_decompositions() if decomposed else program
    module = gs.from_torch(saved_and_loaded(program, tmp_path))
    assert module.weights["0.weight"].aliases == ("1.weight",)
    assert_agrees(module, model, doubles(9))
    assert_agrees(module, model, doubles(1), training=False)
    with pytest.raises(ShapeError, match="batch <= 9, but batch is 10"):
        run(module, *doubles(10))


@pytest.mark.filterwarnings("ignore")
def test_a_saved_program_keeps_its_guards(tmp_path):
    model = Lambda(lambda x: x * 2 if x.shape[0] % 3 else x)
    program = torch.export.export(model, rows(4), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    module = gs.from_torch(saved_and_loaded(program, tmp_path))
    assert_agrees(module, model, rows(5))
    with pytest.raises(ShapeError, match="batch is 6"):
        run(module, *rows(6))
    with pytest.raises(gs.Error, match="must look like"):
        gs.from_torch(program, dynamic={"x": [0]})
