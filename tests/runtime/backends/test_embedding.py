"""Indirect subscripts: `embedding` and its derivatives on each backend."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from commutant.execution.dispatch import run_operator
from commutant.jit.operators import get_operator
from commutant_compiler.ir.autodiff import build_gradient_program, differentiate_program
from commutant_compiler.ir.verify import verify_program
from commutant_compiler.passes.label_tables import MAX_ONE_HOT_CATEGORIES
from tests.reference import oracle
from tests.runtime.backends.assertions import assert_same_derivatives, build_model

CATEGORY_COUNTS = pytest.mark.parametrize("category_count", [5, MAX_ONE_HOT_CATEGORIES + 1])


@CATEGORY_COUNTS
def test_padding_may_hold_any_label(backend, device, category_count):
    inputs = {"x": {"axes": ["n"], "categories": category_count}}
    model = build_model(backend, device, inputs, [{"embedding": 3}])
    sizes = torch.tensor([19, 0, 4], device=device)
    is_valid = torch.arange(19, device=device) < sizes[:, None]
    labels = torch.randint(category_count - 4, category_count, (3, 19), device=device)
    weight = model.embedding_0.weight
    expected = functional.embedding(labels, weight) * is_valid[..., None]
    actual = model(torch.where(is_valid, labels, -(2**40)), sizes={"n": sizes})
    assert_same_derivatives(actual, expected, [weight], order=2)


@pytest.mark.parametrize("axes", [[], ["n", "n"], ["n", "p"]], ids=str)
def test_labels_on_any_axes_with_a_fused_activation(backend, device, axes):
    inputs = {"x": {"axes": axes, "categories": 4}}
    model = build_model(
        backend, device, inputs, [{"embedding": 1}, "tanh"], {"n": "symmetric", "p": {"cyclic": 3}}
    )
    labels = torch.randint(4, (2, *({"n": 17, "p": 3}[axis] for axis in axes)), device=device)
    weight = model.embedding_0.weight
    assert len(model.graph.steps) == 1
    assert_same_derivatives(
        model(labels.to(torch.uint8)), functional.embedding(labels, weight).tanh(), [weight]
    )


@CATEGORY_COUNTS
def test_kernels_clamp_labels_that_are_out_of_range(backend, device, category_count):
    inputs = {"x": {"axes": ["n"], "categories": category_count}}
    model = build_model(backend, device, inputs, [{"embedding": 3}])
    (step,) = model.graph.steps
    labels = torch.tensor([[-1, category_count, 2**62, -(2**63), 2**32 + 1, 1]], device=device)
    extents, sizes = {"batch": 1, "n": 6}, {step.label_inputs[0]: labels}
    weight, clamped = model.embedding_0.weight, labels.clamp(0, category_count - 1)
    (actual,) = run_operator(get_operator(step.program()), [weight], extents, sizes, backend)
    assert_same_derivatives(actual, functional.embedding(clamped, weight), [weight])


def test_the_adjoint_matches_the_oracle():
    model = build_model("torch", "cpu", {"x": {"axes": ["n"], "categories": 3}}, [{"embedding": 2}])
    (step,) = model.graph.steps
    program = verify_program(build_gradient_program(step.program(frozenset("n")), (True,)))
    extents = {"batch": 2, "n": 3}
    sizes = {"n": torch.tensor([3, 1]), step.label_inputs[0]: torch.tensor([[2, 0, 2], [1, 9, -9]])}
    tensors = [torch.randn(operand.shape(extents), dtype=torch.float64) for operand in program.inputs]
    (expected,) = oracle.evaluate(program, tensors, extents, sizes)
    assert_close(
        run_operator(get_operator(program), tensors, extents, sizes, "torch")[0], torch.from_numpy(expected)
    )


@pytest.mark.parametrize(
    ("category_count", "aggregate", "order"),
    [(5, "sum", 2), (5, "max", 1), (MAX_ONE_HOT_CATEGORIES + 1, "sum", 1)],
)
def test_propagate_reads_the_table_and_stores_nothing_per_edge(
    backend, device, category_count, aggregate, order
):
    inputs = {
        "x": {"axes": ["n"], "channels": 3},
        "edges": {"axes": ["n", "n"], "sparse": True, "categories": category_count},
    }
    options = {"with": "bonds", "message": "add", "activation": "tanh", "aggregate": aggregate}
    layers = [{"embedding": 3, "from": "edges", "name": "bonds"}, {"propagate": options, "from": "x"}]
    model = build_model(backend, device, inputs, layers)
    (step,) = model.graph.steps
    split = differentiate_program(verify_program(step.program()), (True, True))
    statements = (*split.forward.statements, *verify_program(split.backward).statements)
    assert not any(dim.name == "edges" for statement in statements for dim in statement.tensor.dims)

    x = torch.randn(6, 3, dtype=torch.float64, device=device, requires_grad=True)
    edge_index, labels = torch.randint(6, (2, 20), device=device), torch.randint(5, (20,), device=device)
    (weight,) = model.parameters()
    messages, targets = (x[edge_index[0]] + weight[labels]).tanh(), edge_index[1, :, None].expand(-1, 3)
    reduction = {"sum": "sum", "max": "amax"}[aggregate]
    expected = torch.zeros_like(x).scatter_reduce(0, targets, messages, reduction, include_self=False)
    assert_same_derivatives(model(x, edge_index, labels), expected, [x, weight], order)
