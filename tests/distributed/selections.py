"""A script for `mpiexec -n 2`: selections and grouped products on ranks, against one process."""

import numpy as np
import pytest
from mpi4py import MPI

import gradsmith as gs
from gradsmith import op
from gradsmith.errors import ShapeError
from gradsmith.ir import Weight
from tests.ops.running import tensor

RANK = MPI.COMM_WORLD.rank


def trainer_for(config):
    x, w, experts = tensor("n", 4), tensor(4, 6, name="w"), tensor(2, 6, 3, name="experts")
    hidden = op.masked_select(op.tanh(x @ w), op.sum(x, 1) > 0, "k")
    rows = op.dim_value(hidden.shape[0])
    y = op.grouped_matmul(hidden, experts, op.stack([rows // 2, rows]))
    function = gs.Function([x, w, experts], (op.mean(y * y) + op.max(y), y), name="backbone")
    rng = np.random.default_rng(0)
    weights = {v.name_hint: Weight(rng.standard_normal(v.shape, np.float32)) for v in (w, experts)}
    backbone = gs.IRModule({"backbone": function}, {"param_num": 2, "state_num": 0}, weights)
    return gs.Trainer.create(backbone, None, gs.optimizer.SGD(0.1), parallel_config=config)


def check(config):
    def own(x, cut):
        return x if config.data_parallel == 1 else x[cut:] if RANK else x[:cut]

    alone, shared, rng = trainer_for(None), trainer_for(config), np.random.default_rng(1)
    for rows, cut in ((9, 4), (20, 0), (7, 6)):
        x = rng.standard_normal((rows, 4), np.float32)
        assert shared.update(own(x, cut), ()) == pytest.approx(alone.update(x, ()), rel=1e-5)
        with pytest.raises(ShapeError, match="has no maximum"):
            shared.update(own(-np.abs(x), cut), ())
    np.testing.assert_allclose(shared.predict(own(x, 3))[1], alone.predict(x)[1], atol=1e-5)


if __name__ == "__main__":
    check(gs.ParallelConfig(2))
    check(gs.ParallelConfig(1, 2, shard={"w": (None, "mp")}))
    print(f"rank {RANK} is done")
