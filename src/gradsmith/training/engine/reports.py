"""Where a step's time and memory go."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gradsmith.errors import InvalidValueError
from gradsmith.files import PathLike, make_folder, write_text
from gradsmith.ir.dims import Atom, Dim, substitute, symbols_of
from gradsmith.ir.routine import Role, StateVar
from gradsmith.names import listed, suggestion
from gradsmith.runtime.probes import fma_peak
from gradsmith.runtime.timings import KernelTime
from gradsmith.target import host_target
from gradsmith.training.engine.engine import Engine
from gradsmith.training.settings import as_count
from gradsmith.training.step.routines import WEIGHTS

_LISTED_KERNELS, _LISTED_KINDS = 20, 10


@dataclass(frozen=True, repr=False)
class Profile:
    """The kernels of one step in the order that they ran. It prints a summary of them."""

    kernels: Sequence[KernelTime]

    @property
    def seconds(self) -> float:
        return _seconds(self.kernels)

    def rows(self) -> list[dict[str, Any]]:
        """Each kernel as plain data."""
        return [
            {
                "kernel": kernel.name,
                "layers": list(kernel.layers),
                "kind": kernel.kind,
                "phase": kernel.phase,
                "seconds": float(kernel.seconds),
                "flops": int(kernel.flops),
                "bytes": int(kernel.bytes),
                "gflops_per_second": kernel.flops / kernel.seconds / 1e9 if kernel.seconds else 0.0,
            }
            for kernel in self.kernels
        ]

    def save_trace(self, path: PathLike) -> None:
        """Write a Chrome trace, which Perfetto and chrome://tracing open."""
        origin = min((kernel.start for kernel in self.kernels), default=0.0)
        events = [
            {
                "name": ", ".join(kernel.layers) or kernel.name,
                "ph": "X",
                "pid": 0,
                "tid": 0,
                "ts": (kernel.start - origin) * 1e6,
                "dur": kernel.seconds * 1e6,
                "args": row,
            }
            for kernel, row in zip(self.kernels, self.rows(), strict=True)
        ]
        write_text(path, json.dumps({"traceEvents": events}))

    def __repr__(self) -> str:
        kernels, columns = self.kernels, ("time (us)", "share", "GFLOP/s", "bytes")
        phases = [self._line(name, each) for name, each in _grouped(kernels, "phase").items()]
        kinds = sorted(_grouped(kernels, "kind").items(), key=lambda pair: -_seconds(pair[1]))
        if rest := [kernel for _, each in kinds[_LISTED_KINDS:] for kernel in each]:
            kinds[_LISTED_KINDS:] = [("others", rest)]
        slowest = sorted(kernels, key=lambda kernel: -kernel.seconds)
        lines = [
            (each.name, *self._line(listed(each.layers, 3) if each.layers else "", [each]))
            for each in slowest[:_LISTED_KERNELS]
        ]
        if rest := slowest[_LISTED_KERNELS:]:
            lines.append((f"{len(rest)} more", *self._line("", rest)))
        tables = [
            _table([("phase", *columns), *phases, self._line("total", kernels)], texts=1),
            _table([("op", *columns), *(self._line(*pair) for pair in kinds)], texts=1),
            _table([("kernel", "layers", *columns), *lines], texts=2),
        ]
        return "\n\n".join([self._headline(), *tables])

    def _headline(self) -> str:
        threads = max((kernel.threads for kernel in self.kernels), default=1)
        peak, flops = fma_peak(host_target(), threads), sum(each.flops for each in self.kernels)
        return (
            f"{self.seconds * 1e3:,.3f} ms in {len(self.kernels)} kernels, at "
            f"{flops / (self.seconds or 1) / peak:.0%} of the FMA peak of {peak / 1e9:,.0f} GFLOP/s"
        )

    def _line(self, name: str, kernels: Sequence[KernelTime]) -> tuple[str, ...]:
        seconds, flops = _seconds(kernels), sum(kernel.flops for kernel in kernels)
        share, rate = seconds / (self.seconds or 1), flops / seconds / 1e9 if seconds else 0
        moved = sum(kernel.bytes for kernel in kernels)
        return name, f"{seconds * 1e6:,.1f}", f"{share:.1%}", f"{rate:.1f}", f"{moved:,}"


