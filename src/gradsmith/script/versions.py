"""The versions of the script format, and reading what version 1 printed.

The two differ only for a backbone with states. In version 1 `predict` never changed them, so its
importers did not mark an update as training's. A script that was written by hand names no version,
and has the latest meaning.
"""

import ast

from gradsmith.errors import UnsupportedError
from gradsmith.ir import IRModule

VERSION = 2


def needs_version(module: IRModule) -> bool:
    """Whether the module's text would mean something else in version 1."""
    count = module.attrs.get("state_num")
    return isinstance(count, int) and count > 0


def migrated(module: IRModule, node: ast.ClassDef) -> IRModule:
    """`module`, read from `node`. Text that is as printed, but names no version, has version 1."""
    if not needs_version(module) or any(isinstance(each, ast.Call) for each in node.decorator_list):
        return module
    try:
        printed = ast.parse(module.script()).body[-1]
    except UnsupportedError:  # an attribute that only Python code can give
        return module
    assert isinstance(printed, ast.ClassDef)
    if list(map(ast.dump, printed.body)) != list(map(ast.dump, node.body)):
        return module
    return module.with_attr("predict_updates_states", False)
