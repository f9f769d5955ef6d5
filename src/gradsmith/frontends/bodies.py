"""The body of a loop or a branch, converted once before the op that holds it is chosen."""

from collections.abc import Callable, Iterable, Sequence

from gradsmith.ir import Expr, Type, Var, postorder
from gradsmith.ir.nodes import recording_calls
from gradsmith.ir.subgraph import close


class TracedBody:
    """`results` are what `function` gives for `params`, which are new variables of `types`.

    `outer` gives the values that stay outside although they were first computed meanwhile.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Expr]],
        types: Iterable[Type],
        outer: Callable[[], Iterable[Expr]] = tuple,
    ) -> None:
        self.params, made = [Var("x", each) for each in types], set[Expr]()
        with recording_calls(made):
            self.results = list(function(*self.params))
        made.difference_update(postorder(outer()))
        (self._closed,), self._captures = close(self.params, [self.results], made)

    def __call__(self, *args: Expr) -> list[Expr]:
        """The results on `args`, with all of the body's work done anew."""
        return list(self._closed([*args, *self._captures]))
