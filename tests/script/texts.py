"""Short ways to write script text in tests."""

import gradsmith as gs

PARAMS = 'x: R.Tensor(("n", 3)), y: R.Tensor(("n", 3))'


def text_of(body, params=PARAMS):
    """A function whose statements, from line 3 on, are those in `body` between " | "."""
    return f"@R.function\ndef f({params}):\n    " + body.replace(" | ", "\n    ") + "\n"


def function_of(body, params=PARAMS):
    return gs.parse(text_of(body, params))


def round_trip(node):
    """`node` printed and parsed, after checking that this changes nothing."""
    text = node.script()
    parsed = gs.parse(text)
    gs.assert_structural_equal(parsed, node)
    assert parsed.script() == text
    return parsed


def loops_of(*lines):
    """A loop function from `x` and `k` to `out`, with these lines for its loops."""
    head = '@T.prim_func\ndef f(x: T.Buffer(("n",)), k: T.Buffer((2,), "int64")):'
    body = ["n = T.int64()", "out = T.alloc_buffer((n,))", *lines, "return out"]
    return gs.parse("\n    ".join([head, *body]))
