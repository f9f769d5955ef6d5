"""Lowering equal values once, by value numbering with the buffers left out.

A deep model repeats a few expressions on other tensors. The first of each is lowered, and the rest
get its stages with their own buffers.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import islice
from typing import NamedTuple

from gradsmith.ir import Call, Constant, Expr
from gradsmith.loops.scalars import Buffer
from gradsmith.lower.stage import Stage, Stages
from gradsmith.lower.templates import numbered
from gradsmith.lower.tensors import Tensor
from gradsmith.ops.primitives.guards import report


class Form(NamedTuple):
    """Values of one `number` are the same expression, each of its own distinct `buffers`."""

    number: int
    buffers: tuple[Buffer, ...]


class _Lowered(NamedTuple):
    operands: tuple[Buffer, ...]
    made: list[Buffer]
    stages: list[Stage]
    result: Tensor


class Repeats:
    def __init__(self, built: Stages, overwritten: set[Buffer]) -> None:
        self._built, self._overwritten = built, overwritten
        self._numbers: dict[object, int] = {}
        self._lowered: dict[Hashable, _Lowered] = {}
        self._awaited: set[Buffer] = set()
        self._is_repeatable = True
        self.forms: dict[Expr, Form] = {}  # of each value, as its users read it

    def _number(self, label: object) -> int:
        return self._numbers.setdefault(label, len(self._numbers))

    def of_tensor(self, node: Expr, tensor: Tensor) -> Form:
        buffer = tensor.buffer
        kind = buffer.dtype, self._built.sizes[buffer], buffer in self._overwritten
        return Form(self._number((node.type, tensor.strides, tensor.dtype, kind)), (buffer,))

    def of_value(self, node: Call | Constant) -> Form:
        """The form of computing `node`, from the forms of its operands."""
        if isinstance(node, Constant):
            return Form(self._number((node.type, node.data.tobytes())), ())
        parts = [self.forms[arg] for arg in node.args]
        if node.op is report:  # its name only chooses a buffer
            return self.joined(report, [*parts, Form(-1, (self._built.flag(node.attrs.name),))])
        return self.joined((node.op, node.arity, node.attrs, node.type), parts)

    def joined(self, label: object, parts: Sequence[Form]) -> Form:
        if len(parts) == 1:
            return Form(self._number((label, parts[0].number)), parts[0].buffers)
        sharing, buffers = numbered([buffer for part in parts for buffer in part.buffers])
        return Form(self._number((label, sharing, *[part.number for part in parts])), buffers)

    def lowered(
        self, source: Expr, form: Form, context: Hashable, lower: Callable[[], Tensor]
    ) -> Tensor:
        """`lower()`, which adds stages for `source` that follow from `form` and `context` alone."""
        built, key = self._built, (form.number, context)
        if not self._awaited.isdisjoint(form.buffers):  # there a buffer would have two roles
            return lower()
        if (first := self._lowered.get(key)) is not None:
            return self._again(first, form.buffers, source)
        buffers, stages, self._is_repeatable = len(built.sizes), len(built.stages), True
        result = lower()
        if self._is_repeatable:
            made = list(islice(reversed(built.sizes), len(built.sizes) - buffers))[::-1]
            self._lowered[key] = _Lowered(form.buffers, made, built.stages[stages:], result)
        return result

    def _again(self, first: _Lowered, operands: tuple[Buffer, ...], source: Expr) -> Tensor:
        built, own = self._built, {buffer: buffer for buffer in self._awaited}
        own.update(zip(first.operands, operands, strict=True))
        for buffer in first.made:
            own[buffer] = built.temporary(built.sizes[buffer], buffer.dtype)
        for each in first.stages:
            writes, reads = (tuple(map(own.__getitem__, x)) for x in (each.writes, each.reads))
            built.stages.append(Stage(each.template, writes, reads, source, each.ordering))
        return first.result._replace(buffer=own[first.result.buffer])

    def spoil(self) -> None:
        """Note that what is being lowered depends on more than its form."""
        self._is_repeatable = False

    def await_count(self, buffer: Buffer) -> None:
        """From here on, the stages that use a count also read `buffer`."""
        self._awaited.add(buffer)
        self._lowered.clear()
