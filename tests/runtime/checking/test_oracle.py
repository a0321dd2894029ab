"""The two references agree with each other, and with formulas written out in full."""

import pytest
import torch

from commutant_compiler.basis.linear import build_linear_basis
from commutant_compiler.basis.partitions import Partition, build_partition_basis
from commutant_compiler.lowering.builder import Builder
from commutant_compiler.lowering.linear import lower_linear
from commutant_compiler.types.groups import Group, Symmetric, Within
from commutant_compiler.types.tensors import TensorType
from tests.reference import oracle

GROUP = Group((("n", Symmetric()), ("m", Within("n")), ("r", Symmetric())))
EXTENTS = {"batch": 2, "n": 3, "m": 2, "r": 2}
SIZES = {"n": torch.tensor([3, 2]), "m": torch.tensor([[2, 0, 1], [1, 2, 0]]), "r": torch.tensor([1, 2])}


def test_a_mean_over_sets_within_sets_is_a_mean_of_means():
    x = torch.tensor([[1.0, 3.0], [torch.nan, torch.nan], [7.0, torch.nan]])[None, ..., None]
    sizes = {"m": torch.tensor([[2, 0, 1]])}
    y = oracle.linear(GROUP, "nm", "", x, torch.ones(1, 1, 1), torch.tensor([[10.0]]), "mean", sizes)
    assert y.item() == pytest.approx((2 + 0 + 7) / 3 + 10)


def test_one_partition_is_the_transpose():
    basis = list(build_partition_basis(GROUP, ("n", "n"), ("n", "n")))
    weight = torch.tensor([float(partition == Partition((0, 1), (1, 0))) for partition in basis])
    x = torch.arange(9.0).reshape(1, 3, 3, 1)
    y = oracle.linear(GROUP, "nn", "nn", x, weight[:, None, None], None, "sum")
    assert torch.equal(y, x.transpose(1, 2).double())


@pytest.mark.parametrize("reduce", ["mean", "sum"])
@pytest.mark.parametrize(("source", "target"), [("nn", "nn"), ("nr", "nnr"), ("nm", "nmm"), ("nmnm", "nm")])
def test_the_interpreted_program_is_the_layer(source, target, reduce):
    basis = build_linear_basis(GROUP, tuple(source), tuple(target))
    builder = Builder(GROUP, frozenset(SIZES))
    x = builder.input("x", builder.dims(TensorType(tuple(source), 2)))
    program = builder.finish(lower_linear(builder, x, basis, 3, reduce, bias=True))
    generator = torch.Generator().manual_seed(0)
    arrays = [torch.randn(operand.shape(EXTENTS), generator=generator) for operand in program.inputs]
    (y,) = oracle.evaluate(program, arrays, EXTENTS, SIZES)
    expected = oracle.linear(GROUP, source, target, *arrays, reduce, SIZES)
    torch.testing.assert_close(torch.from_numpy(y), expected)
