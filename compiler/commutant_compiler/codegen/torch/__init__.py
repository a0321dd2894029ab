"""The reference backend's emitter: any device, any transform, and PyTorch's own autograd."""

from commutant_compiler.codegen.torch.module import (
    collect_constants,
    emit_function,
    emit_module,
    has_only_rank_operations,
)

__all__ = ["collect_constants", "emit_function", "emit_module", "has_only_rank_operations"]
