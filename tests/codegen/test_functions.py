from gradsmith.codegen.functions import ModuleText
from gradsmith.loops.scalars import Buffer, number
from gradsmith.loops.statements import LoopFunction, Store
from gradsmith.target import host_target


def filling(name, value):
    out = Buffer(name, "float32")
    return LoopFunction(name, (out,), [Store(out, 0, number(value, "float32"))])


def test_equal_functions_and_constants_are_written_once():
    module = ModuleText(host_target())
    first, twin, other = (module.add(filling(*each)) for each in (("a", 1), ("b", 1), ("a", 2)))
    assert first == twin != other
    assert module.add_constant(b"ab") == module.add_constant(b"ab") != module.add_constant(b"a")
    assert len(module.definitions) == 4
