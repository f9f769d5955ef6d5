"""Loading object code into this process, at any address.

Code reaches its constants by 32-bit offsets, so each object's sections share one reservation.
LLVM's default memory manager maps them one by one, and they can land gigabytes apart. What lies
outside the object is reached through pointers, since a direct call's range is limited too.
"""

from collections.abc import Iterable

import llvmlite.binding as llvm

from gradsmith.codegen.objects import target_machine
from gradsmith.codegen.parts import objects_in
from gradsmith.target import host_target


class Library:
    """`library[symbol]` is an address. The code is unloaded when this is dropped."""

    def __init__(self, code: bytes, symbols: Iterable[str]) -> None:
        with llvm.parse_assembly("") as empty:  # an engine can only be made around a module
            machine = target_machine(host_target())
            self._engine = llvm.create_mcjit_compiler(empty, machine, use_lmm=True)
            self._engine.remove_module(empty)
        for each in objects_in(code):
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(each))
        self._engine.finalize_object()
        self._addresses: dict[str, int] = {s: self._engine.get_function_address(s) for s in symbols}
        assert all(self._addresses.values()), self._addresses

    def __getitem__(self, symbol: str) -> int:
        return self._addresses[symbol]

    def detach(self) -> None:
        """Leave the code loaded for as long as the process lives."""
        self._engine.detach()


def load(code: bytes, symbols: Iterable[str]) -> Library:
    return Library(code, symbols)
