import ctypes

import ml_dtypes
import numpy as np
import pytest

from gradsmith.codegen.functions import ModuleText
from gradsmith.codegen.objects import emit_object
from gradsmith.ir.dims import Symbol
from gradsmith.loops.nests import in_lanes
from gradsmith.loops.scalars import Buffer, Load, cast
from gradsmith.loops.statements import CallFunction, Let, LoopFunction, Pointer, Store
from gradsmith.runtime.loader import load
from gradsmith.target import host_target

NARROWINGS = [
    ("float32", "bfloat16"), ("float32", "float16"), ("float32", "bool"), ("float32", "int8"),
    ("int32", "uint8"), ("int64", "int8"), ("int64", "int32"), ("float64", "float32"),
]  # fmt: skip


@pytest.mark.parametrize("lanes", [2, 4, 8, 16])
@pytest.mark.parametrize(("wide", "narrow"), NARROWINGS)
def test_a_narrowed_tail_leaves_its_neighbours_alone(wide, narrow, lanes):
    source, out = Buffer("source", wide), Buffer("out", narrow)

    def copy(lane):
        return [Store(out, lane, cast(Load(source, lane), narrow))]

    one = Symbol("one")
    bodies = {
        "known": in_lanes(lanes, copy, 1),
        "folded": [Let(one, 1), *in_lanes(lanes, copy, one.dim)],
    }
    module = ModuleText(host_target())
    for name, body in bodies.items():
        # Exported functions are not optimized, so the kernel is one of its own.
        kernel = CallFunction(
            LoopFunction("kernel", (source, out), body), (Pointer(source), Pointer(out))
        )
        module.add(LoopFunction(name, (source, out), [kernel]), exported=True)
    library = load(emit_object(str(module), host_target()), list(bodies))
    given = np.full(lanes, 3, wide)
    for name in bodies:
        found = np.ones(16, ml_dtypes.bfloat16 if narrow == "bfloat16" else narrow)
        call = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library[name])
        call(given.ctypes.data, found.ctypes.data)
        assert found.tolist() == [1 if narrow == "bool" else 3] + [1] * 15
