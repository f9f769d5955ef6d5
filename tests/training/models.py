"""Small models and data for the trainer's tests, with their twins in PyTorch."""

import numpy as np

import gradsmith as gs
from gradsmith.ir import Weight


def backbone(inputs, params, result, states=(), weights=None):
    function = gs.Function([*inputs, *params, *states], result, name="backbone")
    attrs = {"param_num": len(params), "state_num": len(states)}
    return gs.IRModule({"backbone": function}, attrs, weights)


def var(name, shape, dtype="float32"):
    return gs.Var(name, gs.TensorType(shape, dtype))


def mlp(dtype="float32", hidden=6):
    """`tanh(x @ a.weight + a.bias) @ b.weight`, from 4 features to 3 classes."""
    shapes = {"a.weight": (4, hidden), "a.bias": (hidden,), "b.weight": (hidden, 3)}
    rng = np.random.default_rng(0)
    weights = {k: Weight((rng.normal(size=v) * 0.5).astype(dtype)) for k, v in shapes.items()}
    x = var("x", ("n", 4), dtype)
    a, bias, b = params = [var(name, shape, dtype) for name, shape in shapes.items()]
    return backbone([x], params, gs.op.tanh(x @ a + bias) @ b, weights=weights)


def mlp_logits(params, x):
    return np.asarray(np.tanh(x @ params["a.weight"] + params["a.bias"]) @ params["b.weight"])


def cross_entropies(logits, labels):
    logits = np.asarray(logits, np.float64)
    return np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), labels]


class TorchMLP:
    """`mlp` in PyTorch, from the same weights."""

    def __init__(self, dtype="float32"):
        import torch

        arrays = {name: weight.array for name, weight in mlp(dtype).weights.items()}
        self.params = {k: torch.tensor(v, requires_grad=True) for k, v in arrays.items()}

    def backward(self, x, y):
        import torch

        a, bias, b = self.params.values()
        a.grad = bias.grad = b.grad = None
        logits = torch.tanh(torch.tensor(x) @ a + bias) @ b
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(y))
        loss.backward()
        return loss.item()

    def arrays(self):
        return {name: param.detach().numpy() for name, param in self.params.items()}


def noisy_net():
    """A classifier with batch norm and dropout, and no weights of its own."""
    x = var("x", ("n", 4))
    params = [var("w1", (4, 8)), var("gamma", (8,)), var("beta", (8,)), var("w2", (8, 3))]
    states = [var("mean", (8,)), var("variance", (8,))]
    normal, *new_states = gs.op.nn.batch_norm(x @ params[0], *params[1:3], *states, axis=1)
    logits = gs.op.nn.dropout(gs.op.nn.relu(normal), 0.25)[0] @ params[3]
    return backbone([x], params, (logits, *new_states), states)


def noisy_trainer():
    """Everything that a checkpoint has to carry, in one trainer."""
    optimizer = gs.optimizer.AdamW(gs.schedule.warmup(gs.schedule.cosine(0.05, 12), 2))
    return gs.Trainer.create(noisy_net(), gs.loss.CrossEntropyLoss(), optimizer, accumulate=3)


def classifier(optimizer=None, dtype="float32", **options):
    optimizer = optimizer or gs.optimizer.SGD(0.1)
    return gs.Trainer.create(mlp(dtype), gs.loss.CrossEntropyLoss(), optimizer, **options)


def data(rows, dtype="float32", seed=1):
    x = np.random.RandomState(seed).normal(size=(rows, 4)).astype(dtype)
    return x, x[:, :3].argmax(1)


def assert_close(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], 0, tolerance, err_msg=name)


def everything(trainer):
    """All that a trainer holds, for showing that something left it alone."""
    return {name: trainer._engine.read(name) for name in trainer._engine.entries}
