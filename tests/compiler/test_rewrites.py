"""The structure of rewritten schedules. The backend tests check their values."""

import pytest

from commutant_compiler.codegen.numba import CPU_SCHEDULE_OPTIONS
from commutant_compiler.ir.algebra import add, mul, reduce_sum, scatter
from commutant_compiler.ir.autodiff import differentiate_program
from commutant_compiler.ir.nodes import BATCH, Dim, DimKind, Index, Operand, Program, Statement, Sum, Tensor
from commutant_compiler.ir.printing import format_expr
from commutant_compiler.ir.verify import InvalidProgramError, verify_program
from commutant_compiler.passes.contractions import order_contractions
from commutant_compiler.pipeline import ScheduleOptions, schedule_program
from tests.reference import oracle
from tests.runtime.backends.triton.programs import assert_agree, linear_step, random_operands

N = Dim(DimKind.DYNAMIC, name="n")


def differentiate_linear_step(order, after=()):
    return differentiate_program(
        linear_step("n" * order, "n" * order, (32, 32), after).program(), (True, True, True)
    )


def get_full_size_kernels(program, order, options=CPU_SCHEDULE_OPTIONS):
    return [
        kernel for kernel in schedule_program(program, options).kernels if len(kernel.domain) == 1 + order
    ]


@pytest.mark.parametrize(("order", "product_count"), [(2, 2), (3, 10)])
def test_the_fourier_rewrite_shares_few_products_among_all_permutations(order, product_count):
    (kernel,) = [
        kernel
        for kernel in get_full_size_kernels(differentiate_linear_step(order).forward, order)
        if kernel.ascending
    ]
    assert (
        len({node for store in kernel.stores for node in store.value.walk() if isinstance(node, Sum)})
        == product_count
    )


@pytest.mark.parametrize("order", [2, 3])
def test_each_direction_takes_one_pass_to_pool_and_one_to_mix(order):
    programs = differentiate_linear_step(order, after=["relu"])
    assert len(get_full_size_kernels(programs.forward, order)) == 2
    _, mixing = get_full_size_kernels(programs.backward, order)
    assert {tensor.name for tensor in mixing.writes} == {"grad_x", "grad_weight0_spectrum"}


def test_an_activation_and_a_residual_store_no_intermediate_tensor():
    program = linear_step("nn", "nn", (4, 4), ["gelu", {"add": {"with": "x"}}]).program()
    (kernel,) = get_full_size_kernels(program, 2, ScheduleOptions())
    assert kernel.writes == program.outputs[0].parts


def test_training_saves_only_the_pools():
    assert [
        operand.name
        for operand in differentiate_linear_step(2, ["relu"]).forward.outputs
        if operand.saved_for_backward
    ] == [
        "pool1",
        "pool0",
    ]


def test_a_chain_of_products_is_contracted_in_pairs_cheapest_first():
    wide, narrow = Dim(DimKind.CHANNEL, 9), Dim(DimKind.CHANNEL, 1)
    x, u, v = Tensor("x", (BATCH, wide)), Tensor("u", (wide, narrow)), Tensor("v", (narrow, wide))
    y = Tensor("y", x.dims)
    (b, c), d, e = y.indices, Index("d", wide), Index("e", narrow)
    value = reduce_sum([d, e], mul(x[b, d], u[d, e], v[e, c]))
    program = Program(tuple(map(Operand.of, (x, u, v))), (Statement(y, value),), (Operand.of(y),))
    ordered = verify_program(order_contractions(program))
    assert set(ordered.statements[0].value.reads) == {x, u}
    tensors = random_operands(program.inputs, {"batch": 2}, {})
    assert_agree(
        *(
            list(map(tensors[0].new_tensor, oracle.evaluate(p, tensors, {"batch": 2})))
            for p in (ordered, program)
        )
    )


def test_scattering_into_a_diagonal_is_a_select():
    matrix, vector = Tensor("matrix", (N, N)), Tensor("vector", (N,))
    (i,) = vector.indices
    assert format_expr(scatter(matrix[i, i], [i], vector[i])) == "(vector[i] if j=i)"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda x, i: x[Index("k", N)], "not bound"),
        (lambda x, i: Tensor("other", (N,))[i], "read before"),
        (lambda x, i: add(x[i, i], 1), "does not match"),
        (lambda x, i: Sum((i,), x[i]), "shadows"),
    ],
)
def test_the_verifier_describes_the_error(value, message):
    x, y = Tensor("x", (N,)), Tensor("y", (N,))
    with pytest.raises(InvalidProgramError, match=message):
        verify_program(Program((Operand.of(x),), (Statement(y, value(x, *y.indices)),), (Operand.of(y),)))
