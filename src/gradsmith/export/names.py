"""Users' names, which may be any text, as C identifiers, strings and comments."""

import re
from collections.abc import Iterable

from gradsmith.errors import InvalidValueError

# Keywords of C and C++, and the lower-case macros and types of common compilers and headers.
_RESERVED = """
alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class co_await
co_return co_yield compl complex concept const const_cast consteval constexpr constinit continue
decltype default delete do double dynamic_cast else enum errno explicit export extern false float
for friend goto i386 if imaginary inline int linux long mutable namespace new noexcept noreturn not
not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires
restrict return short signed sizeof static static_assert static_cast stderr stdin stdout struct
switch template this thread_local throw true try typedef typeid typename typeof typeof_unqual union
unix unsigned using virtual void volatile while xor xor_eq
"""
_LONGEST = 48  # with suffixes, within the 63 characters that C99 promises to tell apart


def check_library_name(name: str) -> None:
    """The name starts identifiers and names files, so it is taken as it is or not at all."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise InvalidValueError(
            f"a library cannot be named {name!r:.80}",
            hint="use a letter, then up to 63 letters, digits and underscores",
        )
    if name.lower() in ("example", "startup"):
        raise InvalidValueError(f"the name {name} is taken by a file of the library's example")


def identifiers(hints: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """A distinct identifier for each hint, which is also free with `_bytes` after it.

    They are in lower case, which keeps them clear of macros.
    """
    used, names = {*_RESERVED.split(), *taken}, []
    for hint in hints:
        stem = re.sub("[^a-z0-9]+", "_", hint.lower()[:_LONGEST]).strip("_")
        stem = stem if stem[:1].isalpha() else f"v{stem}"
        name, repeats = stem, 0
        while {name, f"{name}_bytes"} & used or name.endswith("_t"):
            repeats += 1
            name = f"{stem}_{repeats}"
        used |= {name, f"{name}_bytes"}
        names.append(name)
    return names


def c_strings(names: Iterable[str]) -> tuple[bytes, dict[str, tuple[int, int]]]:
    """The names end to end, and the start and the length of each, with its final zero."""
    text, spans = bytearray(), {}
    for name in dict.fromkeys(names):
        spelled = name.encode(errors="surrogatepass") + b"\0"
        spans[name] = len(text), len(spelled)
        text += spelled
    return bytes(text), spans


def quoted(text: str) -> str:
    """`text` as a C string literal that can also stand in a comment."""
    safe = re.compile(rb"[A-Za-z0-9_.,:;+=#@()\[\]<> -]")
    data = [bytes([byte]) for byte in text.encode(errors="surrogatepass")]
    # With every `*` and `?` escaped, no comment can open or close, and there are no trigraphs.
    spelled = (c.decode() if safe.match(c) or c == b"/" else f"\\{ord(c):03o}" for c in data)
    return f'"{"".join(spelled)}"'
