"""Deep backbones with a batch for each, and the arena that their training steps are planned in."""

import numpy as np

import gradsmith as gs
from gradsmith import op
from gradsmith.driver.pipeline import lower
from gradsmith.ir import Weight
from gradsmith.ir.dims import substitute
from gradsmith.lower.kernel import WORKERS
from tests.training.models import backbone, var


class Weights:
    def __init__(self):
        self.params, self.arrays, self.rng = [], {}, np.random.default_rng(0)

    def __call__(self, *shape):
        name = f"w{len(self.params)}"
        self.params.append(var(name, shape))
        scale = (np.prod(shape) / shape[-1]) ** -0.5
        self.arrays[name] = Weight((self.rng.normal(size=shape) * scale).astype("float32"))
        return self.params[-1]

    def backbone(self, x, result, states=()):
        return backbone([x], self.params, result, states, self.arrays)


def transformer(depth, dropout=0.0, marked=False):
    new = Weights()
    h = x = var("x", ("n", 16, 32))
    for _ in range(depth):
        h = op.grad.start_checkpoint(h) if marked else h
        normal = op.nn.layer_norm(h, new(32), new(32), axes=-1)
        q, k, v = (op.reshape(normal @ new(32, 32), (-1, 16, 2, 16)) for _ in range(3))
        mixed = op.nn.attention(q, k, v, causal_mask="TopLeft", dropout=dropout)
        h = h + op.reshape(mixed, h.shape) @ new(32, 32)
        hidden = op.nn.gelu_tanh(h @ new(32, 128) + new(128))
        h = h + op.nn.dropout(hidden, dropout)[0] @ new(128, 32) * 0.3
        h = op.grad.end_checkpoint(h) if marked else h
    return new.backbone(x, op.mean(h, 1) @ new(32, 3))


def convnet(depth):
    new, states, updated = Weights(), [], []
    h = x = var("x", ("n", 8, 8, 8))
    for layer in range(depth):
        states += [var(f"mean{layer}", (8,)), var(f"variance{layer}", (8,))]
        convolved = op.nn.conv2d(h, new(8, 8, 3, 3), padding=1)
        normal, *statistics = op.nn.batch_norm(convolved, new(8), new(8), *states[-2:], axis=1)
        h, updated = op.nn.relu(normal), updated + statistics
    return new.backbone(x, (op.mean(h, (2, 3)) @ new(8, 3), *updated), states)


def batch(model, rows):
    rng = np.random.default_rng(rows)
    shape = (rows, *model["backbone"].params[0].shape[1:])
    return rng.normal(size=shape).astype("float32"), rng.integers(3, size=rows)


def trainer_of(model, **options):
    return gs.Trainer.create(model, gs.loss.CrossEntropyLoss(), gs.optimizer.Adam(1e-3), **options)


def planned_arena(trainer, arrays):
    program = trainer._engine.train
    plan = lower(program.routine, program.options)
    sizes = program.sizes([array.shape for array in arrays]) | {WORKERS: 1}
    for each in plan.sizing:
        sizes[each.name] = substitute(each.value, sizes)
    return substitute(plan.total, sizes)
