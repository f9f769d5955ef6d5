"""The library's object code: the kernels of every call, and the C interface around them."""

from collections.abc import Sequence

from gradsmith.codegen.functions import ModuleText
from gradsmith.codegen.objects import emit_object
from gradsmith.export.calls import write_calls
from gradsmith.export.context import write_checks
from gradsmith.export.model import Model, PublicCall
from gradsmith.export.storage import write_storage
from gradsmith.export.writer import InterfaceWriter
from gradsmith.target import Target

_SHORT_STEP = 100  # kernels: LLVM shrinks such a step quickly, and in a small library it shows


def object_code(model: Model, calls: Sequence[PublicCall], target: Target, name: str) -> bytes:
    module = ModuleText(target)
    module.shrinks_steps |= all(len(call.plan.kernels) <= _SHORT_STEP for call in calls)
    writer = InterfaceWriter(module, name)
    write_checks(writer, model)
    write_storage(writer, model)
    write_calls(writer, calls, model.train.symbols)
    return emit_object(str(module), target)
