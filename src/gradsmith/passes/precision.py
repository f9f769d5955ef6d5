"""Mixed precision: contractions read bfloat16 and accumulate in float32."""

from gradsmith.ir import Call, Expr, Var, rewrite
from gradsmith.ops import op
from gradsmith.ops.composite import expand
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.primitive import rules_of

# They have kernels of their own, which keep their intermediates in cache and in float32.
TILED = (
    op.nn.attention_forward,
    op.nn.attention_backward,
    op.nn.linear_logsumexp,
    op.nn.linear_logsumexp_backward,
)


def use_bfloat16(root: Expr) -> Expr:
    """Round the operands of every float32 contraction in `root` to bfloat16.

    Run it after `gradients`. The two passes then round the same activations, and an activation
    that only contractions read is stored once, in half the bytes.
    """
    tags: dict[tuple[str, int], int] = {}

    def rule(node: Expr) -> Expr | None:
        if not isinstance(node, Call) or node.op is not op.contract or node.dtype != "float32":
            return None
        roles = [(node.attrs.subscripts, side) for side in (0, 1)]
        own = [tags.setdefault(role, len(tags)) for role in roles]
        return node.with_args(list(map(_rounded, node.args, own)))

    return rewrite(expand(root, keep=lambda call: call.op in TILED), rule)


def _rounded(x: Expr, tag: int) -> Expr:
    """`x` rounded beneath its views, so that windows and transposes stay mere index arithmetic."""
    views = []
    while _is_whole_view(x):
        views.append(x)
        x = x.args[0]
    if isinstance(x, Var):
        # A weight is there anyway. Rounding it again in the backward pass saves keeping a copy.
        x = op.grad.recompute(x, tag)
    x = x.astype("bfloat16").astype("float32")
    for view in reversed(views):
        x = view.with_args([x])
    return x


def _is_whole_view(x: Expr) -> bool:
    if not isinstance(x, Call) or kind_of(x) is not Kind.REINDEX or x.op is op.slice:
        return False
    return len(x.args) == 1 and rules_of(x).cost == 0
