"""Every kind of reduction in float32 against float64, forward and backward, over many terms.

The terms are nearly equal, so that the rounding errors of a sequential sum have the same sign and add up.
"""

import copy

import torch

from tests.integration.numerics.models import (
    EDGES,
    NO_EDGES,
    NODES,
    build_model,
    build_star,
    parametrize_cases,
    sample_normal,
)

# Triton's interpreter runs one Python iteration for each tile.
LENGTHS = {"torch": 200_000, "numba": 200_000, "triton": 2_000}
TOLERANCE = 4e-6
SET = {"x": NODES}
GRAPH = {"x": NODES, "edges": EDGES}
TABLE = {"group": "S_n x S_m", "x": {"axes": ["n", "m"], "channels": 4}}
TWO_SETS = {"group": "S_n x S_m", "x": NODES, "z": {"axes": ["m"], "channels": 4}}
KEYED = {"x": NODES, "key": {"axes": ["n"], "values": "ordered"}}


def sample_terms(*shape, seed=0):
    return sample_normal(shape, mean=0.1, std=1e-5, seed=seed)


def make_set(length):
    return {"x": sample_terms(1, length, 4)}


def make_batch(length):
    return {"x": sample_terms(length // 2, 2, 4)}


def make_table(length):
    return {"x": sample_terms(1, length // 2, 2, 4)}


def make_star(length):
    return {"x": sample_terms(length, 4), "edge_index": build_star(length)}


def make_many_keys(length):
    return {"x": sample_normal((1, 2, 4)), "z": sample_normal((1, length, 4), mean=0.5, seed=2)}


def make_many_queries(length):
    return {"x": sample_terms(1, length, 4), "z": sample_normal((1, 2, 4))}


def make_keyed(length):
    return make_set(length) | {"key": (torch.arange(length) % 3).float().view(1, -1, 1)}


def make_labeled_set(length):
    return make_set(length) | {"labels": torch.zeros(1, length, dtype=torch.int64)}


LABELED = {"x": NODES, "labels": {"axes": ["n"], "categories": 2}}
ATTENTION = [{"attention": {}, "from": ["x", "z", "z"]}]
EDGE_SOFTMAX = [{"gather": "source"}, {"edge_softmax": "target"}]
# The layers, the spec's inputs, and a function from a length to the model's arguments.
CASES = {
    "set pool": ([{"linear": {"order": 0}}], SET, make_set),
    "set pool and broadcast": ([{"linear": {}}], SET, make_set),
    "weight gradient": ([{"mlp": {"hidden": []}}], SET, make_set),
    "weight gradient over the batch": ([{"mlp": {"hidden": []}}], SET, make_batch),
    "embedding gradient": (
        [{"embedding": 4, "from": "labels"}, {"multiply": "x"}],
        LABELED,
        make_labeled_set,
    ),
    "pool over an outer axis": ([{"linear": {"axes": ["m"]}}], TABLE, make_table),
    "softmax": ([{"softmax": "n"}], SET, make_set),
    "attention over many keys": (ATTENTION, TWO_SETS, make_many_keys),
    "attention for many queries": (ATTENTION, TWO_SETS, make_many_queries),
    "position scan": ([{"linear": {}}], {"group": {"n": "ordered"}} | SET, make_set),
    "keyed scan": ([{"linear": {"key": "key"}, "from": "x"}], KEYED, make_keyed),
    "graph pool and broadcast": ([{"pool": "mean"}, {"broadcast": {}}], GRAPH, make_star),
    "propagate sum": ([{"propagate": "sum"}], GRAPH, make_star),
    "propagate mean": ([{"propagate": "mean"}], GRAPH, make_star),
    "propagate max": ([{"propagate": "max"}], GRAPH, make_star),
    "edge softmax": (EDGE_SOFTMAX, GRAPH, make_star),
}
# The gradient of a softmax for a uniform cotangent is zero, so the result would be only rounding error.
NONUNIFORM_COTANGENTS = {"softmax", "edge softmax"}
# One case for each way in which the CPU's kernels sum.
QUICK_ON_NUMBA = [
    "embedding gradient",
    "weight gradient",
    "pool over an outer axis",
    "attention for many queries",
    "propagate sum",
]


def compute_results(model, arguments, dtype, sample_cotangent):
    """The output, and the gradients of the inputs `x` and `z` and of the parameters, by name."""
    model = model.to(dtype)
    inputs = {name: arguments[name].to(dtype).requires_grad_() for name in arguments.keys() & {"x", "z"}}
    leaves = inputs | dict(model.named_parameters())
    y = model(**arguments | inputs)
    gradients = torch.autograd.grad(y, list(leaves.values()), sample_cotangent(*y.shape).to(dtype))
    return {"output": y.detach()} | dict(zip(leaves, gradients, strict=True))


def measure_errors(model, arguments, sample_cotangent):
    """The largest error of each result, relative to its largest entry."""
    reference = copy.deepcopy(model)
    reference.backend = "torch"
    expected = compute_results(reference, arguments, torch.float64, sample_cotangent)
    actual = compute_results(model, arguments, torch.float32, sample_cotangent)
    return {name: ((actual[name] - y).abs().max() / y.abs().max()).item() for name, y in expected.items()}


def sample_nonuniform_cotangent(*shape):
    """It correlates with the inputs, so that no gradient is a sum that cancels."""
    return sample_normal(shape, mean=1.0) + sample_normal(shape, seed=1)


@parametrize_cases(CASES, numba=QUICK_ON_NUMBA, triton=["weight gradient"])
def test_reduction_matches_float64(backend, name):
    layers, inputs, make_arguments = CASES[name]
    model = build_model(layers, backend, **inputs)
    sample_cotangent = sample_nonuniform_cotangent if name in NONUNIFORM_COTANGENTS else sample_terms
    errors = measure_errors(model, make_arguments(LENGTHS[backend]), sample_cotangent)
    assert max(errors.values()) < TOLERANCE, errors


def test_a_long_sum_is_accurate_on_two_threads():
    layers, inputs, make_arguments = CASES["weight gradient"]
    model, thread_count = build_model(layers, "numba", **inputs), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for arguments in (make_arguments(LENGTHS["numba"]), make_batch(LENGTHS["numba"])):
            assert max(measure_errors(model, arguments, sample_terms).values()) < TOLERANCE
    finally:
        torch.set_num_threads(thread_count)


def test_small_terms_are_accumulated_after_a_large_one(backend):
    """Each of them alone is lost to rounding. Only those in the large term's own block may be."""
    x = torch.zeros(1024, 4)
    x[::8], x[0] = 1, 2**24
    model = build_model([{"pool": "sum"}], backend, **GRAPH)
    assert (model(x, NO_EDGES) - 2**24).min() >= 127 - 32


NORMS = {
    "layer_norm": ("layer_norm", SET),
    "batch_norm": ("batch_norm", SET),
    "instance_norm": ("instance_norm", SET),
    "sparse instance_norm": ("instance_norm", GRAPH),
    "graph_norm": ("graph_norm", GRAPH),
}


def build_norm(name, backend, x):
    kind, inputs = NORMS[name]
    arguments = {"x": x, "edge_index": NO_EDGES} if inputs is GRAPH else {"x": x[None]}
    return build_model([{kind: {}}], backend, **inputs), arguments


@parametrize_cases(NORMS, numba=["batch_norm", "graph_norm"], triton=[])
def test_norm_with_a_large_offset_matches_float64(backend, name):
    x = sample_normal((LENGTHS[backend], 4), mean=2e4, std=10.0)
    errors = measure_errors(*build_norm(name, backend, x), sample_nonuniform_cotangent)
    assert max(errors.values()) < TOLERANCE, errors


@parametrize_cases(NORMS, numba=["batch_norm", "graph_norm"], triton=["batch_norm"])
def test_norm_of_a_constant_is_zero(backend, name):
    for value in (100.01, -3.3e7):
        model, arguments = build_norm(name, backend, torch.full((LENGTHS[backend] // 2 + 1, 4), value))
        assert model(**arguments).count_nonzero() == 0
