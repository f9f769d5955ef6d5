"""Telling files, as they were exported, from what users and devices have made of them."""

import re
import zlib

_WORDS = "Exporting again replaces this file unless it has been edited. Checksum"


def stamped(file: str, text: str) -> str:
    """`text` with a last line that holds its checksum, as a comment in the language of `file`."""
    stamp = f"{_WORDS} {zlib.crc32(text.encode()):08x}"
    is_build_file = file in ("Makefile", "CMakeLists.txt")
    return f"{text}# {stamp}\n" if is_build_file else f"{text}/* {stamp} */\n"


def state_stamp(state: bytes | bytearray) -> str:
    """The sentence by which a library's header knows the state file that was exported with it."""
    return f"The state file as exported has the checksum {zlib.crc32(state):08x}."


def is_as_stamped(data: bytes | bytearray) -> bool:
    start = data.rfind(b"\n", 0, -1) + 1
    found = re.fullmatch(rf"\S+ {_WORDS} ([0-9a-f]{{8}})( \*/)?\n".encode(), data[start:])
    return found is not None and int(found[1], 16) == zlib.crc32(data[:start])
