"""A finished trace as a routine, whose parameters are the ports and the numbers that it uses."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from gradsmith.capture.ports import TensorPort
from gradsmith.capture.python.places import Place
from gradsmith.capture.trace import StepTrace
from gradsmith.ir import Graph, Tuple, Var, postorder
from gradsmith.ir.routine import Role, Routine, StateLayout, StateVar


class CapturedStep(NamedTuple):
    """The routine takes the three groups of `ports`, and then `scalars`."""

    routine: Routine
    ports: tuple[list[TensorPort], ...]  # written, read in place, and passed anew
    scalars: list[Var]  # one for each of `numbers`, and then the seed if the step draws
    numbers: list[Place]


def routine_of(trace: StepTrace) -> CapturedStep:
    recording, ports = trace.recording, trace.ports.all
    written = [port for port in ports if port.is_written]
    results = Tuple(output.value for output in trace.effects.outputs)
    used = set(postorder([results, *recording.checks, *(port.storage.read() for port in written)]))
    read = [p for p in ports if not p.is_written and (p.var in used or p.is_symbolic)]
    fixed = [port for port in read if port.is_dense and not port.place.is_input]
    passed = [port for port in read if not port.is_dense or port.place.is_input]
    numbers = [place for place, var in trace.numbers.items() if var in used]
    scalars = [trace.numbers[place] for place in numbers]
    scalars += [recording.seed] if recording.seed in used else []
    params = (*(port.var for port in (*written, *fixed, *passed)), *scalars)
    state = _state(trace, written)
    routine = Routine(
        Graph(params, results),
        reads={port.var: slot.name for port, slot in state.items()},
        writes={slot.name: port.storage.read() for port, slot in state.items()},
        layout=StateLayout({slot.name: slot for slot in state.values()}),
        checks=tuple(recording.checks),
    )
    return CapturedStep(routine, (written, fixed, passed), scalars, numbers)


def _state(trace: StepTrace, written: list[TensorPort]) -> dict[TensorPort, StateVar]:
    names: dict[TensorPort, str] = {}
    seen: Counter[str] = Counter()
    for port in written:
        seen[path := port.place.path] += 1
        names[port] = path if seen[path] == 1 else f"{path} ({seen[path]})"
    state, by_tensor = {}, {id(port.tensor): name for port, name in names.items()}
    for port, name in names.items():
        role, like = Role.PARAMETER if port.tensor.requires_grad else Role.UNGUARDED, None
        if (param := trace.optimizers.owners.get(id(port.tensor))) is not None:
            role, like = Role.OPTIMIZER, by_tensor.get(id(param))
        state[port] = StateVar(name, port.var.tensor_type, role, like=like)
    return state
