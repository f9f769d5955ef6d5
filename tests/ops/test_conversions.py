import numpy as np
import pytest
import torch

import gradsmith as gs
from tests.ops.running import compiled, interpreted, value


def in_loops(module, name):
    return interpreted(gs.transform.LegalizeOps()(module), name)


@pytest.mark.parametrize("runner", [interpreted, compiled, in_loops])
def test_floats_wrap_in_bytes_as_in_pytorch(runner):
    numbers = [-0.5, -1.5, -129, 127.9, 200, 256, 300.7, 1027, -70001, 1e20, np.inf, np.nan]
    arrays = [torch.tensor(numbers).to(each) for each in (torch.half, torch.float, torch.double)]
    dtypes = ("uint8", "int8")
    found = value(runner, lambda *xs: [x.astype(to) for x in xs for to in dtypes], *arrays)
    # Beyond int32, what PyTorch gives depends on the processor.
    defined = [torch.where(x.double().abs() < 2**31, x, 0) for x in arrays]
    expected = [x.to(getattr(torch, to)).tolist() for x in defined for to in dtypes]
    assert [each.tolist() for each in found] == expected
