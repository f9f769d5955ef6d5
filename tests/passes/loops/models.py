"""A recurrent classifier, with its twin in PyTorch."""

import numpy as np

import gradsmith as gs
from gradsmith import op
from gradsmith.driver.pipeline import run_passes
from gradsmith.ir import Weight, postorder
from gradsmith.ir.graph import is_call
from tests.training.models import backbone, var

VOCAB, WIDTH = 7, 20
SHAPES = {
    "table": (VOCAB, 5), "w": (4 * WIDTH, 5), "u": (4 * WIDTH, WIDTH), "b": (4 * WIDTH,),
    "head": (VOCAB, WIDTH),
}  # fmt: skip


def lstm(dropout=0.0):
    """Everything is written inside the body, so it is the compiler that must move it out."""
    rng, ids = np.random.default_rng(0), var("ids", ("n", "t"), "int64")
    weights = {k: Weight((rng.normal(size=v) * 0.3).astype("float32")) for k, v in SHAPES.items()}
    table, w, u, b, head = params = [var(name, shape) for name, shape in SHAPES.items()]

    def step(state, token):
        gates = op.linear(op.take(table, token, 0), w, b) + op.linear(state[0], u)
        admit, keep, new, show = op.split(gates, 4, -1)
        memory = op.sigmoid(keep) * state[1] + op.sigmoid(admit) * op.tanh(new)
        hidden = op.nn.dropout(op.sigmoid(show) * op.tanh(memory), dropout)[0]
        return (hidden, memory), op.linear(hidden, head)

    zeros = op.zeros((ids.shape[0], WIDTH), "float32")
    logits = op.scan(step, (zeros, zeros), op.permute_dims(ids))[1]
    return backbone([ids], params, op.mean(logits, 0), weights=weights)


def trainer_of(module=None, **options):
    loss, optimizer = gs.loss.CrossEntropyLoss(), gs.optimizer.SGD(0.5)
    return gs.Trainer.create(module or lstm(), loss, optimizer, **options)


def batch(rows, length):
    rng = np.random.default_rng(rows)
    return rng.integers(VOCAB, size=(rows, length)), rng.integers(VOCAB, size=rows)


def torch_losses(batches):
    import torch

    arrays = {name: torch.tensor(each.array) for name, each in lstm().weights.items()}
    table, head = arrays["table"].requires_grad_(), arrays["head"].requires_grad_()
    cells = torch.nn.LSTM(5, WIDTH, batch_first=True)
    cells.load_state_dict(
        dict(zip(cells.state_dict(), [*map(arrays.get, "wub"), arrays["b"] * 0], strict=True))
    )
    optimizer, losses = torch.optim.SGD([table, head, *list(cells.parameters())[:3]], 0.5), []
    for ids, labels in batches:
        optimizer.zero_grad()
        logits = (cells(table[torch.tensor(ids)])[0] @ head.T).mean(1)
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def scans_in(root):
    return [node for node in postorder([root]) if is_call(node, op.scan)]


def final_scans(trainer):
    program = trainer._engine.train
    return scans_in(run_passes(program.routine, program.options).roots)
