"""`linear` on edges against the dense layer with the same weights."""

import itertools

import pytest
import torch

import commutant

NODES, RELATIONS = 5, 3
DENSE = [["n", "r"], ["r", "n"], ["n"], ["r"], []]
PAIRS = [(["e"], ["e"]), *((["e"], axes) for axes in DENSE), *((axes, ["e"]) for axes in DENSE)]


def create_spec(source, target, **options):
    inputs = {"e": {"axes": ["n", "n", "r"], "sparse": True, "channels": 2}}
    if source != ["e"]:
        inputs = {"x": {"axes": source, "channels": 2}, "e": {"axes": ["n", "n", "r"], "sparse": True}}
    return {
        "group": "S_n x S_r",
        "inputs": inputs,
        "layers": [{"linear": {"axes": target, "channels": 3, **options}}],
    }


def assert_matches_dense(source, target, endpoints, reduce, backend):
    torch.manual_seed(0)
    model = commutant.compile(create_spec(source, target, reduce=reduce), backend).double()
    dense_axes = [["n", "n", "r"] if axes == ["e"] else axes for axes in (source, target)]
    spec = {
        "group": "S_n x S_r",
        "inputs": {"x": {"axes": dense_axes[0], "channels": 2}, "all": {"axes": ["n", "r"], "channels": 1}},
        "layers": [{"linear": {"axes": dense_axes[1], "channels": 3, "reduce": reduce}}],
    }
    dense = commutant.compile(spec, "torch").double()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    dense.load_state_dict(model.state_dict())

    sizes = {"n": NODES, "r": RELATIONS, "e": endpoints.shape[1]}
    x = torch.randn(*(sizes[axis] for axis in source), 2, dtype=torch.float64, requires_grad=True)
    inputs = {"edge_attr" if source == ["e"] else "x": x}
    y = model(
        edge_index=endpoints[:2], edge_type=endpoints[2], num_nodes=NODES, num_relations=RELATIONS, **inputs
    )
    dense_input = (
        x.new_zeros(NODES, NODES, RELATIONS, 2).index_put(tuple(endpoints), x, True) if source == ["e"] else x
    )
    expected = dense(dense_input[None], x.new_zeros(1, NODES, RELATIONS, 1))[0]
    expected = expected[tuple(endpoints)] if target == ["e"] else expected
    actual_results, expected_results = (
        [value, *torch.autograd.grad(value.square().sum(), [x, *module.parameters()])]
        for value, module in ((y, model), (expected, dense))
    )
    torch.testing.assert_close(actual_results, expected_results)


def create_random_endpoints(count):
    """Return `count` edges with self-loops, duplicates and reversed pairs. The last node is isolated."""
    generator = torch.Generator().manual_seed(1)
    return torch.stack([torch.randint(size, (count,), generator=generator) for size in (4, 4, RELATIONS)])


@pytest.mark.parametrize(("source", "target"), PAIRS)
@pytest.mark.parametrize("edges", [0, 25])
def test_sums_match_the_dense_layer(source, target, edges):
    assert_matches_dense(source, target, create_random_endpoints(edges), "sum", "torch")


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_means_match_the_dense_layer_if_every_entry_is_stored(source, target):
    endpoints = torch.tensor(list(itertools.product(range(NODES), range(NODES), range(RELATIONS)))).T
    assert_matches_dense(source, target, endpoints, "mean", "torch")


@pytest.mark.parametrize(("source", "target"), [(["e"], ["n"]), (["r"], ["e"])])
def test_kernels_agree(source, target):
    assert_matches_dense(source, target, create_random_endpoints(25), "sum", "numba")


def test_edges_to_edges_is_complete_and_takes_no_dense_memory():
    model = commutant.compile(create_spec(["e"], ["n", "n", "r"]), "torch")
    assert model.graph.nodes[0].basis.size == 30
    endpoints = create_random_endpoints(25)
    assert model(
        endpoints[:2], endpoints[2], torch.ones(25, 2), num_nodes=10**9, num_relations=10**6
    ).shape == (25, 3)


def test_fixed_relations_are_rejected():
    spec = create_spec(["e"], ["n"]) | {"group": {"n": "symmetric", "r": {"trivial": 3}}}
    with pytest.raises(commutant.SpecError, match="fixed size"):
        commutant.compile(spec)
