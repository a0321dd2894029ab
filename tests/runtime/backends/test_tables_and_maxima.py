"""Reductions over run-time index tables, and maxima, on every backend."""

import pytest
import torch

from commutant import backends
from commutant.execution.dispatch import run_operator
from commutant.jit.operators import get_operator
from commutant_compiler.ir.algebra import add, call, mul, reduce_max, reduce_sum, scatter, subtract, where
from commutant_compiler.ir.autodiff import build_gradient_program
from commutant_compiler.ir.nodes import BATCH, Dim, DimKind, Index, IndexTable, InTable
from commutant_compiler.ir.verify import verify_program
from commutant_compiler.lowering.builder import Builder, create_channel_dim
from commutant_compiler.types.groups import Group, Symmetric
from tests.reference import oracle
from tests.runtime.backends.triton.programs import DEVICE, assert_agree, move_to_device, random_operands

BACKENDS = pytest.mark.parametrize("backend", backends.list_available_backends(DEVICE))
GROUP = Group((("n", Symmetric()),))
NODE, EDGE, RELATION = (Dim(DimKind.DYNAMIC, name=name) for name in ("n", "e", "r"))
CHANNEL = create_channel_dim(3)
EDGES = IndexTable("edges", (EDGE, NODE, NODE, RELATION))
# A repeated edge, a loop, and a last node with no edges.
ROWS = torch.tensor([[0, 1, 2, 3, 4], [1, 0, 1, 2, 1], [0, 1, 0, 2, 2], [1, 0, 1, 1, 0]])
EXTENTS = {"batch": 2, "n": 4, "e": 5, "r": 2}
e, j, k = Index("e", EDGE), Index("j", NODE), Index("k", RELATION)


def build_propagation(reduce, message):
    builder = Builder(GROUP)
    x, relation = builder.input("x", (BATCH, NODE, CHANNEL)), builder.input("relation", (RELATION, CHANNEL))
    y = builder.tensor("y", x.dims)
    b, i, c = y.indices
    value = reduce([e, j, k], where([InTable(EDGES, (e, i, j, k))], message(x[b, j, c], relation[k, c])))
    return builder.finish(builder.define(y, value))


def build_edge_softmax():
    builder = Builder(GROUP)
    score = builder.input("score", (BATCH, EDGE, CHANNEL))
    maximum, norm = (builder.tensor(name, (BATCH, NODE, CHANNEL)) for name in ("peak", "norm"))
    b, i, c = maximum.indices
    rows = [InTable(EDGES, (e, i, j, k))]
    builder.define(maximum, reduce_max([e, j, k], where(rows, score[b, e, c])))
    weight = call("exp", subtract(score[b, e, c], call("detach", maximum[b, i, c])))
    builder.define(norm, reduce_sum([e, j, k], where(rows, weight)))
    y = builder.tensor("y", score.dims)
    probability = where(rows, mul(weight, call("reciprocal", norm[b, i, c])))
    return builder.finish(builder.define(y, scatter(y[b, e, c], [b, e, i, j, k, c], probability)))


def build_column_maximum():
    builder = Builder(GROUP, frozenset("n"))
    (n,) = builder.axis_dims(("n",))
    x, y = builder.input("x", (BATCH, n, n, CHANNEL)), builder.tensor("y", (BATCH, CHANNEL))
    return builder.finish(builder.define(y, reduce_max(x.indices[1:3], x[x.indices])))


PROGRAMS = {
    "sum of products": build_propagation(reduce_sum, mul),
    "sum of relu": build_propagation(reduce_sum, lambda x, relation: call("relu", add(x, relation))),
    "max of sums": build_propagation(reduce_max, add),
    "max of products": build_propagation(reduce_max, mul),
    "edge softmax": build_edge_softmax(),
    "padded max": build_column_maximum(),
}


@BACKENDS
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients_match_the_interpreter_and_autograd(backend, name):
    program = verify_program(PROGRAMS[name])
    sizes = {"edges": ROWS, "n": torch.tensor([3, 0])}
    derived = verify_program(build_gradient_program(program, (True,) * len(program.inputs)))
    # Rounding to integers produces ties.
    *inputs, grad_output = [tensor.round() for tensor in random_operands(derived.inputs, EXTENTS, sizes)]
    leaves = [tensor.requires_grad_() for tensor in move_to_device(inputs)]
    (y,) = run_operator(get_operator(program), leaves, EXTENTS, move_to_device(sizes), backend)
    assert_agree([y], oracle.evaluate(program, inputs, EXTENTS, sizes))

    gradients = torch.autograd.grad(y, leaves, grad_output.to(DEVICE))
    assert_agree(gradients, oracle.evaluate(derived, [*inputs, grad_output], EXTENTS, sizes))
    (reference,) = get_operator(program).build("torch")(leaves, EXTENTS, move_to_device(sizes))
    assert_agree(gradients, torch.autograd.grad(reference, leaves, grad_output.to(DEVICE)))


@BACKENDS
@pytest.mark.parametrize("name", ["sum of products", "max of products"])
@pytest.mark.parametrize("has_edges", [False, True])
def test_empty_and_large_tables_match_an_unchunked_gather(backend, name, has_edges):
    # The torch backend uses several chunks. Triton may be interpreted, which is slow.
    edges = has_edges * (100 if backend == "triton" else 10_000)
    program, extents = PROGRAMS[name], {"batch": 1, "n": 301, "e": edges, "r": 2}
    generator = torch.Generator().manual_seed(0)
    columns = [torch.randint(size, (edges,), generator=generator) for size in (300, 301, 2)]
    sizes = move_to_device({"edges": torch.stack([torch.arange(edges), *columns])})
    leaves = [
        tensor.requires_grad_() for tensor in move_to_device(random_operands(program.inputs, extents, {}))
    ]
    (y,) = run_operator(get_operator(program), leaves, extents, sizes, backend)
    (reference,) = get_operator(program).build("torch")(leaves, extents, sizes)
    assert_agree(*([value, *torch.autograd.grad(value.square().sum(), leaves)] for value in (y, reference)))


def test_an_index_out_of_range_never_reaches_a_kernel():
    program = PROGRAMS["sum of products"]
    with pytest.raises(IndexError, match="table edges"):
        run_operator(
            get_operator(program),
            random_operands(program.inputs, EXTENTS, {}),
            EXTENTS,
            {"edges": ROWS + 1},
            "numba",
        )
