"""The library's functions that copy state in and out: whole files, weights by name, the rate."""

import math

from gradsmith.codegen.text import Value, literal
from gradsmith.errors import InvalidValueError
from gradsmith.export import state_file
from gradsmith.export.context import field, frozen_slots, tag_of
from gradsmith.export.model import Model
from gradsmith.export.names import c_strings
from gradsmith.export.state_file import CHECKSUM_AT, MAGIC, SUMMED_FROM
from gradsmith.export.status import Status
from gradsmith.export.writer import NULL, InterfaceWriter
from gradsmith.ir.dtypes import itemsize
from gradsmith.ir.routine import StateVar
from gradsmith.lower.memory.state import strides_of

_IN, _OUT = 0, 1  # the direction of a copy, seen from the library's memory


def write_storage(c: InterfaceWriter, model: Model) -> None:
    placements = model.memory.layout.slots
    # Slots are numbered as in the state file, and the frozen ones follow.
    order = [*model.state.order, *(slot for slot in placements if placements[slot].frozen)]
    numbers = {slot: number for number, slot in enumerate(order)}
    _write_copies(c, [placements[slot] for slot in order], len(model.state.arrays))
    _write_files(c, model, numbers)
    _write_weights(c, model, numbers)
    if model.lr is not None:
        _write_rate(c, numbers[model.lr])


def _write_rate(c: InterfaceWriter, slot: int) -> None:
    with c.function("get_lr", "i32", "ptr", "ptr", public=True) as (context, lr):
        c.require(c.call("check_loaded", context))
        c.give_if(lr, "eq", NULL, Status.BAD_ARGUMENT)
        c.call("copy_slot", context, slot, lr, _OUT)
        c.give(Status.OK)

    with c.function("set_lr", "i32", "ptr", "double", public=True) as (context, lr):
        c.require(c.call("check_loaded", context))
        c.give_if(lr, "ult", literal(0.0, "double"), Status.BAD_ARGUMENT)  # or NaN
        c.give_if(lr, "oeq", literal(math.inf, "double"), Status.BAD_ARGUMENT)
        c.call("copy_slot", context, slot, c.variable(lr), _IN)
        c.give(Status.OK)


def _runs(placed: StateVar) -> tuple[int, list[tuple[int, int]]]:
    """The bytes that are contiguous in both layouts, and the size and stride of the other axes."""
    if placed.type.size == 0:
        return 0, []
    item = run = itemsize(placed.type.dtype)
    pairs = zip(placed.type.shape, strides_of(placed), strict=True)
    axes = [(int(size), stride * item) for size, stride in pairs if size != 1]
    while axes and axes[-1][1] == run:
        run *= axes.pop()[0]
    return run, axes


def _write_copies(c: InterfaceWriter, placements: list[StateVar], changing: int) -> None:
    """Copies between row-major bytes and a slot in its own layout. Each gives the bytes' end."""
    size = c.size
    with c.function("copy_axes", "ptr", "ptr", "ptr", "ptr", size, size, size) as params:
        dense, strided, axis, rank, run, direction = params
        with c.when(rank, "eq", 0):
            out = c.compare(direction, "eq", _OUT)
            ends = c.text.select(out, dense, strided), c.text.select(out, strided, dense)
            c.call("memcpy", *ends, run)
            c.give(c.at(dense, run))
        (extent, stride), cursor = c.row(axis, 0, 2), c.variable(dense)
        inner = c.at(axis, 2, size), c.apply("sub", rank, 1), run, direction
        with c.each(0, extent) as index:
            part = c.at(strided, c.apply("mul", index, stride))
            c.store(c.call("copy_axes", c.load("ptr", cursor), part, *inner), cursor)
        c.give(c.load("ptr", cursor))

    slots: list[tuple[int, ...]] = []
    axes: list[tuple[int, int]] = []
    for placed in placements:
        run_bytes, outer = _runs(placed)
        slots.append((placed.offset or 0, len(axes), len(outer), run_bytes))
        axes += outer
    with c.function("copy_slot", "ptr", "ptr", size, "ptr", size) as params:
        context, number, dense, direction = params
        offset, first, rank, run = c.row(c.table(slots), number, 4)
        c.give_if(run, "eq", 0, dense)
        blocks = field(c, context, "state"), frozen_slots(c, context)
        strided = c.at(c.text.select(c.compare(number, "ult", changing), *blocks), offset)
        axis = c.at(c.table(axes), first, f"[2 x {size}]")
        c.give(c.call("copy_axes", dense, strided, axis, rank, run, direction))


