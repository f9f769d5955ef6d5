"""One run of the user's function, in which nothing is computed and nothing stays changed."""

from __future__ import annotations

import inspect
import operator
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import _lru_cache_wrapper, partial, wraps
from itertools import chain, count
from types import BuiltinFunctionType, FrameType
from typing import Any, NoReturn

import numpy as np
import torch
from torch._dynamo.source import LocalSource
from torch.fx.experimental.symbolic_shapes import DimDynamic
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from gradsmith.capture.arrays import TracedArray
from gradsmith.capture.autograd import Autograd
from gradsmith.capture.control import ControlFlow
from gradsmith.capture.counts import DecidingShapes
from gradsmith.capture.effects import Effects
from gradsmith.capture.history import Caution, Key, Keys, Retrace, TraceHistory
from gradsmith.capture.methods import Methods
from gradsmith.capture.numbers import DTYPES, Number
from gradsmith.capture.optimizers import Optimizers, is_hyperparameter
from gradsmith.capture.patches import Patches
from gradsmith.capture.ports import Ports, TensorPort, as_tensor
from gradsmith.capture.python.observer import Observer, unobserved
from gradsmith.capture.python.places import Place, PlaceKind, is_plain
from gradsmith.capture.python.snapshot import Change, HeapSnapshot
from gradsmith.capture.python.templates import Template
from gradsmith.capture.recording import Path, Recording
from gradsmith.capture.settings import keeping_settings
from gradsmith.capture.stand_ins import APPENDING, REPORTERS, SEALED, Poison, Sink, class_names
from gradsmith.capture.tensors import Tensors
from gradsmith.frontends.torch.aliasing import MutableTensor
from gradsmith.frontends.torch.draws import GENERATORS, DrawError, refusing_draws
from gradsmith.frontends.torch.failures import USE_BACKEND
from gradsmith.frontends.torch.frames import current_line
from gradsmith.frontends.torch.reads import Reads, ReadWatch
from gradsmith.ir import Expr, Tuple, Var
from gradsmith.ir.dims import symbol

Dynamic = Mapping[str, Mapping[int, str | None]]

_LEAST_SYMBOLIC = 2  # PyTorch takes a symbolic size to be neither 0 nor 1
_NEVER_REPLACED = (dict, OrderedDict, set, bool, type(None))
_SEEDING = (torch.manual_seed, torch.seed, torch.set_rng_state)


