"""The library's object code: the kernels of every call, and the C interface around them."""

import struct
import zlib
from collections.abc import Sequence
from importlib.resources import files
from string import Template

from gradsmith.codegen.abi import MOST_WORKERS
from gradsmith.codegen.functions import ModuleText
from gradsmith.codegen.objects import emit_object
from gradsmith.errors import InvalidValueError
from gradsmith.export import state_file
from gradsmith.export.calls import CallWriter, scratch_function
from gradsmith.export.model import Model, PublicCall
from gradsmith.export.status import Status
from gradsmith.ir.dtypes import itemsize
from gradsmith.lower.memory.state import Placement
from gradsmith.lower.tensors import ALIGNMENT
from gradsmith.target import Target

# zlib inverts its register on the way in and out, and these are the bare remainders.
_CRC_TABLE = struct.pack(
    "<256I", *(zlib.crc32(bytes([byte]), 0xFFFFFFFF) ^ 0xFFFFFFFF for byte in range(256))
)


def object_code(model: Model, calls: Sequence[PublicCall], target: Target, name: str) -> bytes:
    module = ModuleText(target)
    culprits: list[str] = []
    writers = [CallWriter(module, call, model.train.symbols, culprits) for call in calls]
    for writer in writers:
        writer.write(name)
    module.definitions += [scratch_function(writers), _shared_part(model, module, name, culprits)]
    return emit_object(str(module), target)


def _shared_part(model: Model, module: ModuleText, name: str, culprits: Sequence[str]) -> str:
    size, placements = f"i{module.target.pointer_bits}", model.memory.layout.slots
    order = [*model.state.order, *(slot for slot in placements if placements[slot].frozen)]
    numbers = {slot: number for number, slot in enumerate(order)}
    slots: list[tuple[int, ...]] = []
    axes: list[tuple[int, ...]] = []
    for placed in map(placements.__getitem__, order):
        run, outer = _runs(placed)
        slots.append((placed.offset, int(placed.type.nbytes), run, len(axes), len(outer)))
        axes += outer

    named = {slot: slot for slot in (*model.changing_weights, *model.weights)}
    named |= {alias: slot for slot, aliases in model.weights.items() for alias in aliases}
    names, text = [], bytearray()
    for each, slot in named.items():
        if "\0" in each:
            raise InvalidValueError(f"the name of the weight {each!r} cannot be a C string")
        names.append((len(text), numbers[slot]))
        text += each.encode(errors="surrogatepass") + b"\0"
    names.append((len(text), 0))  # where the last one ends
    starts = {each: start for each, (start, _) in zip(named, names, strict=False)}
    for each in culprits:
        if each not in starts:
            starts[each] = len(text)
            text += each.encode(errors="surrogatepass") + b"\0"

    def table(symbol: str, type_: str, rows: Sequence[tuple[int, ...]]) -> str:
        spelled = (", ".join(f"{size} {value}" for value in row) for row in rows)
        items = ", ".join(f"{type_} {{{row}}}" for row in spelled)
        return f"{symbol} = private constant [{len(rows)} x {type_}] [{items}]"

    header, former_header = map(state_file.header, (model.state, model.former))
    former = {} if former_header == header else dict(sorted(model.former.arrays.items()))
    former_rows = [(numbers[n], 0) if n in numbers else (-1, a.nbytes) for n, a in former.items()]
    tables = [
        table("@slots", "%Slot", slots),
        table("@axes", "%Pair", axes),
        table("@names", "%Pair", names),
        table("@culprits", "%Start", [(starts[each],) for each in culprits]),
        table("@former", "%Pair", former_rows),
    ]
    return Template(files(__package__).joinpath("library.ll").read_text()).substitute(
        {status.name: status.value for status in Status},
        name=name,
        size=size,
        alignment=ALIGNMENT,
        most_workers=MOST_WORKERS,
        tables="\n".join(tables),
        name_text=module.add_constant(bytes(text)),
        name_count=len(named),
        culprit_count=len(culprits),
        listed_count=len(model.changing_weights),
        saved_count=len(model.state.arrays),
        lr_slot=numbers[model.lr],
        header=module.add_constant(header),
        header_bytes=len(header),
        file_bytes=model.file_bytes,
        former_header=module.add_constant(former_header if former else b"\0"),
        former_header_bytes=len(former_header),
        former_count=len(former),
        former_file_bytes=len(former_header) + sum(a.nbytes for a in former.values())
        if former
        else 0,
        crc_table=module.add_constant(_CRC_TABLE),
        state_bytes=model.state_bytes,
        frozen_bytes=model.frozen_bytes,
        frozen_checksum=zlib.crc32(model.frozen_block),
        tag=int.from_bytes(model.tag, "little", signed=True),
        tag_offset=model.tag_offset,
    )


def _runs(placed: Placement) -> tuple[int, list[tuple[int, int]]]:
    """The bytes that are contiguous in both layouts, and the size and stride of the other axes."""
    if placed.type.size == 0:
        return 0, []
    item = run = itemsize(placed.type.dtype)
    pairs = zip(placed.type.shape, placed.strides, strict=True)
    axes = [(int(size), stride * item) for size, stride in pairs if size != 1]
    while axes and axes[-1][1] == run:
        run *= axes.pop()[0]
    return run, axes
