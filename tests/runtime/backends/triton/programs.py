"""Programs and inputs for the Triton tests, which run on a GPU or else in the interpreter."""

import torch

from commutant_compiler.frontend.build import build_graph
from commutant_compiler.ir.nodes import BATCH_INDEX

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
GROUP = {"n": "symmetric", "r": "symmetric", "m": {"within": "n"}}
TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 5e-2}


def build_fusion_group(layers, axes, channels, group=GROUP):
    """Return the only fusion group of a model with `layers`."""

    spec = {"group": group, "inputs": {"x": {"axes": list(axes), "channels": channels}}, "layers": layers}
    (step,) = build_graph(spec).steps
    return step


def linear_step(in_axes, out_axes, channels, after=(), group=GROUP, **options):
    layer = {"linear": {"axes": list(out_axes), "channels": channels[1], **options}}
    return build_fusion_group([layer, *after], in_axes, channels[0], group)


def compute_valid_mask(tensor, extents, sizes):
    """Return a mask that is True where the IR tensor `tensor` is not padding."""
    shape = tensor.shape(extents)
    grids = dict(zip(tensor.indices, torch.meshgrid(*map(torch.arange, shape), indexing="ij"), strict=True))
    valid_mask = torch.ones(shape, dtype=torch.bool)
    for index, grid in grids.items():
        if BATCH_INDEX in index.bounded_by:
            valid_mask &= grid < sizes[index.dim.name][tuple(grids[owner] for owner in index.bounded_by)]
    return valid_mask


def random_operands(operands, extents, sizes, dtype=torch.float64, seed=0):
    """Return a random CPU tensor for each of `operands`, with NaN in the padding."""
    generator = torch.Generator().manual_seed(seed)
    tensors = []
    for operand in operands:
        values = torch.randn(operand.shape(extents), generator=generator, dtype=torch.float64)
        if operand.trailing is None and values.dim():
            values[~compute_valid_mask(operand.parts[0], extents, sizes)] = torch.nan
        tensors.append(values.to(dtype))
    return tensors


def move_to_device(tensors):
    if isinstance(tensors, dict):
        return {name: tensor.to(DEVICE) for name, tensor in tensors.items()}
    return [tensor.to(DEVICE) for tensor in tensors]


def assert_agree(results, references, dtype=torch.float64):
    assert len(results) == len(references)
    for result, reference in zip(results, references, strict=True):
        reference = torch.as_tensor(reference).detach().cpu().double()
        scale = reference.abs().max().item() if reference.numel() else 0
        tolerance = TOLERANCES[dtype] * max(scale, 1e-3)
        torch.testing.assert_close(result.detach().cpu().double(), reference, rtol=0, atol=tolerance)
