"""`model.prepare` gives a graph on which a call validates and sorts nothing."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import commutant
from commutant.backends import segments
from commutant.backends.numba import linker
from commutant.execution.binding import labels
from commutant.execution.model_executor import Mode
from commutant.execution.sparse.tables import TableBuilder
from commutant_compiler.codegen.triton.calls import GeneratedKernels
from commutant_compiler.codegen.triton.interface import Segments
from commutant_compiler.schedule.gpu.settings import Numerics
from tests.runtime.execution.sparse.graphs import (
    BATCH,
    CHANNELS,
    EDGE_INDEX,
    EDGES,
    GRAPHS,
    NODES,
    PTR,
    build,
    normal,
    on,
)

CONVOLUTION = [
    {"self_loops": {}, "from": "edges"},
    {"degree_norm": {}, "name": "a"},
    {"propagate": {"weights": "a"}, "from": "x"},
]
LABELLED = {
    "group": "S_n",
    "inputs": {"x": {"axes": ["n"], "categories": 4}, "edges": {"axes": ["n", "n"], "sparse": True}},
    "layers": [{"embedding": CHANNELS, "from": "x"}, "propagate", "pool"],
}


def create_data(**fields):
    defaults = {"x": normal(NODES, CHANNELS).detach(), "y": torch.arange(GRAPHS), "name": "batch"}
    return SimpleNamespace(edge_index=EDGE_INDEX.clone(), batch=BATCH, ptr=PTR, **defaults | fields)


def forbid_graph_work(monkeypatch):
    def fail(*arguments):
        raise AssertionError("a call on a prepared graph must not validate, build or sort")

    for owner, name in [(linker, "counting_sort"), (TableBuilder, "build"), (labels, "require_range")]:
        monkeypatch.setattr(owner, name, fail)
    monkeypatch.setattr(segments, "_require_within", fail)
    monkeypatch.setattr(torch, "equal", fail)


def compute_step(model, *arguments, **named):
    y = model(*arguments, **named)
    return y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_a_prepared_graph_gives_the_results_of_its_data(backend, monkeypatch):
    model, data = (
        build(
            "mlp",
            {"scale": 1.0, "name": "h"},
            *CONVOLUTION[:2],
            {**CONVOLUTION[2], "from": "h"},
            "pool",
            backend=backend,
        ),
        create_data(),
    )
    other = 2 * data.x
    expected, expected_other = compute_step(model, data), compute_step(model, data, x=other)
    graph = model.prepare(data)
    data.edge_index.zero_()
    forbid_graph_work(monkeypatch)
    for copy in (graph, pickle.loads(pickle.dumps(graph)), graph.to("cpu", non_blocking=True)):
        assert_close(compute_step(model, copy), expected)
        assert_close(compute_step(model, copy, x=other), expected_other)
        assert copy.y.equal(data.y) and copy.edge_index.equal(EDGE_INDEX)
        assert (copy.num_graphs, copy.num_nodes, copy.name) == (GRAPHS, NODES, "batch")


def test_labels_are_validated_by_prepare_or_when_overridden(monkeypatch):
    model, valid = commutant.compile(LABELLED, "numba"), torch.arange(NODES) % 4
    with pytest.raises(ValueError, match="input 'x' holds 4"):
        model.prepare(create_data(x=valid + 1))
    graph, expected = model.prepare(create_data(x=valid)), compute_step(model, create_data(x=valid))
    with pytest.raises(ValueError, match="input 'x' holds 4"):
        model(graph, x=valid + 1)
    forbid_graph_work(monkeypatch)
    assert_close(compute_step(model, graph), expected)


def test_features_may_come_later_and_keep_their_gradients():
    model, x = build(*CONVOLUTION, {"add": "z"}, z=on("n")), normal(NODES, CHANNELS)
    queries = normal(2, NODES, CHANNELS)
    graph = model.prepare(x, EDGE_INDEX)
    with pytest.raises(TypeError, match="not given its input 'z'"):
        model(graph)
    results = [model(graph, queries), model(x, EDGE_INDEX, z=queries)]
    assert_close(*[(y, *torch.autograd.grad(y.square().sum(), (x, queries))) for y in results])


def test_edge_weights_can_be_added_and_removed():
    model = commutant.compile("gcn", "torch").eval()
    x, weights = torch.ones(NODES, 1433), torch.linspace(1, 2, EDGES)
    weighted, unweighted = model(x, EDGE_INDEX, edge_weight=weights), model(x, EDGE_INDEX)
    assert_close(model(model.prepare(x, EDGE_INDEX), edge_weight=weights), weighted)
    graph = model.prepare(x, EDGE_INDEX, edge_weight=weights)
    assert_close((model(graph), model(graph, edge_weight=None)), (weighted, unweighted))


def test_misuse_is_an_error():
    model = build(*CONVOLUTION, "pool")
    graph = model.prepare(create_data())
    with pytest.raises(ValueError, match="for a spec with other inputs or other graph layers"):
        build("propagate", "pool")(graph)
    with pytest.raises(TypeError, match="edge_index is part of the PreparedGraph"):
        model(graph, edge_index=EDGE_INDEX)
    with pytest.raises(ValueError, match="input 'x' has size 2 on axis 'n'"):
        model(graph, x=graph.x[:2])
    with pytest.raises(ValueError, match="the PreparedGraph is on meta, but x is on cpu"):
        model(graph.to("meta"), x=graph.x)
    with pytest.raises(AttributeError, match="immutable"):
        graph.x = graph.x
    with pytest.raises(ValueError, match=r"edge_index\[0\] holds"):
        model.prepare(graph.x, EDGE_INDEX + NODES)
    with pytest.raises(TypeError, match="sparse: true"):
        commutant.compile("deepsets").prepare(graph.x)


def test_tables_and_integer_fields_move_as_one_tensor():
    graph = build(*CONVOLUTION, "pool").prepare(create_data())
    tensors = [graph.y, graph.edge_index, graph.batch, *graph._tables.values()]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1
    moved = graph.to("meta")
    assert moved.device.type == "meta" and moved.x.is_meta and moved.y.is_meta


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_data_loader_workers_prepare_graphs(start_method):
    model, data = build(*CONVOLUTION, "pool"), create_data()
    options = {"num_workers": 1, "multiprocessing_context": start_method, "collate_fn": model.prepare}
    (graph,) = DataLoader([data], batch_size=None, **options)
    assert_close(model(graph), model(data))


def test_torch_compile_takes_a_prepared_graph():
    model, data = build(*CONVOLUTION, "mlp", "pool", backend="numba"), create_data()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    graph = model.prepare(data)
    del model._plan.sparse.source.structure_key  # as if another process had prepared it
    assert_close(compiled(graph), model(data))


@pytest.mark.parametrize("name", ["gcn", "gin", "gine", "gat"])
def test_every_sorted_form_that_a_gpu_kernel_reads_is_prepared(name):
    plan, read = commutant.compile(name)._plan, set()
    source = plan.sparse.source
    (region,) = plan.get_executor(Mode("triton", training=True)).executor.regions
    floats = region.inputs[: region.graph.float_input_count]
    derivative = region.differentiate(
        tuple(
            v in floats and v >= len(plan.execution_plan.inputs) and v not in source.computed
            for v in region.inputs
        )
    )
    backward = derivative.get_backward(derivative.differentiable_outputs)[0]
    for operator in {call.operator for call in (*derivative.forward.graph.calls, *backward.graph.calls)}:
        if operator.signature.reads_graph_tables:
            kernels, numerics = GeneratedKernels(operator.program), Numerics()
            choice = kernels.by_shape(numerics, {dim.name: 8 for dim in operator.program.dims}, 1)
            arrays = [
                pointer.array for kernel in kernels.printed(numerics, choice) for pointer in kernel.pointers
            ]
            read |= {(a.table, a.key_columns, a.value_columns) for a in arrays if isinstance(a, Segments)}
    assert read and read <= set(source.sorted_tables)
