"""From a model to the files of its C library."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from gradsmith.codegen.abi import COLLECTIVE_SLOTS
from gradsmith.codegen.functions import ModuleText
from gradsmith.codegen.objects import emit_object
from gradsmith.driver.pipeline import CompileOptions, lower, run_passes
from gradsmith.driver.plan_search import PlanSearch
from gradsmith.errors import InvalidTypeError, InvalidValueError, OutOfMemoryError, UnsupportedError
from gradsmith.export import state_file
from gradsmith.export.calls import write_calls
from gradsmith.export.context import write_checks
from gradsmith.export.model import Model, PublicCall
from gradsmith.export.names import check_library_name
from gradsmith.export.sizes import at_point, example_dims, most_scratch
from gradsmith.export.sources import Sources
from gradsmith.export.storage import write_storage
from gradsmith.export.writer import InterfaceWriter
from gradsmith.ir import TensorType
from gradsmith.ir.dims import Atom, Dim, Symbol
from gradsmith.ir.dtypes import is_float
from gradsmith.ir.routine import Routine
from gradsmith.target import Target

_SHORT_STEP = 100  # kernels: LLVM shrinks such a step quickly, and in a small library it shows


def library_files(
    model: Model,
    options: CompileOptions,
    name: str,
    max_dims: Mapping[str, int] | None,
) -> dict[str, bytes | bytearray]:
    """The contents of each file, by its name. The precision of `options` is the step's."""
    target, plain = options.target, replace(options, precision="float32")
    check_library_name(name)
    limits = _limits(model.train.symbols, max_dims)
    layout = model.memory.layout
    _require_room(target, "the weights and their state", layout.state_bytes + layout.frozen_bytes)
    calls = [_call("train_step", model.train, options, limits)]
    others = {"predict": model.predict, "loss": model.loss}
    calls += [_call(call, each, plain, limits) for call, each in others.items() if each]
    max_scratch = _planned_scratch(model, calls, target, limits)
    sources = Sources(model, calls, target, name)
    state = state_file.encode(model.state)
    texts = {f"{name}.h": sources.header(limits, max_scratch, state), **sources.example(limits)}
    contents: dict[str, bytes | bytearray] = {
        f"{name}.o": _object_code(model, calls, target, name),
        f"{name}.state": state,
    }
    if model.frozen_bytes:
        contents[f"{name}.frozen"] = model.frozen_block
    return contents | {file: text.encode("ascii") for file, text in texts.items()}


def _object_code(model: Model, calls: Sequence[PublicCall], target: Target, name: str) -> bytes:
    """The kernels of every call, and the C interface around them."""
    module = ModuleText(target)
    module.shrinks_steps |= all(len(call.plan.kernels) <= _SHORT_STEP for call in calls)
    writer = InterfaceWriter(module, name)
    write_checks(writer, model)
    write_storage(writer, model)
    write_calls(writer, calls, model.train.symbols)
    return emit_object(str(module), target, for_linker=True)


def _call(
    name: str, routine: Routine, options: CompileOptions, limits: Mapping[Symbol, int]
) -> PublicCall:
    if options.memory_limit is not None:
        if routine.symbols and not limits:
            raise InvalidValueError(
                "a library is compiled once, so memory_limit needs the sizes that it must hold for",
                hint="give max_dims",
            )
        sizes: dict[Atom, Dim] = {symbol: limits[symbol] for symbol in routine.symbols}
        options = PlanSearch(routine, options).fitting(sizes, 1)
    routine = run_passes(routine, options, "gradients")
    plan = lower(routine, options)
    if any(kernel.name in COLLECTIVE_SLOTS for kernel in plan.kernels):
        raise UnsupportedError("a step with collectives cannot be exported")
    result = routine.graph.result.type
    is_number = isinstance(result, TensorType) and result.size == 1 and is_float(result.dtype)
    return PublicCall(name, routine, plan, gives_loss=is_number and name != "predict")


def _limits(symbols: Sequence[Symbol], max_dims: Any) -> dict[Symbol, int]:
    if max_dims is None:
        return {}
    if not isinstance(max_dims, Mapping):
        raise InvalidTypeError(f"max_dims must be a dict of sizes by name, not {max_dims!r:.80}")
    names = [symbol.name for symbol in symbols]
    if set(max_dims) != set(names):
        raise InvalidValueError(
            f"max_dims must give the model's dimensions {names}, but gives {list(max_dims)}"
        )
    limits = {}
    for symbol in symbols:
        given = max_dims[symbol.name]
        if isinstance(given, bool) or not hasattr(type(given), "__index__") or given < 1:
            raise InvalidValueError(
                f"max_dims[{symbol.name!r}] must be an integer of at least 1, not {given!r:.80}"
            )
        limits[symbol] = operator.index(given)
    return limits


def _planned_scratch(
    model: Model, calls: Sequence[PublicCall], target: Target, limits: Mapping[Symbol, int]
) -> int | None:
    """The scratch bytes that the dimensions' limits call for, if there are limits for all.

    It refuses a step that the target cannot address: at the limits, or else even at size 1.
    """
    train, symbols = calls[0], model.train.symbols
    bounded = len(limits) == len(symbols)
    dims = limits if bounded else dict.fromkeys(symbols, 1)
    if bounded and not most_scratch(train, limits):
        suited = {s.name: size for s, size in example_dims(train, {}).items()}
        raise InvalidValueError(f"max_dims is too small for a training step; try {suited}")
    most = 0
    for call in calls:
        sizes = at_point(call, dims)
        scratch = most_scratch(call, limits) if bounded else sizes.scratch_bytes()
        ports = sum(sizes.of(port.type.nbytes)[1] for port in call.ports)
        _require_room(target, "a step", model.state_bytes + model.frozen_bytes + scratch + ports)
        largest = max((sizes.of(extent)[1] for extent in call.extents), default=0)
        _require_room(target, "a step's largest tensor", largest)
        most = max(most, scratch)
    return most if bounded else None


def _require_room(target: Target, what: str, nbytes: int) -> None:
    room = 1 << target.pointer_bits - 1  # indices are signed
    if nbytes >= room:
        raise OutOfMemoryError(
            f"{what} would take {nbytes:,} bytes or more, and code for the "
            f"{target.pointer_bits}-bit target {target.triple} can address {room:,}",
            hint="use a smaller model, fewer trainable weights or smaller max_dims",
        )
