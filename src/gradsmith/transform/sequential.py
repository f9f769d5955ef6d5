"""Passes in a row."""

from collections.abc import Callable, Iterable

from gradsmith.errors import InvalidTypeError
from gradsmith.ir import IRModule


class Sequential:
    """The pass that applies `passes` in order. Any function from module to module is a pass."""

    def __init__(self, passes: Iterable[Callable[[IRModule], IRModule]]) -> None:
        if not isinstance(passes, Iterable):
            raise InvalidTypeError(f"Sequential takes a list of passes, not {passes!r:.80}")
        self._passes = tuple(passes)
        for each in self._passes:
            if not callable(each) or isinstance(each, type):
                raise InvalidTypeError(
                    f"{each!r:.80} is not a pass", hint="make one like Gradient('main')"
                )

    def __call__(self, mod: IRModule) -> IRModule:
        for each in self._passes:
            mod = each(mod)
            if not isinstance(mod, IRModule):
                raise InvalidTypeError(f"the pass {each!r:.80} returned {mod!r:.80}, not a module")
        return mod
