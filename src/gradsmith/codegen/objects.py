"""LLVM IR text to machine code."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from gradsmith.target import Target

_T = TypeVar("_T")

# Windows grows a stack one page at a time, so a function with a larger frame first calls this, with
# the frame's size in rax. A linker takes it from the C library, and loaded code brings its own.
_STACK_PROBE = """
.text
__chkstk:
  pushq %rax
  pushq %rcx
  leaq 24(%rsp), %rcx
1:
  subq $4096, %rcx
  testq %rcx, (%rcx)
  subq $4096, %rax
  ja 1b
  popq %rcx
  popq %rax
  retq
"""


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


def target_machine(target: Target, for_linker: bool = False, optimized: bool = True) -> Any:
    """Its objects suit LLVM's loader or else the system's linker, which differ only on Windows."""
    _initialize()
    is_elf = target.system == "windows" and not for_linker
    return llvm.Target.from_triple(target.triple + "-elf" * is_elf).create_target_machine(
        cpu=target.cpu,
        features=target.features,
        opt=2 if optimized else 0,
        reloc="pic" if target.hosted else "static",
        codemodel="default",
        abiname=target.abi,
    )


def _emit(
    text: str,
    target: Target,
    write: Callable[[Any, Any], _T],
    for_linker: bool,
    optimized: bool = True,
) -> _T:
    machine = target_machine(target, for_linker, optimized)
    # A context of its own, because LLVM frees types and constants only with their context.
    with llvm.create_context() as context, machine:
        layout = f'target datalayout = "{machine.target_data}"\n'
        if target.system == "windows" and not for_linker:
            text += "".join(f'\nmodule asm "{line}"' for line in _STACK_PROBE.splitlines())
        with llvm.parse_assembly(layout + text, context) as module:
            module.triple = machine.triple
            module.verify()
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            options = llvm.create_pipeline_tuning_options()
            with passes, options, llvm.create_pass_builder(machine, options) as builder:
                passes.run(module, builder)
            return write(machine, module)


def _object_without_lock(machine: Any, module: Any) -> bytes:
    """`machine.emit_object`, but outside the one lock under which llvmlite makes every call.

    LLVM lets threads work at once, each with a context and a target machine of its own.
    """
    emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory
    with ffi.OutputString() as error:
        if not (buffer := getattr(emit, "_cfn", emit)(machine, module, True, error)):
            raise RuntimeError(str(error))
    try:
        size = ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def emit_object(text: str, target: Target, for_linker: bool = False) -> bytes:
    return bytes(_emit(text, target, llvm.TargetMachine.emit_object, for_linker))


def emit_object_concurrently(text: str, target: Target, optimized: bool) -> bytes:
    """`emit_object`, which other threads need not wait for."""
    return _emit(text, target, _object_without_lock, for_linker=False, optimized=optimized)


def emit_assembly(text: str, target: Target) -> str:
    return str(_emit(text, target, llvm.TargetMachine.emit_assembly, for_linker=True))
