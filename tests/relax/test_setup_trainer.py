import numpy as np
import pytest

import gradsmith as gs
from gradsmith.script import I, R
from tests.training.models import assert_close, cross_entropies, data, mlp, mlp_logits, noisy_net


@I.ir_module
class Layer:
    I.module_attrs({"param_num": 2, "state_num": 0})

    @R.function
    def backbone(
        x: R.Tensor((1, 10), "float32"),
        w: R.Tensor((10, 5), "float32"),
        b: R.Tensor((5,), "float32"),
    ):
        with R.dataflow():
            out = R.nn.relu(R.matmul(x, w) + b)
            R.output(out)
        return out


ROW = gs.TensorType((1, 5))
LABELLED = [gs.TensorType(("m", 3)), gs.TensorType(("m",), "int64")]
X, TARGET = np.ones((1, 10), "float32"), [[0, 0, 1, 0, 0]]


def known_module():
    return gs.SetupTrainer(gs.loss.MSELoss("sum"), gs.optimizer.SGD(0.01), [ROW, ROW])(Layer)


def machine(module):
    return gs.VirtualMachine(gs.compile(module, "llvm"), gs.cpu())


def test_the_known_run_and_trainers_that_share_a_machine():
    module = known_module()
    vm = machine(module)
    trainer, idle = gs.Trainer(module, vm, gs.cpu()), gs.Trainer(module, vm, gs.cpu())
    losses = [trainer.update([X], TARGET).numpy() for _ in range(200)]
    np.testing.assert_allclose(losses[:3], [1.0, 0.6084, 0.37015054], rtol=1e-6)
    assert losses[-1] < 1e-7
    np.testing.assert_allclose(trainer.predict(X), [[0, 0, 0.9999998, 0, 0]], 0, 2e-7)
    assert not idle.export_params()["w"].any()


def test_the_added_functions_compose_into_a_step():
    module = known_module()
    assert module.attrs["input_num"] == 1
    assert gs.well_formed(module)
    assert module["backbone"] is Layer["backbone"]
    vm, params = machine(module), (np.zeros((10, 5), "float32"), np.zeros(5, "float32"))
    loss, gradients = vm["backbone_loss_adjoint"](X, *params, TARGET)
    params, state = vm["optimizer"](params, gradients, module.attrs["optim_state"])
    assert (loss, state[0]) == (1, 1)
    assert float(vm["backbone_loss"](X, *params, TARGET)) == pytest.approx(0.6084)


def test_unset_weights_are_named():
    module = known_module()
    trainer = gs.Trainer(module, machine(module), gs.cpu(), False)
    with pytest.raises(gs.Error, match="not set: w, b"):
        trainer.predict(X)
    trainer.load_params({"w": np.zeros((10, 5))})
    with pytest.raises(gs.Error, match=r"not set: b\n"):
        trainer.update(X, TARGET)
    trainer.xaiver_uniform_init_params()
    for array in trainer.export_params().values():
        bound = np.sqrt(6 / sum(array.shape))
        assert bound / 3 < np.abs(array).max() <= bound
    trainer.zero_init_params()
    assert trainer.update(X, TARGET) == 1


def test_a_printed_module_trains_as_create_does():
    loss = gs.loss.CrossEntropyLoss()
    module = gs.SetupTrainer(loss, gs.optimizer.Adam(0.05), LABELLED)(noisy_net())
    parsed = gs.parse(module.script())
    gs.assert_structural_equal(parsed, module)
    long = gs.Trainer(parsed, machine(parsed), gs.cpu())
    short = gs.Trainer.create(noisy_net(), loss, gs.optimizer.Adam(0.05))
    long.load_params(short.export_params())
    long.load_states(short.export_states())
    for seed in range(3):
        assert long.update(*data(9, seed=seed)) == pytest.approx(short.update(*data(9, seed=seed)))
    assert_close(long.export_states(), short.export_states(), 1e-6)
    assert long.evaluate(*data(20)) == pytest.approx(short.evaluate(*data(20)))


def test_the_modules_weights_are_the_start():
    module = gs.SetupTrainer(gs.loss.CrossEntropyLoss(), gs.optimizer.SGD(0.1), LABELLED)(mlp())
    (x, y), arrays = data(7), {name: weight.array for name, weight in mlp().weights.items()}
    loss = gs.Trainer(module, machine(module), gs.cpu(), False).update(x, y)
    assert float(loss) == pytest.approx(cross_entropies(mlp_logits(arrays, x), y).mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("module", "reduction", "types", "message"),
    [
        (gs.IRModule(Layer.functions), "sum", [ROW, ROW], "param_num"),
        (Layer.with_attr("state_num", 1), "sum", [ROW, ROW], "too few"),
        (Layer, "none", [ROW, ROW], "floating scalar"),
        (Layer, "sum", [gs.TensorType((1, 4))] * 2, r"\(1, 4\), but has \(1, 5\)"),
    ],
)
def test_what_does_not_fit_is_refused(module, reduction, types, message):
    with pytest.raises(gs.Error, match=message):
        gs.SetupTrainer(gs.loss.MSELoss(reduction), gs.optimizer.SGD(0.1), types)(module)


def test_a_trainer_needs_a_module_that_was_set_up():
    with pytest.raises(gs.Error, match="SetupTrainer"):
        gs.Trainer(Layer, machine(Layer), gs.cpu())
