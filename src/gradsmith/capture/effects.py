"""What a call leaves behind in Python: its result, changed objects, and calls made after it."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple, TypeAlias

import torch

from gradsmith.capture.arrays import TracedArray
from gradsmith.capture.numbers import Number
from gradsmith.capture.ports import in_memory, memory_order
from gradsmith.capture.python.places import Place, PlaceKind, refill, store
from gradsmith.capture.python.snapshot import Change, HeapSnapshot, writable
from gradsmith.capture.python.templates import Template, applied, constant, leaf, template_of
from gradsmith.capture.tensors import Tensors, Traced
from gradsmith.errors import UnsupportedError
from gradsmith.frontends.torch.frames import current_line
from gradsmith.ir import Expr
from gradsmith.ir.counts import counts_in
from gradsmith.ops import op
from gradsmith.passes.counts import padded_to_bounds

Effect: TypeAlias = Callable[[Sequence[Any]], Any]

# Characters of Unicode's private use, as they are or as `repr` and JSON escape them.
_TOKEN = re.compile(r"(?:\ue000|\\ue000)([0-9]+)(?:\ue001|\\ue001)")


class Output(NamedTuple):
    """A result of the native call: a number, or a tensor whose axes lie in `order`."""

    value: Expr
    order: tuple[int, ...] | None


class _Text(NamedTuple):
    """What a token stands for: `show(value)`, as `line` has asked."""

    value: Any
    show: Callable[[Any], str]
    line: str | None


class Effects:
    """The leaves of its templates are the objects at `places`, and then `outputs` backwards."""

    def __init__(self, tensors: Tensors, snapshot: HeapSnapshot) -> None:
        self.places: list[Place] = []
        self.outputs: list[Output] = []
        self.changes: list[Effect] = []
        self.calls: list[Effect] = []
        self._tensors, self._snapshot, self._refuse = tensors, snapshot, tensors.recording.refuse
        self._leaves: dict[Any, Template] = {}
        self._texts: list[_Text] = []
        self._shown: set[int] = set()
        self._appended: dict[Place, list[Any]] = {}

    def result(self, value: Any) -> Template:
        """A value that is the caller's own: tensors from outside are copied too."""
        return self._template(value, "what it returns", stored=False)

    def defer(self, function: Any, *args: Any, **kwargs: Any) -> None:
        """Have `function` called after each call of the step, with the values of that call."""
        parts = (self._template(x, "an argument", stored=False) for x in (function, args, kwargs))
        self.calls.append(applied(_call, *parts))

    def method(self, place: Place, name: str) -> Callable[..., None]:
        """A function that defers a call of a method of the object at `place`."""
        return lambda *args, **kwargs: self.defer(_call_method, _At(place), name, args, kwargs)

    def appending(self, place: Place, name: str) -> Callable[..., None]:
        """`append` or `extend` of the list at `place`."""
        method: Callable[..., None] = getattr(self._appended.setdefault(place, []), name)
        return method

    def extend_lists(self) -> None:
        """Take the appended items as they are at the end, since the function may fill them late."""
        for place, items in self._appended.items():
            target, new = self._at(place), self._template(items, place.path, stored=True)
            self.changes.append(applied(_extend, target, new))

    def change(self, change: Change) -> None:
        place, key, value = change
        holder, by_attribute = writable(place)
        target = self._at(place if holder is place.value or place.holder is None else place.holder)
        new = self._template(value, place.path, stored=True)
        if key is None and place.kind in (PlaceKind.SEQUENCE, PlaceKind.SET):
            self.changes.append(applied(refill, target, new))
            return
        name = self._template(key, place.path, stored=True)
        self.changes.append(applied(store, target, constant(by_attribute), name, new))

    def set_attribute(self, traced: Traced, name: str, value: Any) -> None:
        assert traced.port is not None
        place = self._snapshot.place_of(traced.tensor) or traced.port.place
        target, new = self._at(place), self._template(value, f"{place.path}.{name}", stored=True)
        self.changes.append(applied(setattr, target, constant(name), new))

    def text(self, value: Any, show: Callable[[Any], str]) -> str:
        """A token, which any text that the step prints, stores or returns has replaced."""
        if isinstance(value, torch.Tensor):  # as it is now
            value = self._tensors.made(self._value(value), self._tensors.of(value).fake)
        self._texts.append(_Text(value, show, current_line()))
        return f"\ue000{len(self._texts) - 1}\ue001"

    def require_texts_shown(self) -> None:
        """The text of an integer that goes nowhere may have served as a key, which no token can."""
        for number, (value, _, line) in enumerate(self._texts):
            if type(value) is Number and value.kind is int and number not in self._shown:
                raise UnsupportedError(
                    "gs.jit cannot compile this step: it uses the text of a number that changes",
                    where=line,
                    hint="make the text only where it is printed, or pass in what it chooses",
                )

    def spelled(self, text: str) -> str:
        """`text` with the values of the call that is being traced, for an error's message."""

        def show(token: re.Match[str]) -> str:
            value, shown, _ = self._texts[int(token[1])]
            found = self._tensors.recording.evaluator.value_of(self._value(value))
            return shown(found.item() if type(value) is Number else torch.tensor(found.tolist()))

        return _TOKEN.sub(show, text)

    def _value(self, value: Any) -> Expr:
        return value.value if type(value) is Number else self._tensors.of(value).read()

    def _template(self, value: Any, what: str, stored: bool) -> Template:
        try:
            return template_of(value, lambda each: self._special(each, what, stored))
        except (pickle.PicklingError, TypeError) as error:
            self._refuse(
                f"{what} cannot be made anew for each call ({error})",
                "use tensors, numbers, and tuples, lists, dicts or dataclasses of them",
            )

    def _special(self, value: Any, what: str, stored: bool) -> Template | None:
        if type(value) is _At:
            return self._at(value.place)
        if type(value) is Number:
            return self._output(value.value, None)
        if isinstance(value, torch.SymInt | torch.SymFloat):
            return self._output(self._tensors.recording.size(value), None)
        if type(value) is TracedArray:
            return applied(methodcaller("numpy"), self._tensor(value.tensor, what, stored=False))
        if (
            type(value) is str
            and self._texts
            and re.search("[\ue000\ue001]", _TOKEN.sub("", value))
        ):
            self._refuse("it cuts up the text of a number", "use a format, such as :.3f")
        if type(value) is str and _TOKEN.search(value):
            return self._text(value)
        place = self._snapshot.place_of(value)
        if isinstance(value, torch.Tensor):
            return self._at(place) if place and stored else self._tensor(value, what, stored)
        return None if place is None else self._at(place)

    def _text(self, text: str) -> Template:
        first, *rest = _TOKEN.split(text)
        numbers, between = list(map(int, rest[::2])), rest[1::2]
        self._shown.update(numbers)
        found = [self._texts[number] for number in numbers]
        values = self._template([each.value for each in found], "a text", stored=False)
        return applied(partial(_filled_in, first, [each.show for each in found], between), values)

    def _tensor(self, tensor: torch.Tensor, what: str, stored: bool) -> Template:
        traced = self._tensors.of(tensor)
        if stored and traced.marked is not None:
            self._refuse(f"it creates a parameter in {what}", "create it before the step")
        for port in self._tensors.ports.all if stored else ():
            if traced.plain.shares_with(port.storage) and not port.place.is_input:
                self._refuse(
                    f"it keeps a view of {port.place.path} in {what}", "keep a clone() of it"
                )
        fake = traced.fake
        is_fixed = all(isinstance(size, int) for size in (*fake.shape, *fake.stride()))
        order = memory_order(fake) if is_fixed and 0 not in fake.stride() else range(fake.ndim)
        key = (traced, traced.read())  # two tensors of one value must not share memory
        if counts_in(traced.read().type):
            return self._selection(traced.read(), key)
        return self._output(in_memory(traced.read(), order), tuple(order), key)

    def _selection(self, value: Expr, key: Any) -> Template:
        """A tensor whose size depends on data leaves the native call padded, beside its sizes."""
        # With a spare place the axis is no multiple of the batch, which ranks would share out.
        padded = self._output(padded_to_bounds(value, spare=1), tuple(range(value.ndim)), key)
        sizes = [self._output(op.dim_value(size), None) for size in value.shape]
        return applied(_trimmed, padded, *sizes)

    def _output(self, value: Expr, order: tuple[int, ...] | None, key: Any = None) -> Template:
        if (key := key or value) not in self._leaves:
            self.outputs.append(Output(value, order))
            self._leaves[key] = leaf(-len(self.outputs))
        return self._leaves[key]

    def _at(self, place: Place) -> Template:
        if place not in self._leaves:
            self._leaves[place] = leaf(len(self.places))
            self.places.append(place)
        return self._leaves[place]


class _At:
    def __init__(self, place: Place) -> None:
        self.place = place


def _trimmed(tensor: torch.Tensor, *shape: int) -> torch.Tensor:
    if tensor.shape != shape:  # in place, so that all its templates give one tensor
        part = tensor[tuple(map(slice, shape))].clone(memory_format=torch.contiguous_format)
        tensor.set_(part)  # type: ignore[call-overload]
    return tensor


def _filled_in(first: str, shows: Sequence[Any], between: Sequence[str], values: Any) -> str:
    parts = zip(shows, values, between, strict=True)
    return first + "".join(show(value) + after for show, value, after in parts)


def _extend(target: Any, items: Any) -> None:
    target.extend(items)


def _call(function: Any, args: Any, kwargs: Any) -> None:
    function(*args, **kwargs)


def _call_method(target: Any, name: str, args: Any, kwargs: Any) -> None:
    getattr(target, name)(*args, **kwargs)
