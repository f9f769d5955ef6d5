"""The host table's collectives, made at load time for whichever MPI library mpi4py has loaded.

MPICH's handles are integers and Open MPI's are pointers, so the binding is written around the
handles and addresses of this process. codegen/abi.py gives the entries' arguments.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

from gradsmith.backends.cpu.collectives import WIRE_TYPES
from gradsmith.codegen.abi import COLLECTIVE_SLOTS
from gradsmith.codegen.objects import emit_object
from gradsmith.ops.collectives import REDUCTIONS
from gradsmith.runtime.loader import load
from gradsmith.target import host_target

_TYPES = {
    "float32": "FLOAT", "float64": "DOUBLE",
    "int8": "INT8_T", "int16": "INT16_T", "int32": "INT32_T", "int64": "INT64_T",
}  # fmt: skip
_REDUCTIONS = {"add": "SUM", "max": "MAX", "min": "MIN"}

_START = """
define void @{name}(ptr %pool, ptr %request, ptr %source, ptr %result, i64 %size, i64 %group,
                    i64 %type, {more}) {{
  %count = trunc i64 %size to i32
  %group.at = getelementptr {handle}, ptr @groups, i64 %group
  %comm = load {handle}, ptr %group.at
  %type.at = getelementptr {handle}, ptr @types, i64 %type
  %datatype = load {handle}, ptr %type.at
  %op.at = getelementptr {handle}, ptr @reductions, i64 {reduction}
  %op = load {handle}, ptr %op.at
  call i32 {function}({arguments}, {handle} %comm, ptr %request)
  ret void
}}
"""

# MPI_Wait would spin, and starve the rank that it waits for if the two share a core.
_WAIT = """
define void @wait(ptr %pool, ptr %request) {{
  %flag = alloca i32
  %status = alloca [16 x i64]
  br label %test
test:
  call i32 {test}(ptr %request, ptr %flag, ptr %status)
  %value = load i32, ptr %flag
  %is.done = icmp ne i32 %value, 0
  br i1 %is.done, label %done, label %again
again:
  call i32 {pause}()
  br label %test
done:
  ret void
}}
"""


def load_binding(mpi: Any, groups: Sequence[Any]) -> Any:
    """A library with COLLECTIVE_SLOTS. `mpi` is mpi4py.MPI; `groups` are GROUPS' communicators."""
    # A search from mpi4py's module finds the MPI library that it is linked to.
    library, handle = ctypes.CDLL(mpi.__file__), f"i{8 * mpi._sizeof(mpi.Comm)}"

    def address(name: str, within: ctypes.CDLL = library) -> str:
        return f"inttoptr (i64 {ctypes.cast(within[name], ctypes.c_void_p).value} to ptr)"

    def table(name: str, objects: Sequence[Any]) -> str:
        handles = ", ".join(f"{handle} {mpi._handleof(each)}" for each in objects)
        return f"@{name} = private constant [{len(objects)} x {handle}] [{handles}]"

    def start(name: str, more: str, function: str, arguments: str) -> str:
        return _START.format(
            name=name,
            handle=handle,
            more=more,
            reduction="%reduction" if name == "all_reduce" else 0,
            function=address(function),
            arguments=arguments,
        )

    target, type_, op = host_target(), f"{handle} %datatype", f"{handle} %op"
    every, own = "ptr %counts, ptr %starts", "ptr %own.counts, ptr %own.starts"
    reduced = f"ptr %source, ptr %result, i32 %count, {type_}, {op}"
    gathered = f"ptr %source, i32 %count, {type_}, ptr %result, {every}, {type_}"
    dealt = f"ptr %source, {every}, {type_}, ptr %result, {own}, {type_}"
    parts = [
        f'target triple = "{target.triple}"',
        table("groups", groups),
        table("types", [getattr(mpi, _TYPES[each]) for each in WIRE_TYPES]),
        table("reductions", [getattr(mpi, _REDUCTIONS[each]) for each in REDUCTIONS]),
        start("all_reduce", "i64 %reduction", "MPI_Iallreduce", reduced),
        start("all_gather", every, "MPI_Iallgatherv", gathered),
        start("reduce_scatter", f"{every}, {own}", "MPI_Ialltoallv", dealt),
        _WAIT.format(test=address("MPI_Test"), pause=address("sched_yield", ctypes.CDLL(None))),
    ]
    return load(emit_object("\n".join(parts), target), COLLECTIVE_SLOTS)
