"""Mixed precision: contractions read bfloat16 and accumulate in float32."""

from gradsmith.ir import Call, Expr, Var, located, postorder, rewrite
from gradsmith.ops import op
from gradsmith.ops.composite import expand
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.primitive import rules_of
from gradsmith.passes.simplify import identity_of

# They have kernels of their own. Attention stays in float32, and a logsumexp rounds for itself.
TILED = (
    op.nn.attention_forward,
    op.nn.attention_backward,
    op.nn.linear_logsumexp,
    op.nn.linear_logsumexp_backward,
)


def use_bfloat16(root: Expr) -> Expr:
    """Round the operands of every float32 contraction in `root` to bfloat16.

    `root` is a tuple of the loss and then its gradients. Both passes round the same activations,
    so one that only contractions read back is kept once, in half the bytes.
    """
    root = _merged(expand(root, keep=lambda call: call.op in TILED))
    kept = _kept_in_float32(root)
    tags: dict[tuple[str, int], int] = {}
    images: dict[Expr, Expr] = {}

    def rounded(x: Expr, role: tuple[str, int]) -> Expr:
        """`x` rounded beneath its views, so that windows and transposes stay index arithmetic."""
        base, views = _beneath_views(x)
        x = images[base]
        if isinstance(base, Var) or base in kept:
            # It is there anyway, so each pass rounds it afresh instead of keeping a second copy.
            x = op.grad.recompute(x, tags.setdefault(role, len(tags)))
        x = x.astype("bfloat16").astype("float32")
        for view in reversed(views):
            x = view.with_args([x])
        return x

    for node in postorder([root]):
        args = tuple(images[arg] for arg in node.args)
        with located(node.origin):
            if isinstance(node, Call) and _is_rounded(node):
                args = tuple(
                    rounded(x, (node.attrs.subscripts, n)) for n, x in enumerate(node.args)
                )
            images[node] = node if args == node.args else node.with_args(args)
    return images[root]


def _merged(root: Expr) -> Expr:
    """One forward pass for the loss and its gradients. `simplify` would also drop size checks."""
    seen: dict[object, Expr] = {}
    return rewrite(root, lambda node: seen.setdefault(identity_of(node, node.args), node))


def _is_rounded(node: Expr) -> bool:
    return kind_of(node) is Kind.CONTRACT and node.dtype == "float32"


def _kept_in_float32(root: Expr) -> set[Expr]:
    """The activations that the backward pass reads other than in a contraction."""
    forward = set(postorder(root.args[:1]))
    backward = postorder([root], stop=forward)
    readers = [node for node in backward if not _is_rounded(node) and not _is_whole_view(node)]
    return forward & {_beneath_views(arg)[0] for node in readers for arg in node.args}


def _beneath_views(x: Expr) -> tuple[Expr, list[Expr]]:
    views = []
    while _is_whole_view(x):
        views.append(x)
        x = x.args[0]
    return x, views


def _is_whole_view(x: Expr) -> bool:
    if not isinstance(x, Call) or kind_of(x) is not Kind.REINDEX or x.op is op.slice:
        return False
    return len(x.args) == 1 and rules_of(x).cost == 0
