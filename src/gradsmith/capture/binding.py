"""Binding a call to a trace: the guards on its tensors and numbers, and what the call fetches."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import filterfalse
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.guards import TensorGuards

from gradsmith.capture.ports import TensorPort, as_tensor
from gradsmith.capture.python.guard_code import GuardCode
from gradsmith.capture.python.guards import Guards
from gradsmith.capture.python.places import Place, PlaceKind
from gradsmith.capture.routine import CapturedStep
from gradsmith.capture.trace import StepTrace


class Bound(NamedTuple):
    """What the guards fetch for a call. They give it as a plain tuple, which is quicker to make."""

    written: tuple[int, ...]  # the addresses of these three groups of ports
    fixed: tuple[int, ...]
    passed: tuple[int, ...]
    shapes: tuple[Any, ...]  # of the passed ports
    numbers: tuple[Any, ...]
    objects: tuple[Any, ...]  # that the effects need
    changed: tuple[torch.Tensor, ...]
    inputs: tuple[torch.Tensor, ...]  # some are copies, which must outlive the native call
    held: tuple[torch.Tensor, ...]


def binding_of(trace: StepTrace, step: CapturedStep, held: Sequence[TensorPort]) -> GuardCode:
    """The function that checks a call's arguments, and gives the fields of `Bound`."""
    guards, (written, fixed, passed) = Guards(trace.snapshot), step.ports
    tensors = _guard_tensors(guards, trace, passed)
    _guard_numbers(guards, trace)
    dense = [_dense(guards, tensors[port.place], port) for port in passed]
    return guards.compile(
        [
            [f"{tensors[port.place]}.data_ptr()" for port in written],
            [f"{tensors[port.place]}.data_ptr()" for port in fixed],
            [f"{x}.data_ptr()" for x in dense],
            [f"{x}.shape" for x in dense],
            [guards.variable(place) for place in step.numbers],
            [guards.variable(place) for place in trace.effects.places],
            [tensors[place] for port in written for place in (port.place, *port.sharers)],
            dense,
            [tensors[port.place] for port in held],
        ]
    )


def _guard_tensors(guards: Guards, trace: StepTrace, passed: list[TensorPort]) -> dict[Place, str]:
    """Returns the variable of each tensor."""
    places, ports = trace.snapshot.places, {port.place: port for port in trace.ports.all}
    tensors = {place: guards.variable(place) for place in places if place.kind is PlaceKind.TENSOR}
    for place in (each for each in ports if each.kind is PlaceKind.ARRAY):
        converted = f"{guards.constant(as_tensor)}({guards.variable(place)})"
        tensors[place] = guards.assign(converted, place.path)
    copied = {port.place for port in passed}
    examples = {place: ports[place].tensor if place in ports else place.value for place in tensors}
    plain = [
        x for x in tensors if x not in copied and examples[x] is x.value and _is_plain(x.value)
    ]
    types, listed = guards.constant(_TensorTypes(plain)), ", ".join(map(tensors.__getitem__, plain))
    guards.require_none(f"not {types}.fit({listed}) and {types}.differing({listed})", "a tensor")
    for place in filterfalse(set(plain).__contains__, tensors):
        port = ports[place] if place in copied else None
        guards.require(_type_tests(guards, tensors[place], examples[place], port), place.path)
    for place, example in examples.items():
        if example.requires_grad:
            guards.require(_autograd_tests(tensors[place], example), place.path)
    for place, port in ports.items():
        for other in port.sharers:
            same = f"{tensors[other]}.data_ptr() == {tensors[place]}.data_ptr()"
            guards.require(same, other.path)
    return tensors


class _TensorTypes:
    """One native call vouches for tensors like those that last passed the tests in Python."""

    def __init__(self, places: Sequence[Place]) -> None:
        self._expected = [(place.path, _type_of(place.value)) for place in places]

    def fit(self, *tensors: torch.Tensor) -> bool:
        return False

    def differing(self, *tensors: torch.Tensor) -> str | None:
        for x, (path, expected) in zip(tensors, self._expected, strict=True):
            if not _is_plain(x) or _type_of(x) != expected:
                return path
        native = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        vars(self)["fit"] = native.check
        return None


def _type_of(x: torch.Tensor) -> tuple[Any, ...]:
    return x.dtype, x.is_cpu, tuple(x.shape), x.stride(), x.requires_grad


def _is_plain(x: torch.Tensor) -> bool:
    return (
        type(x) in (torch.Tensor, torch.nn.Parameter)
        and x.layout == torch.strided
        and not x.is_nested
    )


def _type_tests(
    guards: Guards, x: str, example: torch.Tensor, passed: TensorPort | None = None
) -> str:
    tests = [f"{x}.dtype is {guards.constant(example.dtype)}", f"{x}.is_cpu is {example.is_cpu}"]
    if passed is not None and passed.is_symbolic:
        tests.append(f"{x}.ndim == {example.ndim}")
    else:
        tests.append(f"{x}.shape == {guards.constant(example.shape)}")
    if passed is None and example.layout == torch.strided:
        tests.append(f"{x}.stride() == {guards.constant(example.stride())}")
    return " and ".join([*tests, f"{x}.requires_grad is {example.requires_grad}"])


def _autograd_tests(x: str, example: torch.Tensor) -> str:
    tests = [f"{x}.is_leaf is {example.is_leaf}"]
    if not (example._backward_hooks or example._post_accumulate_grad_hooks):
        tests.append(f"not ({x}._backward_hooks or {x}._post_accumulate_grad_hooks)")
    return " and ".join(tests)


def _guard_numbers(guards: Guards, trace: StepTrace) -> None:
    for place, var in trace.numbers.items():
        number = guards.variable(place)
        if var in trace.recording.fixed:
            guards.require(f"{number} == {guards.constant(place.value)}", place.path)
        elif var.dtype == "int64":
            guards.require(f"abs({number}) < {1 << 63}", place.path)


def _dense(guards: Guards, x: str, port: TensorPort) -> str:
    """A variable for the tensor `x` as its port wants it in memory, copied if need be."""
    if port.order != tuple(sorted(port.order)):
        x = f"{x}.permute({guards.constant(port.order)})"
    return guards.assign(f"{x}.contiguous()", port.place.path)
