import numpy as np
import pytest

import gradsmith as gs
from gradsmith.codegen import parts

MODEL = """
@I.ir_module
class Model:
    I.module_attrs({"param_num": 2, "state_num": 0})

    @R.function
    def backbone(x: R.Tensor(("n", 24)), w: R.Tensor((24, 40)), v: R.Tensor((40, 5))):
        return R.matmul(R.nn.softmax(R.tanh(R.matmul(x, w))), v)
"""


def trained(monkeypatch, cpus):
    """The losses and the weights after some steps, and the number of objects that ran them."""
    monkeypatch.setattr(parts, "LEAST_LINES", 1 if cpus > 1 else 1 << 30)
    monkeypatch.setattr(parts, "_MOST_PARTS", cpus)
    monkeypatch.setattr(parts.system, "allowed_cpus", lambda: set(range(8)))
    counts, split = [1], parts.split
    monkeypatch.setattr(parts, "split", lambda *a: (counts.append(len(x := split(*a))), x)[1])
    rng = np.random.default_rng(0)
    trainer = gs.Trainer.create(gs.parse(MODEL), gs.loss.CrossEntropyLoss(), gs.optimizer.Adam(0.1))
    weights = {"w": rng.normal(size=(24, 40)), "v": rng.normal(size=(40, 5))}
    trainer.load_params({name: x.astype("float32") for name, x in weights.items()})
    x, y = rng.normal(size=(300, 24)).astype("float32"), rng.integers(5, size=300)
    losses = [float(trainer.update([x], [y])) for _ in range(3)]
    with pytest.raises(IndexError):  # a check that fails in another part still ends the call
        trainer.update([x], [y + 5])
    return losses, np.asarray(trainer.predict(x)).tobytes(), max(counts)


def test_a_step_in_parts_gives_the_same_bits(monkeypatch):
    monkeypatch.setenv("GRADSMITH_CACHE_MB", "0")
    *whole, one = trained(monkeypatch, 1)
    *divided, several = trained(monkeypatch, 3)
    assert (one, several) == (1, 4)
    assert divided == whole
    assert whole[0][2] < whole[0][0]
