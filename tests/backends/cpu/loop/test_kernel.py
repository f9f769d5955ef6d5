import numpy as np
import pytest

from gradsmith import op
from gradsmith.driver.pipeline import CompileOptions
from gradsmith.ir import Graph, Tuple
from gradsmith.ir.dims import symbols_of
from gradsmith.ir.routine import Routine
from gradsmith.runtime.threads.pool import set_num_threads
from gradsmith.target import host_target
from tests.export.devices import train_here, train_there
from tests.fuzz.guarded import Guarded
from tests.ops.running import tensor
from tests.passes.loops.models import batch, lstm, torch_losses, trainer_of


@pytest.mark.parametrize("width", [37, 800], ids=["light rows", "heavy rows"])
def test_any_share_of_the_rows_gives_the_same_bits(width):
    h, w, rng = tensor("n", width), tensor(width, width, name="w"), np.random.default_rng(0)
    results = op.scan(lambda h, _: (op.tanh(h @ w), h), h, length=3)
    run = Guarded(Routine(Graph((h, w), Tuple(results))), CompileOptions(host_target()))
    weight = (rng.normal(size=w.shape) / width**0.5).astype("float32")
    for rows in (0, 1, 13, 101):
        states, found = [rng.normal(size=(rows, width)).astype("float32")], set()
        for _ in range(3):
            states.append(np.tanh(states[-1] @ weight))
        for threads in (1, 2, 3):
            set_num_threads(threads)
            try:
                sizes = dict.fromkeys(symbols_of(h.shape), rows)
                last, earlier = run({h: states[0], w: weight}, sizes, 0xFF, at_end=True)[0]
            finally:
                set_num_threads(None)
            np.testing.assert_allclose([*earlier, last], states, atol=1e-5)
            found.add(last.tobytes())
        assert len(found) == 1


@pytest.mark.slow
def test_an_exported_library_trains_a_recurrent_model(tmp_path):
    trainer, batches = trainer_of(lstm()), [batch(13, 9), batch(2, 20)]
    trainer.export_library(tmp_path / "out", max_dims={"n": 16, "t": 20})
    here = train_here(trainer, batches)
    there = train_there(tmp_path / "out", "native", trainer, batches, here.output)
    np.testing.assert_allclose(there.losses, torch_losses(batches), rtol=1e-5)
    np.testing.assert_array_equal(there.output, here.output)
