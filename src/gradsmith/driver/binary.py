"""Object code, with what a caller needs to know about it."""

import json
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from gradsmith.codegen.objects import emit_object
from gradsmith.codegen.parts import emit_parts
from gradsmith.driver.cache import cached
from gradsmith.driver.fingerprint import fingerprint
from gradsmith.driver.pipeline import CompileOptions, lower, module_text
from gradsmith.errors import Error, SkippedUpdateError
from gradsmith.ir import Array, Call, Requirement
from gradsmith.ir.dims import Bounded, Extremum, Poly, Quotient, Symbol
from gradsmith.ir.dims.polynomial import Interned
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.garbage import young_collections_only
from gradsmith.ir.routine import Routine
from gradsmith.loops.scalars import Computed, IndexValue
from gradsmith.lower.descriptions import KernelInfo
from gradsmith.lower.plan import FLAGS, Skipped
from gradsmith.names import listed
from gradsmith.ops.definition import find_op
from gradsmith.ops.primitive import Primitive
from gradsmith.ops.primitives.markers import Check
from gradsmith.progress import working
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
        rules = definition.rules((), dict(self.attrs))
        assert isinstance(rules, Check)
        error = rules.failure(value, scratch[8:16].view(np.int64).item())
        error.where = error.where or self.where
        return error


class Binary(NamedTuple):
    """A status counts from one through `requirements`, then `checks`, then the skipped updates."""

    code: bytes
    requirements: tuple[Requirement, ...]
    checks: tuple[CheckInfo, ...]
    guarded: tuple[str, ...]  # the names whose updates may be skipped
    kernels: tuple[KernelInfo, ...]

    def error(self, status: int, scratch: Array) -> Error:
        """What a call that passed the `requirements` means by `status`."""
        if (check := status - len(self.requirements) - 1) < len(self.checks):
            return self.checks[check].error(scratch)
        names = compress(self.guarded, scratch[FLAGS:])
        return SkippedUpdateError(
            f"some elements of {listed(names)} would have become NaN or infinite, so they keep "
            "their old values; the rest were updated",
            hint="look for NaN or infinity in the batch, or for a root or a division at 0 in the "
            "model; when gradients are clipped, such a step changes nothing",
        )


def build(routine: Routine, options: CompileOptions) -> Binary:
    """The binary for `routine`, from the disk cache if it is there."""
    key, places, routine = fingerprint(routine, options, "binary")
    return _decode(cached(key, lambda: _encode(_compile(routine, options), places)), places)


def build_text(text: str, target: Target) -> bytes:
    """The object code for LLVM IR, from the disk cache if it is there."""
    return cached(ascii((text, target)).encode(), lambda: emit_object(text, target))


@young_collections_only()
@working("compiling")
def _compile(routine: Routine, options: CompileOptions) -> Binary:
    lowered, target = lower(routine, options), options.target
    return Binary(
        emit_parts(str(module_text(lowered, target)), target),
        tuple(each for each in lowered.failures if isinstance(each, Requirement)),
        tuple(
            CheckInfo(c.op.name, tuple(c.attrs.items()), is_float(c.args[0].dtype), str(c.origin))
            for c in lowered.failures
            if isinstance(c, Call)
        ),
        next((each.names for each in lowered.failures if isinstance(each, Skipped)), ()),
        tuple(lowered.kernels),
    )


_RECORDS = {
    kind.__name__: kind
    for kinds in (
        (Binary, CheckInfo, KernelInfo, Requirement),
        (Bounded, Computed, Extremum, IndexValue, Poly, Quotient, Symbol),
    )
    for kind in kinds
}


def _encode(binary: Binary, places: Sequence[str]) -> bytes:
    """A line of JSON, then the code. The JSON lists records, and `{"at": n}` is an earlier one."""
    records: list[Any] = []
    dims: dict[Interned, Any] = {}

    def record(kind: str, fields: Sequence[Any]) -> Any:
        records.append([kind, *map(plain, fields)])
        return {"at": len(records) - 1}

    def plain(value: Any) -> Any:
        if isinstance(value, Interned):
            if value not in dims:
                dims[value] = record(type(value).__name__, value.__reduce__()[1])
            return dims[value]
        if isinstance(value, CheckInfo) and value.where in places:
            return record("CheckInfo", [*value[:-1], {"place": places.index(value.where)}])
        if type(value) is tuple:
            return [plain(each) for each in value]
        return record(type(value).__name__, value) if isinstance(value, tuple) else value

    record("Binary", [None, *binary[1:]])
    return json.dumps(records, separators=(",", ":")).encode() + b"\n" + binary.code


def _decode(data: bytes, places: Sequence[str]) -> Binary:
    header, _, code = data.partition(b"\n")
    records: list[Any] = []

    def restored(value: Any) -> Any:
        if isinstance(value, dict):
            return records[value["at"]] if "at" in value else places[value["place"]]
        return tuple(map(restored, value)) if isinstance(value, list) else value

    for kind, *fields in json.loads(header):
        records.append(_RECORDS[kind](*map(restored, fields)))
    binary: Binary = records[-1]
    return binary._replace(code=code)
