import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import gradsmith as gs
from gradsmith.dynamo import backend
from tests.frontends.torch.agreement import assert_agrees, run, tensors_in


class Tagger(nn.Module):
    def __init__(self, kind=nn.LSTM, whole=False, is_sorted=False):
        super().__init__()
        self.cells = kind(3, 4, 2, batch_first=True, bidirectional=True)
        self.whole, self.is_sorted = whole, is_sorted

    def forward(self, x, lengths):
        start = None
        if isinstance(self.cells, nn.GRU):
            start = x[:, 0, :1].expand(4, -1, 4).contiguous()
        packed = pack_padded_sequence(x, lengths.cpu(), True, self.is_sorted)
        y, last = self.cells(packed, start)
        return pad_packed_sequence(y, True, -1.0, x.shape[1] if self.whole else None), last


def batch(*lengths, padded=None):
    x, lengths = torch.randn(len(lengths), padded or max(lengths), 3), torch.tensor(lengths)
    x[torch.arange(x.shape[1]) >= lengths[:, None]] = torch.nan
    return x, lengths


def imported(model):
    return gs.from_torch(model, batch(3, 2), {"x": {1: "length"}})


def test_rows_in_any_order_and_any_padding():
    module = imported(model := Tagger(nn.GRU, whole=True).eval())
    for arguments in (batch(2, 5, 1, 5), batch(2, padded=4)):
        assert_agrees(module, model, arguments)


@pytest.mark.slow
def test_what_pytorch_would_refuse_or_cut_is_an_error():
    module = imported(model := Tagger(is_sorted=True).eval())
    assert_agrees(module, model, batch(4, 2, 1))
    for arguments, message in [
        (batch(2, 4), "enforce_sorted=False"),
        (batch(2, 0), "from 1 to the padded length"),
        (batch(3, 2, padded=5), "pass it total_length"),
    ]:
        with pytest.raises(gs.Error, match=message):
            run(module, *arguments)


def assert_jitted_steps_agree(model, forward, batches):
    def step_of(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(*arguments):
            optimizer.zero_grad()
            outputs = [y for y in tensors_in(forward(model, *arguments)) if y.requires_grad]
            (loss := sum(y.sin().mean() for y in outputs)).backward()
            optimizer.step()
            return loss

        return step

    ours, theirs = gs.jit(step_of(model)), step_of(eager := copy.deepcopy(model))
    for arguments in batches:
        torch.testing.assert_close(ours(*arguments), theirs(*arguments), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_jitted_step_whose_longest_row_varies():
    model = Tagger()
    model.cells = nn.LSTM(3, 4, batch_first=True)
    batches = batch(2, 5, 1), batch(5, 3), batch(1, 3, 2, padded=5), batch(4, 2, padded=5)
    assert_jitted_steps_agree(model, Tagger.__call__, batches)


@pytest.mark.slow
def test_a_jitted_step_that_is_given_a_packed_sequence_and_reads_its_data():
    batches = [[pack_padded_sequence(*batch(*n), True, False)] for n in ((2, 4, 1), (4, 4, 3))]
    assert_jitted_steps_agree(nn.RNN(3, 4), lambda cells, x: cells(x)[0].data, batches)


@pytest.mark.slow
def test_the_backend_leaves_packed_sequences_to_eager_mode():
    model, arguments = Tagger(), batch(2, 4, 1)
    torch.testing.assert_close(torch.compile(model, backend=backend)(*arguments), model(*arguments))
