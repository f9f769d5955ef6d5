"""Object code, with what a caller needs to know about it."""

from typing import Any, NamedTuple

import numpy as np

from gradsmith.codegen.objects import emit_object
from gradsmith.errors import Error
from gradsmith.ir import Array, Call
from gradsmith.ir.dtypes import is_float
from gradsmith.lower.plan import KernelInfo
from gradsmith.ops.definition import Requirement, find_op
from gradsmith.ops.primitive import Primitive
from gradsmith.runtime.pipeline import Source, lower, module_text
from gradsmith.target import Target


class CheckInfo(NamedTuple):
    """A check of values, and enough of its call to word its failure."""

    op: str
    attrs: tuple[tuple[str, Any], ...]
    of_floats: bool
    where: str

    def error(self, scratch: Array) -> Error:
        value = scratch[:8].view(np.float64 if self.of_floats else np.int64).item()
        definition = find_op(self.op)
        assert isinstance(definition, Primitive)
        rules: Any = definition.rules((), dict(self.attrs))
        error: Error = rules.failure(value, scratch[8:16].view(np.int64).item())
        error.where = self.where
        return error


class Binary(NamedTuple):
    """A status counts from one through `requirements`, then `checks`."""

    code: bytes
    requirements: tuple[Requirement, ...]
    checks: tuple[CheckInfo, ...]
    kernels: tuple[KernelInfo, ...]


def build(source: Source, target: Target, profiled: bool = False) -> Binary:
    lowered = lower(source, target, profiled)
    return Binary(
        emit_object(str(module_text(lowered, target)), target),
        tuple(each for each in lowered.failures if isinstance(each, Requirement)),
        tuple(
            CheckInfo(c.op.name, tuple(c.attrs.items()), is_float(c.args[0].dtype), str(c.origin))
            for c in lowered.failures
            if isinstance(c, Call)
        ),
        tuple(lowered.kernels),
    )
