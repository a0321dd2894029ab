"""Compiles LLVM IR to an object file for this CPU.

LLVM has one lock in a process, so parallel builds run this file as a script. It imports only llvmlite.
"""

from __future__ import annotations

import pickle
import sys
from functools import cache
from typing import Any

import llvmlite.binding as llvm

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
TARGET = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def create_target_machine() -> Any:
    triple, cpu, features = TARGET
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=3, jit=True)


_get_target_machine = cache(create_target_machine)


def compile_object(llvm_ir: str) -> bytes:
    machine, module = _get_target_machine(), llvm.parse_assembly(llvm_ir)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False
    options.loop_unrolling = False  # the source is unrolled already, and this would triple the build time
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


if __name__ == "__main__":
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        pickle.dump(compile_object(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.buffer.flush()
