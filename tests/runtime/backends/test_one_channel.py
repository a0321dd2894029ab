"""With one channel, Numba's vectors hold consecutive rows."""

import pytest
import torch

from commutant.execution.dispatch import run_operator
from commutant.jit.operators import get_operator
from commutant_compiler.codegen.numba import emit_module
from commutant_compiler.ir.algebra import mul, reduce_max, reduce_sum, where
from commutant_compiler.ir.autodiff import build_gradient_program
from commutant_compiler.ir.nodes import BATCH, Dim, DimKind, Index, IndexTable, InTable
from commutant_compiler.lowering.builder import Builder, create_channel_dim
from commutant_compiler.schedule.cpu.lanes import ROW_WIDTH
from commutant_compiler.types.groups import Group, Symmetric
from tests.reference import oracle
from tests.runtime.backends.triton.programs import assert_agree, linear_step, random_operands

LENGTH = 2 * ROW_WIDTH + 5
VIEWS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "broadcast": lambda x: x[:, :, :1].expand_as(x),
}


def build_propagation(reduce):
    node, edge, feature = (Dim(DimKind.DYNAMIC, name=name) for name in "nef")
    builder = Builder(Group((("n", Symmetric()), ("f", Symmetric()))))
    x = builder.input("x", (BATCH, node, feature, create_channel_dim(1)))
    weight = builder.input("weight", (BATCH, edge, create_channel_dim(1)))
    y = builder.tensor("y", x.dims)
    (b, i, f, c), e, k = y.indices, Index("e", edge), Index("k", node)
    rows = [InTable(IndexTable("edges", (edge, node, node)), (e, k, i))]
    return builder.finish(builder.define(y, reduce([e, k], where(rows, mul(x[b, k, f, c], weight[b, e, 0])))))


def assert_matches_the_oracle(program, extents, sizes, view):
    first, *others = random_operands(program.inputs, extents, sizes)
    tensors = [VIEWS[view](first), *others]
    results = run_operator(get_operator(program), tensors, extents, sizes, "numba")
    assert_agree(results, oracle.evaluate(program, tensors, extents, sizes))


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("reduce", [reduce_sum, pytest.param(reduce_max, marks=pytest.mark.long)])
def test_messages_and_their_gradients_match_the_oracle(reduce, view):
    forward = build_propagation(reduce)
    assert f", {ROW_WIDTH}):" in emit_module(forward)
    # A repeated edge, a loop, and a last node with no edges.
    sizes = {"edges": torch.tensor([[0, 1, 2, 3], [1, 1, 0, 0], [0, 0, 1, 0]])}
    for program in (forward, build_gradient_program(forward, (True, True))):
        for features in (ROW_WIDTH - 1, ROW_WIDTH, LENGTH):
            assert_matches_the_oracle(program, {"batch": 2, "n": 3, "e": 4, "f": features}, sizes, view)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("axes", ["nr", *(pytest.param(a, marks=pytest.mark.long) for a in ("nn", "nm"))])
def test_a_padded_linear_layer_matches_the_oracle(axes, view):
    program = linear_step(axes, axes, (1, 1), after=["tanh"]).program(frozenset(axes[1]))
    extents = {"batch": 2, "n": 3, axes[1]: LENGTH}
    lengths = [[LENGTH, 0, ROW_WIDTH], [1, LENGTH - 1, 20]] if axes == "nm" else [LENGTH, ROW_WIDTH + 1]
    assert_matches_the_oracle(program, extents, {axes[1]: torch.tensor(lengths)}, view)
