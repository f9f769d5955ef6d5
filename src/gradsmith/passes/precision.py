"""Mixed precision: contractions read bfloat16 and accumulate in float32."""

from collections.abc import Sequence

from gradsmith.errors import InvalidValueError
from gradsmith.ir import Call, Expr, Tuple, Var, located, postorder, rewrite
from gradsmith.ir.graph import on_images
from gradsmith.ir.routine import Routine
from gradsmith.ir.subgraph import bodies_of, everywhere, map_bodies
from gradsmith.ops import op
from gradsmith.ops.composite import expand
from gradsmith.ops.definition import Kind, kind_of
from gradsmith.ops.nn.linear_logsumexp import backward_from_logits, logsumexp_and_logits
from gradsmith.ops.primitive import rules_of
from gradsmith.passes.simplify import identity_of

# They have kernels of their own. Attention stays in float32, and a logsumexp rounds for itself.
TILED = (
    op.nn.attention_forward,
    op.nn.attention_backward,
    op.nn.linear_logsumexp,
    op.nn.linear_logsumexp_backward,
    logsumexp_and_logits,
    backward_from_logits,
)


def check_precision(precision: object) -> None:
    if precision not in ("float32", "bfloat16"):
        raise InvalidValueError(f'precision must be "float32" or "bfloat16", not {precision!r}')


def use_bfloat16(routine: Routine, gradients: Expr) -> Routine:
    """Round the operands of float32 contractions to bfloat16, but for those of the optimizer.

    That is all that the results and the `gradients` need. Both passes round the same activations,
    so one that only contractions read back is kept once, in half the bytes.
    """
    needed: Expr = Tuple([routine.graph.result, *routine.checks, gradients])
    both = _merged(expand(Tuple([routine.roots, needed]), keep=lambda call: call.op in TILED))
    root, needed = both.args
    scope = set(postorder([needed]))
    kept = _kept_in_float32(needed, routine.with_roots(root).forward)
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
        if isinstance(node, Call) and _is_rounded(node) and node in scope:
            with located(node.origin):
                form = node.attrs.get("subscripts", node.op.name)
                args = [rounded(x, (form, n)) for n, x in enumerate(node.args[:2])]
                images[node] = node.with_args([*args, *(images[x] for x in node.args[2:])])
        elif bodies_of(node) and node in scope:
            images[node] = map_bodies(on_images(node, images), lambda x: everywhere(x, _round_all))
        else:
            images[node] = on_images(node, images)
    return routine.with_roots(images[root])


def _round_all(body: Expr) -> Expr:
    def rounded(x: Expr) -> Expr:
        x, views = _beneath_views(x)
        x = x.astype("bfloat16").astype("float32")
        for view in reversed(views):
            x = view.with_args([x])
        return x

    return rewrite(body, lambda x: x.with_args([*map(rounded, x.args)]) if _is_rounded(x) else None)


def _merged(root: Expr) -> Expr:
    """One forward pass for the loss and its gradients. `simplify` would also drop size checks."""
    seen: dict[object, Expr] = {}
    return rewrite(root, lambda node: seen.setdefault(identity_of(node, node.args), node))


def _is_rounded(node: Expr) -> bool:
    return kind_of(node) is Kind.CONTRACT and node.dtype == "float32"


def _kept_in_float32(root: Expr, outputs: Sequence[Expr]) -> set[Expr]:
    """The activations that the backward pass reads other than in a contraction."""
    forward = set(postorder(outputs))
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
