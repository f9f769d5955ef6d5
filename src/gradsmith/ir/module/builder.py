"""Building functions one binding at a time."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from gradsmith.errors import InvalidTypeError, InvalidValueError
from gradsmith.ir.graph import on_images, postorder
from gradsmith.ir.module.callee import Callee
from gradsmith.ir.module.function import Binding, Block, Function, bind_nested
from gradsmith.ir.module.module import IRModule
from gradsmith.ir.module.verifier import verify_function
from gradsmith.ir.nodes import Constant, Expr, Var, as_expr


class Body:
    """The blocks of one function as they grow. Nested calls are bound innermost first."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.bindings: list[Binding] = []  # of the block that is open
        self.in_dataflow = False
        self.hidden: set[Expr] = set()  # the variables local to dataflow blocks that have ended
        self._bound: dict[Expr, Expr] = {}  # so that a shared call is bound once
        self._inherited = 0  # how many of those were there when the dataflow block began

    def atom(self, expr: Expr) -> Expr:
        """A variable, a constant or a tuple of those that stands for `expr`."""
        if expr in self._bound:
            return self._bound[expr]
        if self.hidden:
            for node in postorder([expr], stop=self._bound):
                if node in self.hidden:
                    raise InvalidValueError(
                        f"{node} is local to a dataflow block that has ended",
                        hint="make it an output of that block",
                    )
        return bind_nested(expr, self._bound, self.bindings)

    def bind(self, expr: Expr, name: str) -> Var:
        """A new variable that holds `expr`."""
        var = Var(name, expr.type)
        if expr in self._bound or isinstance(expr, Var | Constant):
            value = self.atom(expr)
        else:
            for arg in expr.args:
                self.atom(arg)
            value = on_images(expr, self._bound)
            self._bound[expr] = var
        self.bindings.append(Binding(var, value))
        return var

    def begin_dataflow(self) -> None:
        if self.in_dataflow:
            raise InvalidValueError("dataflow blocks do not nest")
        self._end_block(frozenset())
        self.in_dataflow, self._inherited = True, len(self._bound)

    def end_dataflow(self, outputs: Iterable[Var]) -> None:
        visible = frozenset(outputs)
        self.hidden.update(var for var, _ in self.bindings if var not in visible)
        # Entries are in order of making, so those of this block are the last ones.
        recent = [self._bound.popitem() for _ in range(len(self._bound) - self._inherited)]
        self._bound.update((node, var) for node, var in recent if var in visible)
        self._end_block(visible)
        self.in_dataflow = False

    def finish(
        self, name: str, params: Iterable[Var], result: Expr, attrs: Mapping[str, Any] | None
    ) -> Function:
        result = self.atom(result)
        self._end_block(frozenset())
        return Function(params, result, blocks=self.blocks, attrs=attrs, name=name)

    def _end_block(self, outputs: frozenset[Var]) -> None:
        if self.bindings:
            self.blocks.append(Block(tuple(self.bindings), self.in_dataflow, outputs))
        self.bindings = []


class _Draft:
    """A function that a `BlockBuilder` has begun."""

    def __init__(self, name: str, params: Any, attrs: Mapping[str, Any] | None) -> None:
        self.name, self.params, self.attrs = name, params, attrs
        self.body = Body()
        self.outputs: list[Var] = []
        self.function: Function | None = None


class BlockBuilder:
    """Builds a module, starting from `mod` if one is given.

    bb = BlockBuilder()
    with bb.function("main", [x, w]):
        with bb.dataflow():
            hidden = bb.emit(op.matmul(x, w), "hidden")
            out = bb.emit_output(op.tanh(hidden))
        bb.emit_func_output(out)
    mod = bb.get()
    """

    def __init__(self, mod: IRModule | None = None) -> None:
        self._module = IRModule() if mod is None else mod
        self._functions: dict[str, Function] = {}
        self._drafts: list[_Draft] = []

    @contextmanager
    def function(
        self,
        name: str,
        params: Var | Iterable[Var] | None = None,
        attrs: Mapping[str, Any] | None = None,
        pure: bool = True,
        private: bool = False,
    ) -> Iterator[None]:
        """Build the function `name` over the given `Var` objects.

        `pure` and `private` are accepted for programs written for Relax, and change nothing.
        """
        if not isinstance(name, str):
            raise InvalidTypeError(f"a function's name is a string, not {name!r}")
        begun = (draft.name for draft in self._drafts)
        if name in self._module or name in self._functions or name in begun:
            raise InvalidValueError(f"the module already has a function {name!r}")
        draft = _Draft(name, params, attrs)
        self._drafts.append(draft)
        try:
            yield
        finally:
            self._drafts.pop()
        if draft.function is None:
            raise InvalidValueError(f"{name} has no result", hint="call emit_func_output")
        self._functions[name] = draft.function

    @contextmanager
    def dataflow(self) -> Iterator[None]:
        """A block whose variables are local to it, except those from `emit_output`."""
        draft = self._draft("dataflow")
        draft.body.begin_dataflow()
        draft.outputs = []
        try:
            yield
        finally:
            draft.body.end_dataflow(draft.outputs)

    def emit(self, expr: Any, name_hint: str = "") -> Var:
        """Bind `expr`, which may be a variable, a tuple or nested calls, to a new variable."""
        body = self._draft("emit").body
        return body.bind(as_expr(expr), name_hint or ("lv" if body.in_dataflow else "gv"))

    def emit_output(self, output: Any, name_hint: str = "") -> Var:
        """`emit`, for a variable that stays visible after its dataflow block."""
        draft = self._draft("emit_output")
        if not draft.body.in_dataflow:
            raise InvalidValueError("emit_output belongs inside `with bb.dataflow():`")
        draft.outputs.append(self.emit(output, name_hint or "gv"))
        return draft.outputs[-1]

    def emit_func_output(self, output: Any, params: Var | Iterable[Var] | None = None) -> Callee:
        """End the function with its result. Later functions may call what this returns."""
        draft = self._draft("emit_func_output")
        if draft.body.in_dataflow:
            raise InvalidValueError("emit_func_output belongs after the dataflow block")
        if (params is None) == (draft.params is None):
            raise InvalidValueError(
                f"give the parameters of {draft.name} once: to function or to emit_func_output"
            )
        given: Any = draft.params if params is None else params
        listed: Any = (
            given if isinstance(given, Iterable) and not isinstance(given, Expr) else [given]
        )
        function = draft.body.finish(draft.name, listed, as_expr(output), draft.attrs)
        verify_function(function)
        draft.function = function
        return Callee(draft.name, function)

    def get(self) -> IRModule:
        """The module, with every function finished so far."""
        return self._module.with_functions(self._functions)

    finalize = get

    def _draft(self, method: str) -> _Draft:
        if not self._drafts:
            raise InvalidValueError(f"{method} belongs inside `with bb.function(...):`")
        if self._drafts[-1].function is not None:
            raise InvalidValueError(f"{method} cannot follow emit_func_output")
        return self._drafts[-1]
