"""Binding a call to a trace: the guards on its tensors and numbers, and what the call fetches."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import filterfalse

import torch
from torch._C._dynamo.guards import TensorGuards

from gradsmith.capture.ports import TensorPort, as_tensor
from gradsmith.capture.python.guards import Bind, Guards
from gradsmith.capture.python.places import Place, PlaceKind
from gradsmith.capture.routine import CapturedStep
from gradsmith.capture.trace import StepTrace


def binding_of(trace: StepTrace, step: CapturedStep, held: Sequence[TensorPort]) -> Bind:
    """The function that checks a call's arguments, and gives a tuple for each of these:

    the addresses of the written, the fixed and the passed ports; the shapes of the passed ones;
    the numbers; the objects that the effects need; the written tensors; the passed tensors, some of
    which are copies that must outlive the native call; and the tensors of `held`.
    """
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
    # One native call usually vouches for all of these. If not, the tests below find which differs.
    together = TensorGuards(
        *(examples[place] for place in plain), dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    listed = ", ".join(tensors[place] for place in plain)
    with guards.unless(f"{guards.constant(together.check)}({listed})"):
        for place in plain:
            guards.require(_type_tests(guards, tensors[place], examples[place]), place.path)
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
