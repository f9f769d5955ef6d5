"""Each of ONNX's node cases passes or is refused, and docs/onnx.md says how many do which."""

import re
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from tests.frontends.onnx.models import compiled, interpreted
from tests.frontends.onnx.node_cases import all_cases, check, imported

DOCS = Path(__file__).parents[3] / "docs/onnx.md"
COMPILED_ONE_IN = 12


def exact_causal_attention(*inputs):
    wide = (torch.from_numpy(each.astype(np.float64)) for each in inputs)
    return torch.nn.functional.scaled_dot_product_attention(*wide, is_causal=True).numpy()


# The expected value of this case comes from a softmax that rounds to float16 after each step, and
# uses up nearly all of the tolerance itself. The same tolerance is applied to the exact value.
EXACT = {"test_attention_4d_causal_fp16_expanded": exact_causal_attention}


def sweep(compiles):
    counts, wrong = Counter(), []
    for original in all_cases():
        try:
            outcome, module, case = imported(original)
            if case.name in EXACT:
                exact = EXACT[case.name](*case.inputs).astype(case.outputs[0].dtype)
                outcome, case = "passes exact", case._replace(outputs=[exact])
            if module is not None:
                check(case, interpreted(module, *case.inputs))
                if compiles(case):
                    check(case, compiled(module)(*case.inputs))
            counts[outcome] += 1
        except Exception as error:
            wrong.append(f"{original.name}: {error!r:.300}")
    assert not wrong, "\n".join(wrong)
    return counts


def assert_documented(counts):
    text = DOCS.read_text()
    assert counts["passes"] > counts["refused"]
    if f"onnx {onnx.__version__}" in text:  # other versions have other cases
        outcomes = ("passes", "passes fixed", "passes exact", "refused")
        documented = [int(count) for count in re.findall(r"\| (\d+) \|$", text, re.MULTILINE)]
        assert documented == [*(counts[each] for each in outcomes), counts.total()]


@pytest.mark.slow
def test_interpreted_and_a_share_compiled():
    assert_documented(sweep(lambda case: zlib.crc32(case.name.encode()) % COMPILED_ONE_IN == 0))


@pytest.mark.models
def test_all_compiled():
    assert_documented(sweep(lambda case: True))
