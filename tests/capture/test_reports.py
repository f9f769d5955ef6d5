import pytest
import torch
from torch.nn import functional as F

import gradsmith as gs
from tests.capture.twins import assert_alike, contents, descend, mlp, same_as_eager


class Learner:
    def __init__(self):
        self.model, self.losses = mlp(4, 8, 3), []
        self.optimizer = torch.optim.Adam(self.model.parameters())

    @gs.jit
    def step(self, x):
        self.losses.append(descend(self.optimizer, F.dropout(self.model(x)).square().mean()))


def test_a_profile_changes_nothing_and_a_dump_shows_the_step(tmp_path):
    learner, x = Learner(), torch.randn(5, 4)
    with pytest.raises(gs.Error, match="call it once"):
        learner.step.dump()
    for _ in range(2):
        everything = [learner.model, learner.optimizer, learner.losses]
        before = contents([*everything, torch.get_rng_state()])
        rows = learner.step.profile(x).rows()
        assert_alike(contents([*everything, torch.get_rng_state()]), before, 0)
        assert any("self.model.0" in row["layers"] and row["flops"] for row in rows)
        learner.step(x)
    assert len(learner.losses) == 2
    stages = learner.step.dump(tmp_path)
    assert "R.grad.vjp" in stages["input"] and len(list(tmp_path.iterdir())) == len(stages)


def test_a_tensor_that_does_not_train_may_become_infinite():
    def script(jit):
        seen = torch.zeros(4)
        yield jit(lambda x: seen.masked_fill_(x > 0, -torch.inf).sum())(torch.arange(4.0)), seen

    same_as_eager(script)


def deep_step(**options):
    torch.manual_seed(0)
    model = mlp(*[64] * 7)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return gs.jit(lambda x: descend(optimizer, model(x).square().mean()), **options), model


@pytest.mark.slow
def test_a_memory_limit_recomputes_and_changes_no_bit():
    x, (free, free_model) = torch.randn(4096, 64), deep_step()
    expected = free(x)
    limit = free._memory.scratch.nbytes * 0.9
    lean, lean_model = deep_step(memory_limit=int(limit))
    assert_alike(contents([lean(x), lean_model]), contents([expected, free_model]), 0)
    assert lean._memory.scratch.nbytes < limit
    with pytest.raises(MemoryError, match="memory_limit is 1"):
        deep_step(memory_limit=1)[0](x)


def test_bfloat16_rounds_the_operands_of_products():
    layer, x = torch.nn.Linear(64, 64, bias=False), torch.randn(8, 64)
    expected = x.bfloat16().float() @ layer.weight.bfloat16().float().T
    found = gs.jit(lambda x: layer(x), precision="bfloat16")(x)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)
