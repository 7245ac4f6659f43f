"""Turns LLVM IR into an object file."""

import functools

import llvmlite.binding as llvm

from evo.compiler.target import Target


def assemble(module_text: str, target: Target) -> bytes:
    """Return an ELF object. Kernels are already vectorised, so only LLVM's back end runs."""
    module = llvm.parse_assembly(module_text, llvm.create_context())
    module.triple = target.triple
    module.verify()
    return bytes(_machine(target).emit_object(module))


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )
