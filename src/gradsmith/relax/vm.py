"""Compiling a module and calling its functions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from gradsmith.driver.pipeline import CompileOptions
from gradsmith.errors import InvalidTypeError
from gradsmith.ir import Expr, Function, Graph, IRModule, TensorType, Type, Var, rewrite
from gradsmith.ir.graph import unflatten
from gradsmith.ir.routine import Routine
from gradsmith.runtime.memory import Memory
from gradsmith.runtime.program import Program
from gradsmith.target import Target, resolve_target
from gradsmith.training.data.arguments import tensors_in


@dataclass(frozen=True)
class Device:
    """The CPU, which is the only device."""

    def __repr__(self) -> str:
        return "cpu()"


def cpu(index: int = 0) -> Device:
    return Device()


class Executable:
    """A module for a target. Each function is compiled when it is first called."""

    def __init__(self, module: IRModule, target: Target) -> None:
        self.module, self.target = module, target
        self._programs: dict[str, Program] = {}

    def program(self, name: str) -> Program:
        """The function `name`, over the tensors of its parameters."""
        if name not in self._programs:
            params, result = self.module.graph(name)
            flat: list[Var] = []
            images: dict[Expr, Expr] = {}
            for param in params:
                leaves = [Var(*leaf) for leaf in _leaves(param.name_hint, param.type)]
                images[param] = unflatten(param.type, iter(leaves))
                flat += leaves
            graph = Graph(tuple(flat), rewrite(result, replace=images))
            self._programs.setdefault(name, Program(Routine(graph), CompileOptions(self.target)))
        return self._programs[name]


def compile(mod: IRModule | Function, target: str | Target = "llvm") -> Executable:
    """`mod` as native code for `target`: "llvm" and "native" both mean this machine."""
    if isinstance(mod, Function):
        mod = IRModule.from_expr(mod)
    if not isinstance(mod, IRModule):
        raise InvalidTypeError(f"compile takes an IRModule, not {mod!r:.80}")
    return Executable(mod.with_weights({}), resolve_target(target))


class VirtualMachine:
    """`vm["f"](*arrays)` calls a compiled function. Calls are pure; results are the caller's."""

    def __init__(self, executable: Executable, device: Any = None, profile: bool = False) -> None:
        if not isinstance(executable, Executable):
            raise InvalidTypeError(f"expected the result of gs.compile, not {executable!r:.80}")
        self.executable = executable
        self._memory = Memory()

    def __getitem__(self, name: str) -> Callable[..., Any]:
        program, params = self.executable.program(name), self.executable.module[name].params
        if all(isinstance(param.type, TensorType) for param in params):
            return lambda *args: program(self._memory, *args)

        def call(*args: Any) -> Any:
            if len(args) != len(params):
                names = ", ".join(param.name_hint for param in params)
                raise InvalidTypeError(f"{name} takes ({names}), but got {len(args)} arguments")
            pairs = zip(params, args, strict=True)
            flat = (x for p, arg in pairs for *_, x in tensors_in(p.name_hint, p.type, arg))
            return program(self._memory, *flat)

        return call


def _leaves(name: str, type_: Type) -> Iterator[tuple[str, TensorType]]:
    if isinstance(type_, TensorType):
        yield name, type_
    else:
        for index, field in enumerate(type_.fields):
            yield from _leaves(f"{name}[{index}]", field)
