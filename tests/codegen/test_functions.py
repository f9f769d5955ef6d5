import ctypes

import numpy as np

from gradsmith.codegen.functions import ModuleText
from gradsmith.codegen.objects import emit_object
from gradsmith.ir.dims import Symbol
from gradsmith.loops.scalars import Buffer, index_value, number
from gradsmith.loops.statements import Let, LoopFunction, Store
from gradsmith.runtime.loader import load
from gradsmith.target import host_target


def filling(name, value):
    out = Buffer(name, "float32")
    return LoopFunction(name, (out,), [Store(out, 0, number(value, "float32"))])


def test_a_size_follows_a_name_that_is_bound_again():
    out, j = Buffer("out", "int64"), Symbol("j")
    body = [
        each
        for at, value in enumerate((10, 30))
        for each in (Let(j, value), Store(out, at, index_value(j.dim // 2)))
    ]
    module, found = ModuleText(host_target()), np.zeros(2, "int64")
    module.add(LoopFunction("halves", (out,), body), exported=True)
    library = load(emit_object(str(module), host_target()), ["halves"])
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["halves"])(found.ctypes.data)
    assert found.tolist() == [5, 15]


def test_equal_functions_and_constants_are_written_once():
    module = ModuleText(host_target())
    first, twin, other = (module.add(filling(*each)) for each in (("a", 1), ("b", 1), ("a", 2)))
    assert first == twin != other
    assert module.add_constant(b"ab") == module.add_constant(b"ab") != module.add_constant(b"a")
    assert len(module.definitions) == 4