class StepTrace:
    """`arguments` are the function itself, the positional arguments and the keywords' values."""

    def __init__(
        self,
        history: TraceHistory,
        caution: Caution,
        dynamic: Dynamic,
        seed: Callable[[], int],
        refuted: Collection[Path],
    ) -> None:
        self.history, self._caution, self._dynamic = history, caution, dynamic
        self.watch = ReadWatch(Reads())
        self.recording, self.snapshot = (
            Recording(seed, refuted),
            HeapSnapshot(self._choose, self._visited),
        )
        self.ports = Ports(self.recording, self.snapshot)
        self._shapes = DecidingShapes(self.recording)
        self.tensors = tensors = Tensors(self.recording, self.ports, self, self._shapes)
        self.autograd = Autograd(tensors, self.snapshot)
        self.effects = Effects(tensors, self.snapshot)
        parts = tensors, self.autograd, self.snapshot, self.effects
        self.optimizers, self._patches = Optimizers(*parts, history), Patches(*parts)
        self.numbers: dict[Place, Var] = {}
        self.result: Template
        # For numbers.
        self.decide, self.shared = self.recording.decide, self.recording.shared
        self.size, self.text = self.recording.size, self.effects.text
        self._next_key = Keys()
        self._keys: dict[Place, Key] = {}
        self._symbols: dict[tuple[int, str], torch.SymInt] = {}

    def left_open(self) -> Caution:
        """What this trace has let vary, and another could fix."""
        found = Caution.SIZES if self._symbols else Caution.NONE
        for place in self.numbers:
            found |= Caution.HYPERPARAMETERS if is_hyperparameter(place) else Caution.NUMBERS
        return found | Caution.NUMBERS if self.history.appended else found

    def run(self, arguments: Sequence[Any], names: Sequence[str], keywords: Sequence[str]) -> None:
        """Call the function. `names` has a path for each of `arguments`."""
        snapshot, observer = self.snapshot, self._observer()
        if code := getattr(inspect.unwrap(arguments[0]), "__code__", None):
            self.recording.definition = f"{code.co_filename}:{code.co_firstlineno}"
        methods = Methods(self.tensors, self.autograd, self.effects.text)

        @contextmanager
        def as_program() -> Iterator[None]:
            with methods, observer.watching():
                yield

        self.autograd.rules.as_program = as_program
        try:
            order = [*range(1, len(arguments)), 0]  # the batch is found as the batch first
            places = {n: snapshot.argument(n, arguments[n], names[n], n > 0) for n in order}
            function, *values = (places[n].seen for n in range(len(arguments)))
            args = values[: len(values) - len(keywords)]
            with (
                refusing_draws(strict=True),
                keeping_settings(self.recording.refuse),
                self._patches.installed(),
                ControlFlow(self.tensors, self.autograd).installed(),
                torch._C._AutoDispatchBelowADInplaceOrView(),
                self.tensors,
                as_program(),
            ):
                result = function(*args, **dict(zip(keywords, values[len(args) :], strict=True)))
            if self.recording.refusal is not None:
                raise self.recording.refusal
            self.optimizers.restore()
            snapshot.guard_idle_stores()
            self._finish(result, snapshot.changes())
        except Exception as error:
            if (refusal := self.recording.refusal) is not None and refusal is not error:
                raise refusal from None
            with suppress(Exception):
                spelled = self.effects.spelled
                error.args = tuple(spelled(x) if type(x) is str else x for x in error.args)
            raise
        finally:
            self.optimizers.restore()
            snapshot.undo()

    def _observer(self) -> Observer:
        recording = self.recording
        observer = Observer(self.snapshot, self._patches.shims, recording.refuse, self.watch)
        self.optimizers.watch(observer)

        def enter(frame: FrameType) -> None:
            place = self.snapshot.place_of(frame.f_locals["self"])
            recording.layers.append(place.path if place else (recording.layers or [""])[-1])

        def leave(_: FrameType) -> None:
            recording.layers.pop()

        def reseed(_: FrameType) -> None:
            recording.refuse("it sets PyTorch's generator", "seed it before calling the step")

        call = torch.nn.Module._call_impl.__code__
        observer.on_call[call], observer.on_return[call] = enter, leave
        observer.on_call |= {inspect.unwrap(each).__code__: reseed for each in _SEEDING}
        self._watch_checkpoints(observer)
        return observer

    def _watch_checkpoints(self, observer: Observer) -> None:
        """Eager mode runs a checkpointed region again in `backward`, and so repeats its writes."""
        entered: list[dict[TensorPort, Expr]] = []

        def enter(_: FrameType) -> None:
            entered.append({port: port.storage.read() for port in self.ports.all})

        def leave(_: FrameType) -> None:
            before = entered.pop()
            for port in self.ports.all if torch.is_grad_enabled() else ():
                if port.storage.read() is not before.get(port, port.var):
                    self.recording.refuse(
                        f"a checkpointed region changes {port.place.path}, twice in eager mode",
                        "call it without checkpoint, and give gs.jit a memory_limit",
                    )

        code = inspect.unwrap(checkpoint).__code__
        observer.on_call[code], observer.on_return[code] = enter, leave

    # What the function finds at each place

    def _choose(self, place: Place) -> None:
        value, refuse = place.value, self.recording.refuse
        if type(value) in _NEVER_REPLACED and not value:  # most of a layer's attributes
            return
        key = self._keys[place] = self._next_key(place.path)
        with torch._C.DisableTorchFunction():
            if isinstance(value, (*GENERATORS, np.random.Generator)):
                raise DrawError(current_line())
            classes = class_names(value)
            if isinstance(value, Iterator):
                self._poison(place, "the iterator or file")
            elif not SEALED.isdisjoint(classes):
                self._poison(place, f"the {type(value).__name__}")
            elif not place.is_replaceable:
                return
            elif isinstance(value, int | float) and not isinstance(value, bool):
                self._choose_number(place, key)
            elif place.is_input and place.kind is PlaceKind.TENSOR:
                place.stand_in = self._input(place, key, value)
            elif place.is_input and place.kind is PlaceKind.ARRAY:
                with _disable_current_modes():
                    tensor = as_tensor(value)
                place.stand_in = TracedArray(self._input(place, key, tensor), refuse)
            elif key in self.history.appended and Caution.NUMBERS not in self._caution:
                self._sink(place, APPENDING, self.effects.appending, self._unreadable)
            elif reporter := next((each for each in classes if each in REPORTERS), None):
                self._sink(place, REPORTERS[reporter], self.effects.method, self._reported)
            elif isinstance(value, _lru_cache_wrapper):
                place.stand_in = self._cached(place)
            elif isinstance(value, BuiltinFunctionType) and value in self._patches.math:
                place.stand_in = self._patches.math[value]
            else:
                self.optimizers.choose(place)

    def _visited(self, place: Place) -> None:
        self.optimizers.defer_if_scheduler(place)

    def _poison(self, place: Place, what: str) -> None:
        """Refuse an object once it is used: a line may only have named an attribute like it."""

        def refuse() -> NoReturn:
            self.recording.refuse(f"it uses {what} {place.path}", "pass what it gives instead")

        if not place.is_replaceable:
            refuse()
        place.kind, place.stand_in = PlaceKind.SINK, Poison(refuse)

    def _choose_number(self, place: Place, key: Key) -> None:
        value = place.value
        kind = float if isinstance(value, float) else type(value)
        varies = self.history.varies(key, value) and Caution.NUMBERS not in self._caution
        if is_hyperparameter(place):
            varies = (varies or kind is float) and Caution.HYPERPARAMETERS not in self._caution
        if varies and kind in DTYPES and (kind is float or abs(value) < 1 << 63):
            self.numbers[place] = var = self.recording.number(place.path, value, DTYPES[kind])
            place.kind, place.stand_in = PlaceKind.NUMBER, Number(var, self)

    def _input(self, place: Place, key: Key, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor`, or a fake of it if some of its sizes are symbolic."""
        named = self._dynamic.get(place.path, {})
        axes = self.history.changed_axes(key, tuple(tensor.shape)) | set(named)
        axes = axes if tensor.requires_grad else axes | {0}
        if key in self.history.written or Caution.SIZES in self._caution or tensor.is_nested:
            axes = set()
        shape: list[int | torch.SymInt] = list(tensor.shape)
        for axis, size in enumerate(tensor.shape):
            name = named.get(axis, "size" if axis else "batch")
            if axis in axes and name is not None and size >= _LEAST_SYMBOLIC:
                shape[axis] = self._symbol(size, name)
        traced = self.tensors.external(tensor, shape, place)
        return traced.fake if traced.port and traced.port.is_symbolic else tensor

    def _symbol(self, size: int, group: str) -> torch.SymInt:
        """Equal sizes of a group are taken to stay equal, until a call shows otherwise."""
        if (size, group) not in self._symbols:
            taken = {str(each) for each in self.recording.sizes.example}
            names = chain([group], (f"{group}{number}" for number in count(2)))
            name = next(each for each in names if each not in taken)
            shapes = self.tensors.shapes
            made = shapes.create_symbol(size, LocalSource(name), DimDynamic.DYNAMIC)
            found: Any = shapes.create_symintnode(made, hint=size)
            self._symbols[size, group] = found
            self.recording.sizes.name(found, name, size)
            self.recording.sizes.require(f"{name} >= 2", symbol(name) - _LEAST_SYMBOLIC)
        return self._symbols[size, group]

    def _sink(self, place: Place, methods: Collection[str], deferred: Any, read: Any) -> None:
        place.kind = PlaceKind.SINK
        place.stand_in = Sink(methods, partial(deferred, place), partial(read, place))

    def _reported(self, place: Place, name: str) -> Any:
        """What the step reads of a logger or a progress bar, such as `isEnabledFor(level)`."""
        path, found = f"{place.path}.{name}", getattr(place.value, name)
        self.snapshot.pin(place.value)
        if name in ("isEnabledFor", "getEffectiveLevel", "__len__", "__repr__"):
            return lambda *args: self._outside(partial(found, *args), path)
        if not is_plain(found):
            self.recording.refuse(f"it uses {path}", "do that outside the step")
        return self._outside(partial(getattr, place.value, name), path)

    def _cached(self, place: Place) -> Callable[..., Any]:
        """A function under `functools.cache` runs for real, or its cache would keep fakes."""

        def fixed(x: Any) -> Any:
            if torch.is_tensor(x):
                self.recording.refuse(
                    f"it gives a tensor to {place.path}", f"remove its cache, or {USE_BACKEND}"
                )
            self.snapshot.pin(x)
            return x.decided() if type(x) is Number else int(x) if type(x) is torch.SymInt else x

        def call(*args: Any, **kwargs: Any) -> Any:
            self.snapshot.pin(place.value)
            args, kwargs = tree_map(fixed, (args, kwargs))
            return self._outside(partial(place.value, *args, **kwargs), f"{place.path}()")

        return wraps(place.value)(call)

    def _outside(self, read: Callable[[], Any], path: str) -> Any:
        with unobserved(), torch._C.DisableTorchFunction(), _disable_current_modes():
            return self.snapshot.reading(read, path)

    def _unreadable(self, place: Place, name: str) -> Any:
        self.recording.refuse(
            f"it both grows and reads the list {place.path}",
            "return the value, and keep it outside",
        )

    # What it has left behind

    def _finish(self, result: Any, changes: list[Change]) -> None:
        self._require_arrays_unchanged()
        if self._learn(changes):
            raise Retrace
        effects = self.effects
        self.ports.require_apart()
        self.result = effects.result(result)
        for change in changes:
            effects.change(change)
        effects.extend_lists()
        for traced, gradient in self.autograd.final_grads().items():
            effects.set_attribute(traced, "grad", gradient)
        for traced in self.tensors:
            if traced.port and (traced.marked is not None) != traced.tensor.requires_grad:
                effects.set_attribute(traced, "requires_grad", traced.marked is not None)
        effects.require_texts_shown()
        self.autograd.rules.require_hooks_removed()
        self._write_in_rules()
        for guard in self.tensors.shapes.guards:
            self.recording.sizes.assume(str(guard.expr))
        self._shapes.finish()

    def _write_in_rules(self) -> None:
        if not (sites := self.autograd.rules.sites).all:
            return
        outputs, checks = self.effects.outputs, self.recording.checks
        ports = [port for port in self.ports.all if port.is_written]
        roots = [x.value for x in outputs], checks, [port.storage.read() for port in ports]
        values, checks[:], written = (x.args for x in sites.resolve(Tuple(map(Tuple, roots))).args)
        outputs[:] = [x._replace(value=new) for x, new in zip(outputs, values, strict=True)]
        for port, value in zip(ports, written, strict=True):
            port.storage = MutableTensor(value)

    def _require_arrays_unchanged(self) -> None:
        snapshot, lifted = self.snapshot, self.tensors.lifted
        written = [data.data_ptr() for data, x, value in lifted if x.plain.read() is not value]
        for place in filter(
            None, (*snapshot.changed_arrays(), *map(snapshot.array_under, written))
        ):
            self.recording.refuse(
                f"it writes to the array {place.path}",
                "make that a tensor, or return the values and write them outside the step",
            )

    def _learn(self, changes: list[Change]) -> bool:
        """Whether the function changes something that a trace should not have taken as fixed."""
        history, before = self.history, self._known()
        for port in (each for each in self.ports.all if each.is_written):
            if port.place.kind is PlaceKind.ARRAY:
                self.recording.refuse(f"it writes to the array {port.place.path}", "clone() it")
            if port.is_symbolic:
                history.written.add(self._keys[port.place])
        for holder, key, value in changes if Caution.NUMBERS not in self._caution else ():
            if key is None and holder.is_replaceable and _extends(value, holder):
                history.appended.add(self._keys[holder])
                continue
            for place, new in _counters(holder, key, value):
                is_open = type(new) in (Number, torch.SymInt, torch.SymFloat)
                if is_open or (isinstance(new, int | float) and new != place.value):
                    history.varying.add(self._keys[place])
        return self._known() != before

    def _known(self) -> tuple[int, ...]:
        return tuple(map(len, (self.history.written, self.history.appended, self.history.varying)))


def _extends(items: list[Any], holder: Place) -> bool:
    """Whether `items` are those that the list at `holder` had, and then more."""
    children = holder.children
    seen = [children[n].seen if n in children else x for n, x in holder.entries.items()]
    return len(items) > len(seen) and all(map(operator.is_, items, seen))


def _counters(holder: Place, key: Any, value: Any) -> Iterator[tuple[Place, Any]]:
    """The fixed numbers that a change replaces, each with its new value."""
    for place in holder.children.values():
        if place.kind is PlaceKind.PLAIN and type(place.value) in (int, float):
            if key is None and place.key < len(value):
                yield place, value[place.key]
            elif key is not None and key == place.entry:
                yield place, value
