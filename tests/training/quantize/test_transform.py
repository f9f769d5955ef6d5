import copy
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradsmith as gs
from gradsmith.runtime.threads.pool import current_pool
from gradsmith.transform import LoRA, Quantize
from tests.export.devices import train_here, train_there


class Tied(nn.Module):
    """A table that is also a fused head, both layouts of a matrix, and rows that end mid-group."""

    def __init__(self, words=1030, width=64, inner=75):
        super().__init__()
        self.table, self.up = nn.Embedding(words, width), nn.Linear(width, inner)
        self.down = nn.Parameter(torch.randn(inner, width) / 8)
        self.back = nn.Linear(inner, width, bias=False)
        self.gain = nn.Parameter(torch.full((width,), 0.1))
        self.register_buffer("shift", torch.randn(3, width))

    def forward(self, ids):
        x = self.table(ids) * self.gain
        h = self.up(x).tanh()
        return F.linear(
            (h @ self.down + self.back(h) + self.shift.sum(0)) * self.gain, self.table.weight
        )


@pytest.fixture(scope="module")
def imported():
    torch.manual_seed(0)
    model, ids = Tied().eval(), torch.randint(1030, (37,))
    return model, gs.from_torch(model, ids), ids


def formats(module):
    codes = {n: w.array.dtype.name for n, w in module.weights.items() if n.endswith(".codes")}
    return {name.removesuffix(".codes"): dtype for name, dtype in codes.items()}


def trainer_of(module, **options):
    return gs.Trainer.create(module, gs.loss.CrossEntropyLoss(), gs.optimizer.SGD(1.0), **options)


@pytest.mark.parametrize("format_", [pytest.param("int8", marks=pytest.mark.slow), "int4"])
def test_gradients_are_pytorchs_on_the_dequantized_weights(imported, format_):
    model, module, ids = imported
    trainer = trainer_of(Quantize(format_, ["table", "up", "down", "back"])(module))
    twin = copy.deepcopy(model)
    trainer.copy_to(twin)
    error = (twin.up.weight - model.up.weight).norm() / model.up.weight.norm()
    assert 0 < error < {"int8": 0.01, "int4": 0.1}[format_]
    loss = F.cross_entropy(twin(ids), ids.flip(0))
    loss.backward()
    np.testing.assert_allclose(trainer.update(ids, ids.flip(0)), loss.item(), rtol=1e-5)
    after = trainer.export_params()
    for name, param in twin.named_parameters():
        expected = param - param.grad if param.ndim == 1 else param
        np.testing.assert_allclose(after[name], expected.detach(), atol=2e-6, err_msg=name)
    assert not re.search(r"masked\.gather\.v\d+i(8|16)", trainer.dump()["llvm"])


@pytest.mark.parametrize("precision", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_no_weight_is_expanded_into_the_arena(precision):
    torch.manual_seed(0)
    model, ids = Tied(4096, 512, 2048).eval(), torch.arange(4)
    plain = gs.from_torch(model, ids)
    module = Quantize("int4", "*")(plain)
    memory = trainer_of(module, precision=precision).summary(batch=4).memory
    assert sorted(formats(module)) == ["back.weight", "down", "table.weight", "up.weight"]
    assert memory["frozen parameters"] < 4.6 / 8 * (4096 + 3 * 2048) * 512
    # Each thread expands a block. The smallest weight would take 2 MB more, even in bfloat16.
    in_place = trainer_of(plain, trainable=["gain", "*.bias"]).summary(batch=4).memory
    extra = memory["activations and scratch"] - in_place["activations and scratch"]
    assert extra < current_pool().workers * 600_000


def test_by_default_tables_and_the_output_layer_keep_eight_bits(imported):
    assert formats(Quantize("int4")(imported[1])) == {
        "table.weight": "int8", "up.weight": "uint8", "down": "uint8", "back.weight": "uint8",
    }  # fmt: skip
    untied = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 32), nn.Linear(32, 50)).eval()
    found = formats(Quantize("int4")(gs.from_torch(untied, torch.arange(3))))
    assert found == {"0.weight": "int8", "1.weight": "uint8", "2.weight": "int8"}
    untied[1].requires_grad_(False)
    assert formats(Quantize("int4")(gs.from_torch(untied, torch.arange(3)))) == {
        "1.weight": "uint8"
    }


@pytest.mark.slow
def test_adapters_go_on_before_or_after_and_parameters_load_back(imported):
    _, module, ids = imported
    lora, quantize = LoRA(["up", "down"], rank=32), Quantize("int4")
    first, second = trainer_of(lora(quantize(module))), trainer_of(quantize(lora(module)))
    for _ in range(2):
        assert first.update(ids, ids) == second.update(ids, ids)
    params = first.export_params()
    assert set(lora.merge(params)) == set(module.weights)
    second.load_params(list(params.values()))
    assert all(np.array_equal(x, params[name]) for name, x in second.export_params().items())
    second.load_params({"down": -2 * module.weights["down"].array})
    np.testing.assert_array_equal(second.export_params()["down"], -2 * params["down"])


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [False, True])
def test_repeated_layers_expand_no_more_than_the_weight_that_a_loop_packs(is_shared):
    torch.manual_seed(0)
    layers = [nn.Linear(768, 768)] * 24 if is_shared else [nn.Linear(768, 768) for _ in range(24)]
    model = nn.Sequential(*(each for layer in layers for each in (layer, nn.Tanh()))).eval()
    x, y = torch.randn(2, 768), torch.arange(2)
    trainer = trainer_of(Quantize("int4")(gs.from_torch(model, x)))
    trainer.copy_to(model)
    assert trainer.update(x, y) == pytest.approx(F.cross_entropy(model(x), y).item(), rel=1e-5)
    packed = is_shared * 768 * 768 * 4
    assert trainer._memory.scratch.nbytes < packed + 700_000 + current_pool().workers * 400_000


@pytest.mark.slow
def test_a_quantized_base_trains_alike_in_c(imported, tmp_path):
    _, module, ids = imported
    trainer = trainer_of(LoRA("up")(Quantize("int4")(module)))
    trainer.export_library(tmp_path)
    batches = [(ids.numpy(), ids.flip(0).numpy())] * 3
    here = train_here(trainer, batches)
    there = train_there(tmp_path, "native", trainer, batches, here.output)
    assert here.losses[-1] < here.losses[0]
    np.testing.assert_allclose(there.losses, here.losses, rtol=1e-6)
    np.testing.assert_allclose(there.output, here.output, atol=1e-5)


def test_a_quantized_module_is_saved_as_it_is(imported, tmp_path):
    module = Quantize("int4")(imported[1])
    gs.save_module(module, tmp_path / "net.py")
    loaded = gs.load_module(tmp_path / "net.py")
    gs.assert_structural_equal(loaded, module)
    assert formats(loaded) == formats(module)


def test_mistakes_are_named(imported):
    module = imported[1]
    with pytest.raises(gs.Error, match='"int8" or "int4", not \'nf4\''):
        Quantize("nf4")
    with pytest.raises(gs.Error, match="'gain' matches no floating weight"):
        Quantize("int8", "gain")(module)
    with pytest.raises(gs.Error, match="no weight to quantize"):
        Quantize("int8")(Quantize("int8")(module))
    with pytest.raises(gs.Error, match="matches no floating parameter"):
        trainer_of(Quantize("int8")(module), trainable="back.*")
