import copy
import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradsmith.dynamo import graph
from gradsmith.errors import OutOfRangeError, UnsupportedError

slow = pytest.mark.slow


def compiled(function, **options):
    return torch.compile(function, backend="gradsmith", **options)


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def agree(function, script, **options):
    """`script(function)` gives the same tensors whether or not the function is compiled."""
    results = []
    for each in (copy.deepcopy(function), compiled(function, **options)):
        torch.manual_seed(1)
        results.append(script(each))
    assert_close(results[1], results[0], rtol=1e-4, atol=1e-5)


@pytest.fixture
def traces(monkeypatch):
    made, original = [], graph.NativeFunction
    monkeypatch.setattr(graph, "NativeFunction", lambda *a: made.append(original(*a)) or made[-1])
    return made


def test_rows_that_a_mask_leaves_out_are_skipped_in_both_passes(traces):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(8, 2048), nn.GELU(), nn.Linear(2048, 3))

        def forward(self, x, mask):
            return (self.net(x) * mask[..., None]).sum(1)

    def script(model):
        for share in (0.5, 0, 1):
            model(torch.randn(3, 5, 8), torch.rand(3, 5) < share).sin().sum().backward()
        return [each.grad for each in model.parameters()]

    agree(Tagger(), script)
    assert "live_rows" in str(traces[0]._backward.checks[0].attrs)


def test_batch_norm_trains_with_several_forward_calls_before_a_backward(traces):
    def script(model):
        sum(model(torch.randn(n, 4)).sin().sum() for n in (5, 7, 9)).backward()
        return [p.grad for p in model.parameters()], list(model.buffers())

    agree(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.GELU()), script, dynamic=True)
    assert len(traces) == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    def script(model):
        with mode():
            y = model(torch.randn(2, 4))
        return y, y.requires_grad, torch.is_grad_enabled()

    agree(nn.Linear(4, 3), script)


def test_dropout_has_one_mask_for_each_call_and_follows_the_seed():
    function = compiled(lambda x: F.dropout(x, 0.5))
    a, b = (torch.ones(200, requires_grad=True) for _ in range(2))
    torch.manual_seed(3)
    first, second = function(a), function(b)
    (first + second).sum().backward()
    assert_close((a.grad, b.grad), (first, second))
    assert set(first.tolist()) == {0, 2} and not torch.equal(first, second)
    torch.manual_seed(3)
    assert torch.equal(function(a), first)


def test_strided_inputs_and_gradients():
    def script(function):
        a, b = leaf(4, 3), leaf(3, 8)
        y = function(a.t(), b[:, ::2])
        y.backward(torch.randn(3, 8)[:, ::2])
        return y, y.stride(), a.grad, b.grad

    agree(lambda a, b: a.tanh() * b, script)


def test_unused_results_give_no_gradient_and_no_nan():
    def script(function):
        a, b = torch.zeros(3, requires_grad=True), leaf(3)
        used, unused, index, constant = function(a, b)
        used.sum().backward(retain_graph=True)
        first = a.grad.clone(), b.grad
        unused.sum().backward()
        return first, b.grad, index, constant.requires_grad

    agree(lambda a, b: (a.exp(), a.sqrt() + b * b, b.argmax(), b.detach() * 2), script)


def test_results_share_memory_as_in_eager_mode():
    def function(x):
        y = x * 2
        return x[1:].t(), y, y.view(-1)

    def script(function):
        w = leaf(3, 2)
        x = w * 1
        part, y, flat = function(x)
        part.mul_(3)
        flat.add_(1)
        (x.sin() + y.cos()).sum().backward()
        return x, y, w.grad

    agree(function, script, dynamic=True)


def test_writes_to_inputs_are_differentiated():
    def function(x, w, total):
        y = x.mul_(w).sin() * total.clone()
        total[0] += 1
        return y

    def script(function):
        v, w, total = leaf(3), leaf(3), torch.randn(6)
        x = v * 1
        (function(x, w, total[::2]) + x).sum().backward()
        return x, total, v.grad, w.grad

    agree(function, script)