def _write_files(c: InterfaceWriter, model: Model, numbers: dict[str, int]) -> None:
    size, header, count = c.size, state_file.header(model.state), len(model.state.arrays)
    # The first place in [start, stop) where two texts differ, or `stop`. It reads no further.
    with c.function("mismatch", size, "ptr", "ptr", size, size) as (a, b, start, stop):
        with c.each(start, stop) as index:
            c.give_if(c.load("i8", a, index), "ne", c.load("i8", b, index), index)
        c.give(stop)

    with c.function("save", "i32", "ptr", "ptr", size, public=True) as (context, file, nbytes):
        c.require(c.call("check_loaded", context))
        c.require(c.call("check_buffer", file, nbytes, model.file_bytes, 1))
        c.call("memcpy", file, c.constant(header), len(header))
        cursor = c.variable(c.at(file, len(header)))
        with c.each(0, count) as number:
            c.store(c.call("copy_slot", context, number, c.load("ptr", cursor), _OUT), cursor)
        checksum = c.call("checksum", file, SUMMED_FROM, model.file_bytes)
        c.store(checksum, c.at(file, CHECKSUM_AT), aligned=False)
        c.give(Status.OK)

    with c.function("load", "i32", "ptr", "ptr", size, public=True) as (context, file, nbytes):
        c.require(c.call("check_memory", context))
        c.require(c.call("check_frozen", field(c, context, "frozen"), model.frozen_bytes))
        c.give_if(file, "eq", NULL, Status.BAD_ARGUMENT)
        c.give_if(nbytes, "ult", state_file.FIXED.size, Status.CORRUPT)
        agreed = c.call("mismatch", file, c.constant(header), 0, CHECKSUM_AT)
        c.give_if(agreed, "ult", len(MAGIC), Status.CORRUPT)
        c.give_if(agreed, "ult", CHECKSUM_AT, Status.OTHER_VERSION)
        stated = c.load("i32", c.at(file, CHECKSUM_AT), aligned=False)
        c.give_if(stated, "ne", c.call("checksum", file, SUMMED_FROM, nbytes), Status.CORRUPT)
        _load_if_described(c, model, model.state, numbers, context, file, nbytes)
        if model.former and state_file.header(model.former) != header:
            _load_if_described(c, model, model.former, numbers, context, file, nbytes)
        c.give(Status.OTHER_MODEL)


def _load_if_described(
    c: InterfaceWriter,
    model: Model,
    layout: state_file.State,
    numbers: dict[str, int],
    *params: Value,
) -> None:
    """Load an intact file and return, if it has `layout`. Slots that it lacks start as zeros."""
    context, file, nbytes = params
    header, places = state_file.header(layout), []
    end = len(header)
    for name in layout.order:
        if name in numbers:
            places.append((numbers[name], end))
        end += layout.arrays[name].nbytes
    with c.when(nbytes, "eq", end):
        agreed = c.call("mismatch", file, c.constant(header), SUMMED_FROM, len(header))
        with c.when(agreed, "eq", len(header)):
            state = field(c, context, "state")
            if layout is not model.state:
                c.call("memset", state, 0, model.tag_offset)
            with c.each(0, len(places)) as index:
                number, offset = c.row(c.table(places), index, 2)
                c.call("copy_slot", context, number, c.at(file, offset), _IN)
            c.store(tag_of(model), c.at(state, model.tag_offset))
            c.give(Status.OK)


def _write_weights(c: InterfaceWriter, model: Model, numbers: dict[str, int]) -> None:
    size, placements = c.size, model.memory.layout.slots
    named = {slot: slot for slot in (*model.changing_weights, *model.weights)}  # the listed first
    named |= {alias: slot for slot, aliases in model.weights.items() for alias in aliases}
    for each in named:
        if "\0" in each:
            raise InvalidValueError(f"the name of the weight {each!r} cannot be a C string")
    spelled, spans = c_strings(named)
    text = c.constant(spelled)
    names = c.table(
        (*spans[each], numbers[slot], int(placements[slot].type.nbytes))
        for each, slot in named.items()
    )

    with c.function("weight_name", "ptr", size, public=True) as (index,):
        c.give_if(index, "uge", len(model.changing_weights), NULL)
        c.give(c.at(text, c.row(names, index, 4)[0]))

    with c.function("find", size, "ptr") as (wanted,):  # a row of `names`, or -1
        c.give_if(wanted, "eq", NULL, -1)
        with c.each(0, len(named)) as index:
            start, length, _, _ = c.row(names, index, 4)
            c.give_if(c.call("mismatch", wanted, c.at(text, start), 0, length), "eq", length, index)
        c.give(-1)

    with c.function("weight_bytes", size, "ptr", public=True) as (wanted,):
        index = c.call("find", wanted)
        c.give_if(index, "slt", 0, 0)
        c.give(c.row(names, index, 4)[3])

    for name, direction in (("get_weight", _OUT), ("set_weight", _IN)):
        with c.function(name, "i32", "ptr", "ptr", "ptr", size, public=True) as params:
            context, wanted, values, nbytes = params
            c.require(c.call("check_loaded", context))
            index = c.call("find", wanted)
            c.give_if(index, "slt", 0, Status.NO_SUCH_WEIGHT)
            _, _, number, needed = c.row(names, index, 4)
            if direction == _IN:
                c.give_if(number, "uge", len(model.state.arrays), Status.READ_ONLY)
            c.require(c.call("check_buffer", values, nbytes, needed, 1))
            if direction == _IN:
                c.give_if(nbytes, "ne", needed, Status.BAD_SIZE)
            c.call("copy_slot", context, number, values, direction)
            c.give(Status.OK)
