"""LLVM IR text to machine code."""

from functools import cache
from typing import Any

import llvmlite.binding as llvm

from gradsmith.target import Target


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


def target_machine(target: Target) -> Any:
    _initialize()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu,
        features=target.features,
        opt=2,
        reloc="pic" if target.hosted else "static",
        codemodel="default",
        abiname=target.abi,
    )


def _emit(text: str, target: Target, assembly: bool) -> Any:
    # A context of its own, because LLVM frees types and constants only with their context.
    with llvm.create_context() as context, target_machine(target) as machine:
        layout = f'target datalayout = "{machine.target_data}"\n'
        with llvm.parse_assembly(layout + text, context) as module:
            module.verify()
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            options = llvm.create_pipeline_tuning_options()
            with passes, options, llvm.create_pass_builder(machine, options) as builder:
                passes.run(module, builder)
            return machine.emit_assembly(module) if assembly else machine.emit_object(module)


def emit_object(text: str, target: Target) -> bytes:
    return bytes(_emit(text, target, assembly=False))


def emit_assembly(text: str, target: Target) -> str:
    return str(_emit(text, target, assembly=True))