def _seconds(kernels: Sequence[KernelTime]) -> float:
    return sum(kernel.seconds for kernel in kernels)


def _grouped(kernels: Sequence[KernelTime], field: str) -> dict[str, list[KernelTime]]:
    groups = defaultdict(list)
    for kernel in kernels:
        groups[getattr(kernel, field)].append(kernel)
    return groups


def profile_step(engine: Engine, arguments: Sequence[Any], repeat: int) -> Profile:
    """The median of `repeat` runs."""
    engine.require_weights()
    repeat = as_count("repeat", repeat)
    runs = [Profile(engine.train.profile(engine.memory, *arguments)) for _ in range(repeat)]
    return sorted(runs, key=lambda run: run.seconds)[(len(runs) - 1) // 2]


@dataclass(frozen=True, repr=False)
class Summary:
    """A trainer's weights, and the bytes that it plans for each kind of data at `sizes`."""

    weights: Sequence[Mapping[str, Any]]
    memory: Mapping[str, int]
    sizes: Mapping[str, int]

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name} = {size}" for name, size in self.sizes.items())
        memory = [(f"memory at {sizes}" if sizes else "memory", "bytes")]
        memory += [(kind, f"{size:,}") for kind, size in self.memory.items()]
        memory.append(("total", f"{sum(self.memory.values()):,}"))
        return f"{weights_table(self.weights)}\n\n{_table(memory, texts=1)}"


_KINDS = {
    Role.PARAMETER: "parameters",
    Role.FROZEN: "frozen parameters",
    Role.STATE: "states",
    Role.OPTIMIZER: "optimizer",
    Role.HYPERPARAMETER: "optimizer",
    Role.RANDOM: "optimizer",
    Role.ACCUMULATOR: "accumulated gradients",
}


def summarize(engine: Engine, given: Mapping[str, int]) -> Summary:
    arguments = engine.step.train.arguments
    symbols = {str(each): each for each in symbols_of(d for x in arguments for d in x.shape)}
    for name in given.keys() - symbols.keys():
        raise InvalidValueError(f"there is no dimension {name}", hint=suggestion(name, symbols))
    sizes = {name: as_count(name, given.get(name, 1)) for name in symbols}
    values: dict[Atom, Dim] = {symbols[name]: size for name, size in sizes.items()}
    shapes = [tuple(int(substitute(dim, values)) for dim in x.shape) for x in arguments]
    memory = dict.fromkeys(_KINDS.values(), 0)
    for entry in engine.step.entries:
        memory[_KINDS[entry.role]] += int(engine.layout.slots[entry.name].type.nbytes)
    memory["activations and scratch"] = engine.train.scratch_bytes(*shapes)
    return Summary(describe_weights(engine.having(WEIGHTS)), memory, sizes)


def describe_weights(entries: Sequence[StateVar]) -> list[dict[str, Any]]:
    return [
        {
            "name": entry.name,
            "aliases": list(entry.aliases),
            "role": str(entry.role),
            "dtype": entry.type.dtype,
            "shape": list(entry.type.shape),
            "values": entry.type.size,
        }
        for entry in entries
    ]


def weights_table(weights: Sequence[Mapping[str, Any]]) -> str:
    lines = [("weight", "type", "role", "values")]
    for each in weights:
        name, type_ = " = ".join([each["name"], *each["aliases"]]), each["dtype"]
        lines.append((name, f"{type_}{each['shape']}", each["role"], f"{each['values']:,}"))
    trainable = sum(each["values"] for each in weights if each["role"] == Role.PARAMETER)
    return _table([*lines, ("trainable", "", "", f"{trainable:,}")], texts=3)


def write_stages(folder: PathLike, stages: Mapping[str, str]) -> None:
    """One text file for each stage of compiling, numbered in their order."""
    place = make_folder(folder)
    for number, (name, text) in enumerate(stages.items(), 1):
        stem = re.sub(r"\W+", "-", name.lower())
        write_text(place / f"{number:02}-{stem}.txt", text)


def _table(lines: Sequence[Sequence[str]], texts: int) -> str:
    """Columns of which the first `texts` align left and the rest, numbers, right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < texts else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        for line in lines
    )
