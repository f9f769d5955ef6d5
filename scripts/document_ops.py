"""Write docs/ops.md from the registry: `python scripts/document_ops.py`."""

import inspect
from pathlib import Path

from gradsmith.ops.composite import Composite
from gradsmith.ops.definition import Op, find_op, public_ops

PAGE = Path(__file__).resolve().parent.parent / "docs" / "ops.md"
INTRODUCTION = """\
# Ops

<!-- Written by scripts/document_ops.py from the ops' docstrings. Edit those, and run it again. -->

Every op is `gs.op.<name>`, and `R.<name>` in a script. Names and signatures are Relax's, and the
conventions are NumPy's unless the table says otherwise. To add one, see [extending](extending.md).

- Any dimension may be symbolic. Only a literal 1 broadcasts, and a condition on sizes that cannot
  be proved is checked when the function is called.
- Operands share one dtype, and a plain number takes the dtype of the tensors beside it. The dtypes
  are float32, float64, float16, bfloat16, bool, uint8, int8, int32 and int64. Half precision is
  storage: arithmetic on it is done in float32.
- An index or a label out of range raises `IndexError` before any state changes.
- Gradients pass through floating results only. The last column says where they come from: the
  op's own rule, or the ops of its body.
- Printed scripts name these ops, so all of them stay, and gain only attributes that have defaults.
"""
SECTIONS = {
    "tensor": "## Tensors",
    "nn": "## Networks",
    "primitives": "## Primitives",
    "own": """\
## The compiler's own

Passes and other ops write these, so they turn up in printed scripts. A model has no need of them,
and they check less: `gather`, `scatter` and `nn.pick` clamp a bad index.""",
}
OWN = {
    find_op(name)
    for name in [
        "all_gather", "all_reduce", "reduce_scatter", "grad.after", "grad.recompute", "run_loops",
        "nn.attention_forward", "nn.attention_backward", "nn.linear_logsumexp",
        "nn.linear_logsumexp_backward", "nn.convolve", "nn.window_max", "nn.pick",
        "nn.floored_log_prob", "gather", "scatter", "unslice", "fold", "running_sum",
    ]
}  # fmt: skip


def section_of(op: Op) -> str:
    if op in OWN:
        return "own"
    definition = op.body if isinstance(op, Composite) else op.rules
    parts = definition.__module__.split(".")
    return parts[2] if parts[2] in SECTIONS else "primitives"


def row(op: Op) -> str:
    parameters = (
        f"{name}={op.defaults[name]!r}" if name in op.defaults else name
        for name in inspect.signature(op).parameters
    )
    source = "rule" if op.gradient_rule else "body" if isinstance(op, Composite) else ""
    cells = [f"`{op.name}({', '.join(parameters)})`", " ".join(op.__doc__.split()), source]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def page() -> str:
    ops = [op for _, op in sorted(public_ops().items())]
    lines = [INTRODUCTION]
    for section, heading in SECTIONS.items():
        lines += [heading, "", "| Op | Result | Gradient |", "| --- | --- | --- |"]
        lines += [*(row(op) for op in ops if section_of(op) == section), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
