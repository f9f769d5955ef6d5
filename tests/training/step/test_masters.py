import numpy as np
import pytest
import torch

import gradsmith as gs
from gradsmith.ir import Weight
from gradsmith.ir.dtypes import numpy_dtype
from tests.training.models import assert_close, backbone, everything, var

MASTER = "gradsmith/master/w"


def scaling(dtype, **options):
    """`sum(x * w)`, whose gradient is `x` whatever `w` is."""
    x, w = var("x", (3,), dtype), var("w", (3,), dtype)
    weights = {"w": Weight(np.ones(3, numpy_dtype(dtype)))}
    module = backbone([x], [w], gs.op.sum((x * w).astype("float32")), weights=weights)
    return gs.Trainer.create(module, None, gs.optimizer.AdamW(1e-4), **options)


@pytest.mark.parametrize(("dtype", "accumulate"), [("bfloat16", 1), ("float16", 2)])
def test_small_updates_add_up_as_in_float32_and_survive_a_checkpoint(dtype, accumulate, tmp_path):
    trainer, x = scaling(dtype, accumulate=accumulate), np.array([1.0, -2.0, 0.5])
    twin = torch.ones(3, requires_grad=True)
    optimizer, twin.grad = torch.optim.AdamW([twin], 1e-4), torch.tensor(x).float()
    for step in range(100):
        if step == 15:
            trainer.save(tmp_path / "run")
            trainer.zero_init_params()
            trainer.load(tmp_path / "run")
        for _ in range(accumulate):
            trainer.update(x, ())
        optimizer.step()
    np.testing.assert_allclose(everything(trainer)[MASTER], twin.detach(), atol=1e-5)
    rounded = trainer.export_params()["w"]
    assert rounded.dtype.name == dtype
    np.testing.assert_array_equal(rounded, twin.detach().numpy().astype(rounded.dtype))
    assert trainer.predict(np.eye(3)[0]) == rounded[0] != 1


def test_setting_a_weight_sets_its_master():
    trainer = scaling("float16")
    for reset in (
        lambda: trainer.load_params({"w": [1, 1, 1]}),
        trainer.zero_init_params,
        trainer.xavier_uniform_init_params,
    ):
        trainer.update(np.ones(3), ())
        reset()
        assert_close({"w": everything(trainer)[MASTER]}, trainer.export_params())


def test_running_statistics_reach_the_datas():
    model = torch.nn.BatchNorm1d(2, momentum=0.01).bfloat16()
    x = torch.tensor([[2.0, -3.0], [4.0, -1.0]]).bfloat16()
    trainer = gs.Trainer.create(gs.from_torch(model, (x,)), gs.loss.MSELoss(), gs.optimizer.SGD(0))
    twin = torch.nn.BatchNorm1d(2, momentum=0.01)
    for _ in range(400):
        trainer.update(x, x)
        twin(x.float())
    for name in ("running_mean", "running_var"):
        found = trainer.export_states()[name]
        assert found.dtype.name == "bfloat16"
        np.testing.assert_allclose(found.astype("float32"), getattr(twin, name), rtol=2**-8)