def test_numbers_cross_a_graph_break(traces):
    def function(x, count, scale):
        y, rows = x * count * scale, x.shape[0] * 2 + count
        torch._dynamo.graph_break()
        return y, rows

    def script(function):
        return [function(torch.randn(n, 2), n + 4, n / 3) for n in (3, 4, 5)]

    agree(function, script, dynamic=True)
    assert len(traces) == 1


def test_misuse_of_autograd_is_refused():
    function, x = compiled(lambda x: x.sin()), leaf(3) * 1
    with pytest.raises(UnsupportedError, match=r"create_graph=True\nhint: .*gs.jit"):
        torch.autograd.grad(function(x).sum(), x, create_graph=True)
    y = function(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_overlapping_inputs_are_not_written():
    function, x = compiled(lambda a, b: a.add_(1) * b), torch.zeros(4)
    assert_close(function(torch.zeros(3), torch.ones(3)), torch.ones(3))
    with pytest.raises(UnsupportedError, match="overlap"):
        function(x[1:], x[:3])
    assert not x.any()


def decomposes(x):
    return torch.linalg.qr(x).Q


def test_a_refusal_is_short_and_names_the_line():
    with pytest.raises(UnsupportedError) as caught:
        compiled(decomposes)(leaf(3, 3))
    where, message, hint = str(caught.value).splitlines()
    assert where == f"{__file__}:{inspect.getsourcelines(decomposes)[1] + 1}"
    assert "qr" in message and "torch.compiler.disable" in hint


@slow
def test_a_wide_cross_entropy_and_a_bad_label():
    def function(x, w, labels):
        return F.cross_entropy(F.linear(x, w), labels)

    def script(function):
        x, w = leaf(5, 8), leaf(1024, 8)
        loss = function(x, w, torch.randint(1024, (5,)))
        (loss * 3).backward()
        return loss, x.grad, w.grad

    agree(function, script)
    with pytest.raises(OutOfRangeError, match="1024"):
        compiled(function)(leaf(5, 8), leaf(1024, 8), torch.full((5,), 1024))


@slow
def test_checkpoints_and_a_whole_step_with_its_optimizer():
    def step(model, optimizer, x):
        optimizer.zero_grad()
        checkpoint(model, x, use_reentrant=False).square().mean().backward()
        optimizer.step()

    def script(step):
        model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for _ in range(2):
            step(model, optimizer, torch.randn(2, 2, 5, 5))
        return list(model.parameters())

    agree(step, script)


@slow
def test_transformers_trainer_has_the_losses_of_eager_mode(tmp_path, traces):
    import transformers as hf

    config = hf.DistilBertConfig(
        vocab_size=50, dim=16, n_layers=1, n_heads=2, hidden_dim=32, max_position_embeddings=16,
        dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0, initializer_range=0.3,
    )  # fmt: skip
    model = hf.DistilBertForSequenceClassification(config)
    rows = [torch.randint(1, 50, (3 + n % 11,)) for n in range(22)]

    def collate(batch):
        ids = nn.utils.rnn.pad_sequence(batch, batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids[:, 0] % 2}

    def losses(**options):
        arguments = hf.TrainingArguments(
            tmp_path, per_device_train_batch_size=4, num_train_epochs=2, learning_rate=1e-2,
            logging_steps=1, save_strategy="no", report_to=[], use_cpu=True, disable_tqdm=True,
            remove_unused_columns=False, **options,
        )  # fmt: skip
        trainer = hf.Trainer(copy.deepcopy(model), arguments, collate, rows)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    expected = losses()
    assert losses(torch_compile_backend="gradsmith") == pytest.approx(expected, rel=1e-3)
    assert len(expected) == 12 and 1 <= len(traces) <= 3
