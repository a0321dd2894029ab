"""The pass pipeline, which transforms a program into a schedule of kernels."""

from __future__ import annotations

from dataclasses import dataclass

from commutant_compiler.ir.kernels import Schedule
from commutant_compiler.ir.nodes import Program
from commutant_compiler.passes.blocking import block_fused_reductions
from commutant_compiler.passes.contractions import order_contractions
from commutant_compiler.passes.fourier import apply_symmetric_fourier
from commutant_compiler.passes.fusion import fuse_statements
from commutant_compiler.passes.horizontal_fusion import hoist_sums, merge_passes
from commutant_compiler.passes.label_tables import tabulate_labels
from commutant_compiler.passes.packing import pack_weights
from commutant_compiler.passes.slicing import slice_stores
from commutant_compiler.passes.tables import group_rows


@dataclass(frozen=True)
class ScheduleOptions:
    """The optional passes that a backend enables."""

    minimize_launches: bool = False
    fourier: bool = False
    horizontal_fusion: bool = False
    packed_weights: bool = False
    blocks: bool = False
    label_tables: bool = False


def schedule_program(program: Program, options: ScheduleOptions) -> Schedule:
    kernels = fuse_statements(group_rows(order_contractions(program)), options.minimize_launches)
    if options.fourier:
        kernels = apply_symmetric_fourier(kernels)
    if options.horizontal_fusion:
        kernels = [part for kernel in kernels for part in hoist_sums(kernel)]
    if options.packed_weights:
        kernels = pack_weights(kernels)
    if options.blocks:
        kernels = block_fused_reductions(kernels)
    if options.horizontal_fusion:
        kernels = merge_passes(kernels)
    if options.label_tables:
        kernels = list(map(tabulate_labels, kernels))
    return Schedule(program.inputs, tuple(map(slice_stores, kernels)), program.outputs)
