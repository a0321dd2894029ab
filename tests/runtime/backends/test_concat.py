"""Offset subscripts: `concat` and its derivatives on each backend."""

import torch
from torch.testing import assert_close

from commutant.execution.dispatch import run_operator
from commutant.jit.operators import get_operator
from commutant_compiler.ir.autodiff import build_gradient_program
from commutant_compiler.ir.verify import verify_program
from commutant_compiler.spec.limits import MAX_JOINED
from tests.reference import oracle
from tests.runtime.backends.assertions import assert_same_derivatives, build_model

INPUTS = {
    "pairs": {"order": 2, "channels": 3},
    "nodes": {"order": 1, "channels": 70},
    "graph": {"order": 0, "channels": 1},
}
CONCAT = {"concat": {"with": ["nodes", "graph", "pairs"], "onto": 1}, "from": "pairs"}


def test_broadcasting_padding_and_fused_layers(backend, device):
    model = build_model(backend, device, INPUTS, [CONCAT, "tanh", {"scale": 0.5}])
    assert len(model.graph.steps) == 1
    shapes = [(2, 3, 3, 3), (2, 3, 70), (2, 1)]
    leaves = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    pairs, nodes, graph = leaves
    sizes = torch.tensor([3, 2], device=device)
    is_valid = (torch.arange(3, device=device) < sizes[:, None])[..., None]
    parts = [pairs, nodes[:, None], graph[:, None, None], pairs]
    (scale,) = model.parameters()
    expected = torch.cat([part.expand(2, 3, 3, -1) for part in parts], -1).tanh() * scale
    expected = expected * (is_valid[:, None] & is_valid[:, :, None])
    actual = model(pairs, torch.where(is_valid, nodes, torch.nan), graph, sizes={"n": sizes})
    assert_same_derivatives(actual, expected, [*leaves, scale])


def test_second_derivatives_with_equal_widths(backend, device):
    inputs = {name: {"order": 1, "channels": 1} for name in "xy"}
    model = build_model(backend, device, inputs, [{"concat": "y", "from": "x"}])
    leaves = [torch.randn(2, 5, 1, dtype=torch.float64, device=device, requires_grad=True) for _ in inputs]
    assert_same_derivatives(model(*leaves), torch.cat(leaves, -1), leaves, order=2)


def test_the_program_and_two_adjoints_match_the_oracle():
    model = build_model("torch", "cpu", INPUTS, [CONCAT])
    program, extents = model.graph.steps[0].program(), {"batch": 1, "n": 2}
    for _ in range(3):
        tensors = [torch.randn(operand.shape(extents), dtype=torch.float64) for operand in program.inputs]
        expected = oracle.evaluate(verify_program(program), tensors, extents)
        assert_close(
            run_operator(get_operator(program), tensors, extents, {}, "torch"),
            list(map(torch.from_numpy, expected)),
        )
        program = build_gradient_program(program, (True,) * len(program.inputs))


def test_the_number_of_operands_is_not_limited():
    model = build_model("torch", "cpu", {"x": {"order": 1, "channels": 2}}, [{"concat": ["x"] * MAX_JOINED}])
    x = torch.randn(1, 3, 2, dtype=torch.float64)
    assert model(x).equal(x.repeat(1, 1, MAX_JOINED + 1))
