import numpy as np
import torch

import gradsmith as gs
from gradsmith.runtime import program


def test_a_step_that_would_not_fit_recomputes_and_gives_the_same_bits(monkeypatch):
    torch.manual_seed(0)
    layers = [each for _ in range(12) for each in (torch.nn.Linear(8, 8), torch.nn.Tanh())]
    x = np.random.default_rng(0).standard_normal((4096, 8), "float32")
    module = gs.from_torch(torch.nn.Sequential(*layers).eval(), x)

    def trained():
        trainer = gs.Trainer.create(module, gs.loss.MSELoss(), gs.optimizer.SGD(0.1))
        trainer.update(x, x)
        return trainer._memory.scratch.nbytes, trainer.export_params()

    whole, expected = trained()
    monkeypatch.setattr(program, "_SMALL_ARENA", 0)
    monkeypatch.setattr(program, "available_bytes", lambda: whole * 3 // 4)
    arena, found = trained()
    assert arena <= whole * 3 // 4
    assert all(np.array_equal(found[name], expected[name]) for name in expected)
