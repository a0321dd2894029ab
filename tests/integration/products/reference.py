"""Products by brute force: every term is materialized, and padded batches are run one element at a time."""

import torch
from torch.testing import assert_close

import commutant
from commutant_compiler.frontend.layer_groups import ProgramGroup
from commutant_compiler.ir.verify import verify_program


def build_model(layer, types, backend, group="S_n"):
    """Build a model of one `layer`. `types` lists the (axes, channels) of each operand."""
    inputs = {
        f"x{index}": {"axes": list(axes), "channels": width} for index, (axes, width) in enumerate(types)
    }
    spec = {"group": group, "inputs": inputs, "layers": [{**layer, "from": list(inputs)}]}
    torch.manual_seed(0)
    model = commutant.compile(spec, backend)
    for step in (step for step in model.graph.steps if isinstance(step, ProgramGroup)):
        verify_program(step.program(frozenset(model.graph.group.axes)))
    return model.double()


def aligned(x, term, letters):
    """Return `x` as [batch, *letters, channels], with size 1 along the letters that are not in `term`."""
    present_letters = "".join(letter for letter in letters if letter in term)
    x = torch.einsum(f"B{term}C->B{present_letters}C", x)
    return x[(slice(None), *(slice(None) if letter in present_letters else None for letter in letters))]


def _parse_equation(equation):
    left, output = equation.split("->")
    terms = left.split(",")
    return terms, output, "".join(dict.fromkeys(output + "".join(terms)))


def compute_contraction(equation, operands, reduce="sum", combine="product", heads=1, per="channel"):
    terms, output, letters = _parse_equation(equation)
    width = max(x.shape[-1] for x in operands)
    expanded = [x.repeat_interleave(width // x.shape[-1], -1) for x in operands]
    joint, *others = (aligned(x, term, letters) for x, term in zip(expanded, terms, strict=True))
    for other in others:
        joint = joint * other if combine == "product" else joint + other
    if per == "head":
        joint = joint.unflatten(-1, (heads, width // heads)).sum(-1)
    joint = joint.unsqueeze(-2).flatten(1 + len(output), -2)
    if joint.shape[-2] == 0:
        return joint.sum(-2)
    return {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}[reduce](joint, -2)


def compute_attention(equation, operands, heads):
    terms, output, letters = _parse_equation(equation)
    query, key, *values = (
        aligned(x, term, letters).unflatten(-1, (heads, x.shape[-1] // heads))
        for x, term in zip(operands, terms, strict=True)
    )
    scores = (query * key).sum(-1, keepdim=True) / query.shape[-1] ** 0.5
    weighted = scores.flatten(1 + len(output), -3).softmax(-3).view(scores.shape)
    for value in values:
        weighted = weighted * value
    return weighted.flatten(1 + len(output), -3).sum(-3).flatten(-2)


def generate_operands(types, batch, extents, integers=False, dtype=torch.float64):
    """Generate random operands. With `integers`, round them so that ties occur."""
    generator = torch.Generator().manual_seed(1)
    shapes = [(batch, *(extents[axis] for axis in axes), width) for axes, width in types]
    samples = [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]
    return [sample.round() if integers else sample for sample in samples]


def _compute_output_and_gradients(function, operands, grad_output=None):
    leaves = [x.detach().requires_grad_() for x in operands]
    y = function(*leaves)
    if grad_output is None:
        grad_output = torch.randn(y.shape, generator=torch.Generator().manual_seed(2), dtype=y.dtype)
    return grad_output, [y, *torch.autograd.grad(y, leaves, grad_output, materialize_grads=True)]


def assert_matches_reference(model, reference, operands, sizes=None, **tolerances):
    """Compare values and gradients. If `sizes` gives the lengths of axis `n`, fill the padding with NaN."""
    if sizes is None:
        grad_output, actual = _compute_output_and_gradients(model, operands)
        assert_close(actual, _compute_output_and_gradients(reference, operands, grad_output)[1], **tolerances)
        return

    def slice_valid(x, element):
        return x[(slice(element, element + 1), *[slice(sizes[element])] * (x.dim() - 2))]

    padded = [torch.full_like(x, torch.nan) for x in operands]
    for element in range(len(sizes)):
        for filled, x in zip(padded, operands, strict=True):
            slice_valid(filled, element).copy_(slice_valid(x, element))
    grad_output, actual = _compute_output_and_gradients(
        lambda *xs: model(*xs, sizes={"n": torch.tensor(sizes)}), padded
    )
    expected = [torch.zeros_like(result) for result in actual]
    for element in range(len(sizes)):
        _, element_results = _compute_output_and_gradients(
            reference, [slice_valid(x, element) for x in operands], slice_valid(grad_output, element)
        )
        for batch_result, element_result in zip(expected, element_results, strict=True):
            slice_valid(batch_result, element).copy_(element_result)
    assert_close(actual, expected, **tolerances)
