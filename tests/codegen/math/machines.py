"""Ways to run one elementwise op, which between them take every path of `codegen.math`."""

import ctypes
from dataclasses import replace
from functools import cache, partial

import llvmlite.binding as llvm
import numpy as np
import pytest

import gradsmith as gs
from gradsmith.codegen.functions import ModuleText
from gradsmith.codegen.objects import emit_object, target_machine
from gradsmith.ir import Function, IRModule, TensorType, Var
from gradsmith.ir.dims import Counter
from gradsmith.loops.nests import vector_loop
from gradsmith.loops.scalars import Buffer, apply, cast
from gradsmith.loops.statements import LoopFunction, Store
from gradsmith.target import host_target, resolve_target, runs_here

DTYPES = pytest.mark.parametrize("dtype", ["float32", "float64"])


@cache
def _function(target, name, dtypes, to):
    params = [Var(f"x{i}", TensorType(("n",), dtype)) for i, dtype in enumerate(dtypes)]
    body = gs.op.astype(*params, to) if to else getattr(gs.op, name)(*params)
    executable = gs.compile(IRModule.from_expr(Function(params, body)), target)
    return gs.VirtualMachine(executable, gs.cpu())["main"]


def compiled(target, name, *arrays, to=None):
    """The op `name` as users run it. Subnormals are flushed."""
    return np.asarray(_function(target, name, tuple(x.dtype.name for x in arrays), to)(*arrays))


def kernel_text(target, name, dtypes, to=None):
    """A module with `kernel(count, y, *xs)`, which applies a scalar op or converts."""
    count, y = Counter("count", 2**31), Buffer("y", to or dtypes[0])
    xs = [Buffer(f"x{i}", dtype) for i, dtype in enumerate(dtypes)]

    def element(i):
        operands = [x[i] for x in xs]
        return [Store(y, i, cast(*operands, to) if to else apply(name, *operands))]

    module = ModuleText(target)
    body = vector_loop("i", count.dim, target.lanes(4), element)
    module.add(LoopFunction("kernel", (count, y, *xs), body), exported=True)
    return str(module)


@cache
def _engine(name, dtypes, to):
    target = replace(
        host_target(), vector_bytes=0, fma=(), rounding=(), sqrt=(), converts_float16=False
    )
    code = emit_object(kernel_text(target, name, dtypes, to), target)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(target))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def bare(name, *arrays, to=None):
    """The op as on the least processor: one lane, no optional instruction, and subnormals kept."""
    engine = _engine({"power": "pow"}.get(name, name), tuple(x.dtype.name for x in arrays), to)
    buffers = [np.empty(len(arrays[0]), to or arrays[0].dtype), *map(np.ascontiguousarray, arrays)]
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(buffers))
    kernel = signature(engine.get_function_address("kernel"))
    kernel(len(arrays[0]), *(buffer.ctypes.data for buffer in buffers))
    return buffers[0]


_TARGETS = [name for name in ("native", "x86-64") if runs_here(resolve_target(name))]
MACHINES = pytest.mark.parametrize(
    "run", [*(partial(compiled, name) for name in _TARGETS), bare], ids=[*_TARGETS, "bare"]
)
