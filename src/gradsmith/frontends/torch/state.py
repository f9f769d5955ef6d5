"""Refusing state outside buffers: a trace has only the first call, so later ones must be the same.

The model runs a few times in PyTorch, and each call must compute its results in the same way.
Whatever keeps changing is then made to stand for any later call: a number becomes an `Unknown`
whose comparisons go both ways, a tensor becomes a source, and a list grows long.
"""

import sys
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from numbers import Real
from traceback import walk_stack
from typing import NoReturn

import torch

from gradsmith.errors import InvalidValueError, UnsupportedError
from gradsmith.frontends.torch.dataflow import Dataflow
from gradsmith.frontends.torch.frames import line_of, line_that_makes, package_of, site_of
from gradsmith.frontends.torch.snapshot import ModelPlace, ModelSnapshot
from gradsmith.frontends.torch.unknown import Unknown

_CALLS_WHILE_GROWING = 8  # fills a short queue, whose length may be compared for equality
_LONG = 1 << 14  # items, which is more than a model's history waits for
_MOST_PATHS = 32  # through branches on counters, before we stop trying to prove them harmless


class _EscapeError(Exception):
    """A counter was used in a way that cannot be followed."""


def refuse_state(
    model: torch.nn.Module,
    run: Callable[[Sequence[torch.Tensor]], list[torch.Tensor]],
    inputs: Sequence[torch.Tensor],
    snapshot: Callable[[], ModelSnapshot],
) -> None:
    """Raise if a later `run(inputs)` differs from the first. The caller undoes what they change."""
    calls, start = _Calls(model, run, inputs), snapshot()
    try:
        calls.expected = calls.call()
    except Exception as error:
        raise InvalidValueError(
            f"the model does not run on the example: {type(error).__name__}: {error}",
            where=line_of(error),
        ) from error
    written = [(name, x, x._version) for name, x in start.tensors if not x.is_inference()]
    if calls.stay_the_same(snapshot):
        return

    # Undoing the changes one after another shows which of them matters.
    last = snapshot()
    changes = list({(id(place.holder), place.name): place for place in start.changes()}.values())

    def cured(count: int) -> bool:
        last.restore()
        for place in changes[:count]:
            place.undo()
        return calls.same()

    count = bisect_left(range(len(changes) + 1), True, key=cured)
    # If none does, only a counter's far values show it, or a tensor was changed in place.
    counted = {place.name for place in calls.counters}
    counters = [place for place in changes if place.name in counted]
    suspects = [changes[count - 1]] if 0 < count <= len(changes) else counters or changes
    names = [place.name for place in suspects]
    changed: Callable[[], bool] = lambda: any(map(ModelPlace.changed, suspects))  # noqa: E731
    own = {id(x) for x in (*model.parameters(), *model.buffers())}
    tensors = [(n, x) for n, x, version in written if x._version != version and id(x) not in own]
    if tensors and (count > len(changes) or not suspects):
        names, versions = [name for name, _ in tensors], [x._version for _, x in tensors]
        changed = lambda: [x._version for _, x in tensors] != versions  # noqa: E731
    start.restore()
    with line_that_makes(changed) as lines:
        for _ in range(_CALLS_WHILE_GROWING):
            if not lines:
                calls.same()
    raise UnsupportedError(
        f"the model carries {', '.join(list(dict.fromkeys(names))[:3]) or 'state'} from one call "
        "to the next, and a trace would keep its first value",
        where=next(iter(lines), None),
        hint="make it a buffer of a fixed shape (register_buffer) and choose with torch.where, or "
        "pass it as an input",
    )


class _Calls:
    def __init__(
        self,
        model: torch.nn.Module,
        run: Callable[[Sequence[torch.Tensor]], list[torch.Tensor]],
        inputs: Sequence[torch.Tensor],
    ) -> None:
        self._model, self._run, self._inputs, self._flow = model, run, inputs, Dataflow()
        self._buffers = [
            (module._buffers, name, buffer)
            for module in model.modules()
            for name, buffer in module._buffers.items()
            if buffer is not None
        ]
        self.expected: Hashable = None
        self.counters: list[ModelPlace] = []

    def call(self) -> Hashable:
        """The fingerprints of a call's results and new weights. Buffers start as they were."""
        flow, inputs = self._flow, [x.clone() for x in self._inputs]
        flow.age()
        flow.name(inputs, "input")
        for path, module in self._model.named_modules():
            for name, weight in module.named_parameters(path, recurse=False):
                # A cache that eval mode makes of its weights is meant to be dropped by train().
                flow.name(weight, name, varies=weight.requires_grad and module.training)
        kept = [(table, name, old) for table, name, old in self._buffers if table.get(name) is old]
        for table, name, old in kept:
            table[name] = old.clone()
        try:
            with flow:
                results = [*self._run(inputs), *self._model.parameters()]
        finally:
            states = []
            for table, name, old in kept:
                if (new := table.get(name)) is not None and new.shape == old.shape:
                    states.append(new)
                    table[name] = old
        return tuple(map(flow.fingerprint, (*results, *states)))

    def same(self) -> bool:
        try:
            return self.call() == self.expected
        except Exception:  # the first call ran, so this too is a difference
            return False

    def stay_the_same(self, snapshot: Callable[[], ModelSnapshot]) -> bool:
        before = snapshot()
        known = {self._flow.fingerprint(x) for _, x in before.tensors}
        if not self.same():
            return False
        for name, x in snapshot().tensors:
            if self._flow.fingerprint(x) not in known:
                self._flow.name(x, name)
        changes = before.changes()
        growing = {
            id(holder): holder.source
            for holder, _ in changes
            if isinstance(holder.source, list | deque) and len(holder.source) > len(holder.saved)
        }
        if not all(self.same() for _ in range(_CALLS_WHILE_GROWING if growing else 1)):
            return False
        for items in growing.values():
            items.extend([items[-1]] * _LONG if items else [])
        if growing and not self.same():
            return False
        self.counters = [
            place
            for place in changes
            if isinstance(value := place.get(), Real) and not isinstance(value, bool)
        ]
        return not self.counters or self._at_any_count()

    def _at_any_count(self) -> bool:
        """Whether the call is the same along every path through the branches on the counters."""
        values = [place.get() for place in self.counters]
        paths: list[frozenset[Hashable]] = [frozenset()]  # the branches that go the other way
        met: list[Hashable] = []

        def branch(answer: bool) -> bool:
            frame = next(f for f, _ in walk_stack(sys._getframe()) if package_of(f) != "gradsmith")
            site = site_of(frame)
            met.append(site)
            return answer != (site in path and met.count(site) == 1)  # once, so that loops end

        def escape() -> NoReturn:
            raise _EscapeError

        def spread(tensors: object) -> None:
            self._flow.name(tensors, "counter")

        try:
            for path in paths:
                met.clear()
                for place, value in zip(self.counters, values, strict=True):
                    place.set(Unknown(value, branch, escape, spread=spread))
                with suppress(*[AssertionError] if path else []):  # a path that cannot be taken
                    if self.call() != self.expected:
                        return False
                paths += {path | {site} for site in met}.difference(paths)
                if len(paths) > _MOST_PATHS:
                    return False
        except Exception:  # an escape, under whatever name a library gives it
            return False
        finally:
            for place, value in zip(self.counters, values, strict=True):
                place.set(value)
        return True
