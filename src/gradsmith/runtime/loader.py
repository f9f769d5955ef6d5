"""Loading object code into this process."""

import itertools
from collections.abc import Iterable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from gradsmith.codegen.objects import target_machine
from gradsmith.target import host_target

_serials = itertools.count()


@cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(target_machine(host_target()))


def load(code: bytes, symbols: Iterable[str]) -> Any:
    """A library whose `[symbol]` is an address. The code is unloaded when it is dropped."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    return builder.link(_linker(), f"library{next(_serials)}")
