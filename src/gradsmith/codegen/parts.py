"""Compiling a large module on several cores, as parts that are loaded together.

Kernels are never inlined, so each gives the same code in any part. What they share, such as a
micro-kernel or a constant, is copied into every part that needs it. The step is a part by itself,
for LLVM's quick register allocator: the usual one takes ten times as long over so many values. It
reaches the kernels through pointers, since objects may be loaded any distance apart.
"""

import itertools
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from gradsmith.codegen.objects import emit_object, emit_object_concurrently
from gradsmith.hosts import system
from gradsmith.target import Target

LEAST_LINES = 4000  # for each part: about 0.3 s of work, of which copies take a tenth
# With fewer, threads save about 0.2 s, and glibc keeps megabytes of the heap that each had.
_FEWEST_PARTS = 4
_MOST_PARTS = 8

_DEFINITION = re.compile(r"^define [^@]*(@[\w.]+).*?^}$|^(@[\w.]+) = [^\n]*", re.M | re.S)
_SYMBOL = re.compile(r"@[\w.]+")
_ARCHIVE = b"gsparts\0"  # no object file starts so
_LENGTH = struct.Struct("<Q")


def emit_parts(text: str, target: Target) -> bytes:
    """The code of a module, for `objects_in`."""
    if (worthwhile := text.count("\n") // LEAST_LINES) < _FEWEST_PARTS:
        return emit_object(text, target)
    count = min(len(system.allowed_cpus()), _MOST_PARTS, worthwhile)
    step, *kernels = split(text, count)
    with ThreadPoolExecutor(count) as threads:
        pending = [threads.submit(emit_object_concurrently, x, target, True) for x in kernels]
        objects = [emit_object_concurrently(step, target, False), *(x.result() for x in pending)]
    return _ARCHIVE + b"".join(_LENGTH.pack(len(each)) + each for each in objects)


def objects_in(code: bytes) -> Iterator[bytes]:
    if not code.startswith(_ARCHIVE):
        yield code
        return
    end = len(_ARCHIVE)
    while end < len(code):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(code, end)[0]
        yield code[start:end]


def split(text: str, count: int) -> list[str]:
    """A module of what `text` exports, then at most `count` of kernels, of about equal cost."""
    definitions = {found[1] or found[2]: found[0] for found in _DEFINITION.finditer(text)}
    common = _DEFINITION.sub("", text)  # the target, the intrinsics and the attributes
    uses = {
        name: [x for x in dict.fromkeys(_SYMBOL.findall(body)) if x in definitions and x != name]
        for name, body in definitions.items()
    }
    functions = [name for name, body in definitions.items() if body.startswith("define")]
    exported = [name for name in functions if not definitions[name].startswith("define internal")]
    steps = [*exported, *(x for name in exported for x in uses[name] if x in functions)]

    def cost(names: Iterable[str]) -> int:
        return sum(definitions[name].count("\n") for name in names)

    called = {x for name in steps for x in uses[name]} - {*steps, "@launch"}
    kernels = {name: _needed([name], uses) for name in functions if name in called}
    parts: list[set[str]] = [set(steps), *(set() for _ in range(count))]
    loads, moved = dict.fromkeys(range(1, count + 1), 0), {}
    for name in sorted(kernels, key=lambda name: -cost(kernels[name])):
        after = {n: load + cost(kernels[name] - parts[n]) for n, load in loads.items()}
        best = moved[name] = min(after, key=after.__getitem__)
        loads[best] = after[best]
        parts[best] |= kernels[name]
    parts[0] |= _needed({x for name in steps for x in uses[name]} - {*steps, *moved}, uses)

    def written(name: str) -> str:
        return _through_pointers(definitions[name], moved) if name in steps else definitions[name]

    texts = [[common, *(written(name) for name in definitions if name in part)] for part in parts]
    for name in moved:  # under a second name, since other parts may have copies
        texts[0] += (
            f"declare void {name}.far()",
            f"{name}.address = private constant ptr {name}.far",
        )
        texts[moved[name]].append(f"{name}.far = alias void (), ptr {name}")
    return ["\n".join(lines) for lines, part in zip(texts, parts, strict=True) if part]


def _needed(roots: Iterable[str], uses: Mapping[str, list[str]]) -> set[str]:
    found, pending = set(), list(roots)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += uses[name]
    return found


def _through_pointers(function: str, far: Mapping[str, int]) -> str:
    numbers = itertools.count()

    def indirect(line: re.Match[str]) -> str:
        loads: list[str] = []

        def pointer(symbol: re.Match[str]) -> str:
            if symbol[0] not in far:
                return symbol[0]
            name = f"%far{next(numbers)}"  # volatile, or LLVM would make the call direct again
            loads.append(f"{name} = load volatile ptr, ptr {symbol[0]}.address\n")
            return name

        rest = _SYMBOL.sub(pointer, line[0])
        return "".join(loads) + rest

    return re.sub(r"^[^@\n]*@[^\n]*", indirect, function, flags=re.M)
