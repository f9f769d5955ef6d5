from types import ModuleType

from gradsmith.ops import catalog
from gradsmith.ops.definition import public_ops


def listed(module, prefix=""):
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, ModuleType):
            yield from listed(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def test_type_checkers_see_every_op_under_its_name():
    assert dict(listed(catalog)) == public_ops()
