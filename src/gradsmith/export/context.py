"""The library's functions that check the memory which a caller describes in its context."""

import zlib

from gradsmith.codegen.abi import CONTEXT_FIELDS
from gradsmith.codegen.text import Value, literal
from gradsmith.export.model import Model
from gradsmith.export.status import Status
from gradsmith.export.writer import NULL, InterfaceWriter, Operand
from gradsmith.lower.tensors import ALIGNMENT


def field(c: InterfaceWriter, context: Value, name: str) -> Value:
    is_size = name == "workers" or name.endswith("_bytes")
    return c.load(c.size if is_size else "ptr", context, CONTEXT_FIELDS.index(name))


def frozen_slots(c: InterfaceWriter, context: Value) -> Value:
    """They follow the line that holds the tag."""
    return c.at(field(c, context, "frozen"), ALIGNMENT)


def check_block(c: InterfaceWriter, context: Value, name: str, needed: Operand) -> Value:
    block, nbytes = field(c, context, name), field(c, context, f"{name}_bytes")
    return c.call("check_buffer", block, nbytes, needed, ALIGNMENT)


def tag_of(model: Model) -> Value:
    return literal(int.from_bytes(model.tag, "little"), "i64")


def write_checks(c: InterfaceWriter, model: Model) -> None:
    size, tag = c.size, tag_of(model)
    with c.function("check_buffer", "i32", "ptr", size, size, size) as params:
        buffer, nbytes, needed, alignment = params
        c.give_if(needed, "eq", 0, Status.OK)  # then any pointer will do
        c.give_if(buffer, "eq", NULL, Status.BAD_ARGUMENT)
        excess = c.apply(
            "and", c.text.convert("ptrtoint", buffer, size), c.apply("sub", alignment, 1)
        )
        c.give_if(excess, "ne", 0, Status.BAD_ARGUMENT)
        c.give_if(nbytes, "ult", needed, Status.BAD_SIZE)
        c.give(Status.OK)

    with c.function("check_memory", "i32", "ptr") as (context,):
        c.give_if(context, "eq", NULL, Status.BAD_ARGUMENT)
        c.require(check_block(c, context, "state", model.state_bytes))
        if model.frozen_bytes:
            c.require(check_block(c, context, "frozen", model.frozen_bytes))
            c.give_if(c.load("i64", field(c, context, "frozen")), "ne", tag, Status.OTHER_MODEL)
        c.give(Status.OK)

    with c.function("check_loaded", "i32", "ptr") as (context,):
        c.require(c.call("check_memory", context))
        found = c.load("i64", c.at(field(c, context, "state"), model.tag_offset))
        c.give_if(found, "ne", tag, Status.NOT_LOADED)
        c.give(Status.OK)

    _write_checksum(c)
    with c.function("check_frozen", "i32", "ptr", size, public=True) as (block, nbytes):
        if model.frozen_bytes:
            c.require(c.call("check_buffer", block, nbytes, model.frozen_bytes, 1))
            c.give_if(c.load("i64", block, aligned=False), "ne", tag, Status.OTHER_MODEL)
            found = c.call("checksum", block, 0, model.frozen_bytes)
            c.give_if(found, "ne", zlib.crc32(model.frozen_block), Status.CORRUPT)
        c.give(Status.OK)


def _write_checksum(c: InterfaceWriter) -> None:
    """The CRC-32 of the bytes in [start, stop), by Sarwate's table of a remainder for each byte."""
    # zlib inverts its register on the way in and out, and these are the bare remainders.
    remainders = (zlib.crc32(bytes([byte]), 0xFFFFFFFF) ^ 0xFFFFFFFF for byte in range(256))
    table = c.constant(b"".join(each.to_bytes(4, "little") for each in remainders))
    with c.function("checksum", "i32", "ptr", c.size, c.size) as (data, start, stop):
        register = c.variable(literal(-1, "i32"))
        with c.each(start, stop) as index:
            crc = c.load("i32", register)
            byte = c.apply("xor", c.text.resize(crc, "i8"), c.load("i8", data, index))
            remainder = c.load("i32", table, c.text.resize(byte, c.size, signed=False))
            c.store(c.apply("xor", c.apply("lshr", crc, 8), remainder), register)
        c.give(c.apply("xor", c.load("i32", register), -1))
