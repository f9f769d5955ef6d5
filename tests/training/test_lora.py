import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradsmith as gs
from gradsmith.ir import Call, Weight, postorder
from gradsmith.script import I, R
from gradsmith.transform import LoRA
from tests.frontends.torch.agreement import Lambda, run

# A function of a (batch, 5, 6) input and a weight, and the weight's shape.
USES = {
    "linear": (lambda x, w: F.linear(x, w, x[0, 0, :4]), (4, 6)),
    "matmul": (lambda x, w: x @ w, (6, 4)),
    "transposed": (lambda x, w: x @ w.T, (4, 6)),
    "on the left": (lambda x, w: w @ x, (4, 5)),
    "in parts": (lambda x, w: sum(F.linear(x, part).sin() for part in w.chunk(2)), (8, 6)),
    "tied embedding": (lambda x, w: F.linear(F.embedding((x > 0).long() * 3, w), w), (7, 4)),
    "leading rows": (lambda x, w: x + w[:5], (9, 6)),
    "conv1d": (lambda x, w: F.conv1d(x, w, stride=2, padding=1), (4, 5, 3)),
    "grouped conv2d": (lambda x, w: F.conv2d(x.mT.unflatten(1, (6, 1)), w, groups=3), (9, 2, 1, 2)),
}


def arrays(module):
    return {name: weight.array for name, weight in module.weights.items()}


@pytest.mark.parametrize("use", USES)
def test_adapters_act_as_a_low_rank_change_of_the_weight(use):
    torch.manual_seed(0)
    function, shape = USES[use]
    x, w = torch.randn(3, 5, 6), torch.randn(shape)
    lora = LoRA("w0", rank=2, alpha=3)
    module = lora(gs.from_torch(Lambda(function, w).eval(), x))
    np.testing.assert_allclose(run(module, x)[0], function(x, w), atol=1e-5)
    assert sorted(arrays(module)[f"w0.lora_{side}"].any() for side in "AB") == [False, True]

    a, b = torch.randn(shape[0], 2), torch.randn(2, w[0].numel())
    trained = {"w0.lora_A": Weight(a.numpy()), "w0.lora_B": Weight(b.numpy())}
    module = module.with_weights({**module.weights, **trained})
    changed = w + 1.5 * (a @ b).view(shape)
    np.testing.assert_allclose(run(module, x)[0], function(x, changed), rtol=1e-4, atol=1e-4)
    merged = lora.merge(arrays(module))
    assert list(merged) == ["w0"]
    np.testing.assert_allclose(merged["w0"], changed, atol=1e-6)

    nodes = postorder([module.graph("backbone").result])
    computed = [n for n in nodes if isinstance(n, Call) and len(n.args) > 1]
    assert all(n.shape not in (shape, shape[::-1]) for n in computed)


def test_only_adapters_train_and_merged_weights_go_home():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 3))
    model[2].weight = model[0].weight
    x, y = torch.randn(8, 6), torch.randn(8, 3)
    lora = LoRA(["2"], rank=2, alpha=4)
    trainer = gs.Trainer.create(
        lora(gs.from_torch(model, x)), gs.loss.MSELoss(), gs.optimizer.AdamW(0.02)
    )
    losses = [float(trainer.update(x, y)) for _ in range(30)]
    assert losses[-1] < 0.9 * losses[0]
    params = trainer.export_params()
    for name, value in model.state_dict().items():
        np.testing.assert_array_equal(params[name], value)
    model.load_state_dict({k: torch.from_numpy(v) for k, v in lora.merge(params).items()})
    np.testing.assert_allclose(trainer.predict(x), model(x).detach(), atol=1e-5)


@I.ir_module
class Written:
    I.module_attrs({"param_num": 2, "state_num": 0})

    @R.function
    def backbone(x: R.Tensor(("n", 4)), w: R.Tensor((4, 6)), table: R.Tensor((1, 3))):
        first, second = R.split(w, 2, axis=1)
        return R.matmul(x, first) * R.matmul(x, second) + table


def test_a_written_model_without_weights():
    module = LoRA("w", rank=1)(Written)
    gs.assert_structural_equal(gs.parse(module.script()), module)
    trainer = gs.Trainer.create(module, gs.loss.MSELoss(), gs.optimizer.AdamW(0.1))
    before = trainer.export_params()
    trainer.update(np.ones((2, 4)), np.ones((2, 3)))
    after = trainer.export_params()
    assert {name for name in after if (after[name] != before[name]).any()} == {
        "w.lora_A",
        "w.lora_B",
    }


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: LoRA("tabel")(Written), "matches no weight.*\n.*did you mean table"),
        (lambda: LoRA("table")(Written), "all of it is used in add"),
        (lambda: LoRA("w")(LoRA("w")(Written)), "adapters already"),
        (lambda: LoRA("w")(Written["backbone"]), "takes a module"),
        (lambda: LoRA([]), "at least one pattern"),
        (lambda: LoRA("w", rank=0), "rank must be"),
        (lambda: LoRA("w", alpha=float("nan")), "alpha must be"),
        (lambda: LoRA("w").merge({"w": np.ones((4, 6))}), "no adapters"),
        (lambda: LoRA("w").merge(arrays(LoRA("w")(Written))), "cannot merge w without w"),
        (
            lambda: LoRA("w").merge(dict.fromkeys(("w", "w.lora_A", "w.lora_B"), np.eye(2))),
            "shapes",
        ),
    ],
)
def test_bad_input(action, message):
    with pytest.raises(gs.Error, match=message):
        action()


def test_dropout_of_a_weight_is_not_lost():
    x, w = gs.Var("x", gs.TensorType(("n", 4))), gs.Var("w", gs.TensorType((4, 4)))
    backbone = gs.Function([x, w], x @ gs.op.nn.dropout(w)[0])
    with pytest.raises(gs.Error, match=r"used in nn\.dropout"):
        LoRA("w")(gs.IRModule({"backbone": backbone}, {"param_num": 1, "state_num": 0}))


def test_a_weight_that_shares_memory_is_refused():
    model = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 6))
    model[1].weight = nn.Parameter(model[0].weight.t())
    module = gs.from_torch(model, torch.randn(3, 6))
    for layer in "01":
        with pytest.raises(gs.Error, match="shares memory"):
            LoRA(layer)(module)
