"""Builds each training kernel of the specs in `sys.argv` for sm_90, and prints its register spills."""

import json
import os
import sys

from benchmarks.offline import NUMERICS, build_kernel, build_scan, read_resources
from commutant_compiler.codegen.triton.calls import GeneratedKernels
from commutant_compiler.frontend.build import build_graph
from commutant_compiler.frontend.layer_groups import ProgramGroup
from commutant_compiler.ir.autodiff import differentiate_program
from commutant_compiler.ir.scans import get_scan_layout, match_single_scan
from commutant_compiler.passes.partition import has_extern_call, partition_program

if __name__ == "__main__":
    os.environ.pop("TRITON_INTERPRET", None)
    graphs = [build_graph(json.loads(spec) if spec.startswith("{") else spec) for spec in sys.argv[1:]]
    steps = [step for graph in graphs for step in graph.steps if isinstance(step, ProgramGroup)]
    programs = dict.fromkeys(
        stage for step in steps for stage in partition_program(step.program(training=True))
    )
    for program in (program for program in programs if not has_extern_call(program)):
        split = differentiate_program(program, (True,) * len(program.inputs))
        if match_single_scan(program):
            for scan in filter(None, map(match_single_scan, (split.forward, split.backward))):
                for name, compiled in build_scan(get_scan_layout(scan), "sm_90").items():
                    print(name, read_resources(compiled).spilled_bytes, flush=True)
            continue
        for kernels in map(GeneratedKernels, (split.forward, split.backward)):
            numerics = NUMERICS["float32"]
            for kernel in kernels.printed(numerics, kernels.uniform(numerics, "large")):
                print(kernel.name, read_resources(build_kernel(kernel, "sm_90")).spilled_bytes, flush=True)
