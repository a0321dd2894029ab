"""A model sharded across processes matches the single-process model."""

import itertools

import pytest
import torch

import commutant
from tests.runtime.distributed.sharded import (
    assert_matches_unsharded,
    create_model_and_arguments,
    gather_tensor,
    get_mesh,
    shard_arguments,
)

NESTED = {"n": "symmetric", "m": {"within": "n"}}
BUILTIN_CASES = [
    ("deepsets", "n"),
    ("double_equivariant", "n"),
    ("double_equivariant", "r"),
    ("dss", "n"),
    ("exchangeable", "m"),
    ("hierarchy", "school"),
    ("hierarchy", "class"),
    ("ign", "n"),
    ("ign3", "n"),
    ("pelican", "n"),
]


def create_spec(group, axes, *layers, channels=2, **extra_inputs):
    inputs = {"x": {"axes": list(axes), "channels": channels}} | extra_inputs
    return {"group": group, "inputs": inputs, "layers": list(layers)}


def create_linear_spec(group, in_axes, out_axes, channels=2, **options):
    layer = {"linear": {"axes": list(out_axes), **options}}
    return create_spec(group, in_axes, layer, "tanh", channels=channels)


JOINS = create_spec(
    "S_n",
    "nn",
    {"embedding": 2, "from": "labels", "name": "nodes"},
    {"concat": {"with": "nodes", "onto": 0}, "from": "x"},
    {"concat": {"with": "nodes", "onto": 1}},
    {"concat": {"with": "x", "onto": [1, 0]}},
    {"concat": "g"},
    {"module": {"use": "own"}},
    {"mlp": {"with": "nodes", "onto": 1, "channels": 2}},
    {"add": {"with": "x", "onto": [1, 0]}},
    {"multiply": {"with": "nodes", "onto": 1}},
    "layer_norm",
    {"instance_norm": {}, "name": "pairs"},
    {"linear": {"order": 1}, "name": "vertices"},
    {"linear": {"order": 0}},
    {"batch_norm": {}, "name": "graph"},
    labels={"order": 1, "categories": 4},
    g={"order": 0, "channels": 1},
) | {"outputs": ["pairs", "vertices", "graph"]}

PRODUCTS = create_spec(
    "S_n",
    "nn",
    {"softmax": 0},
    {"softmax": 1, "name": "weights"},
    {"contract": "ii->i", "from": "x", "name": "v"},
    {"contract": {"equation": "ij,j->i", "heads": 2}, "from": ["weights", "v"]},
    {"contract": {"equation": "ji,j->i", "reduce": "max", "combine": "sum"}, "from": ["x", "v"], "name": "u"},
    {"contract": "i,j->ij", "from": ["u", "v"]},
    {"contract": "kj->ij", "name": "spread"},
    {"contract": "ij,ji->", "from": ["spread", "weights"], "name": "query"},
    {"attention": {}, "from": ["query", "u", "v"]},
)


@pytest.mark.parametrize(("name", "axis"), BUILTIN_CASES)
def test_builtin_specs(two_processes, name, axis):
    two_processes(assert_matches_unsharded, name, axis, padded=True, batch=3)


@pytest.mark.parametrize(("in_order", "out_order"), [(1, 2), (2, 1), (2, 2), (3, 1), (3, 2), (1, 3)])
def test_orders(two_processes, in_order, out_order):
    two_processes(
        assert_matches_unsharded, create_linear_spec("S_n", "n" * in_order, "n" * out_order, reduce="sum")
    )


@pytest.mark.parametrize(
    ("group", "in_axes", "out_axes", "axis"),
    [
        ("S_n x S_m", "mnn", "nm", "n"),
        ("S_n x S_m", "nn", "nmn", "n"),
        ("S_n x S_m", "nm", "mm", "n"),
        ({"n": "symmetric", "t": {"dihedral": 3}}, "tnn", "nnt", "n"),
        ({"n": "symmetric", "m": "ordered"}, "nm", "nnm", "n"),
        (NESTED, "nm", "nmm", "n"),
        (NESTED, "nm", "nn", "m"),
    ],
)
def test_products_of_axes(two_processes, group, in_axes, out_axes, axis):
    spec = create_linear_spec(group, in_axes, out_axes)
    if "m" in out_axes and "m" not in in_axes:
        spec["inputs"]["sized"] = {"axes": ["m"], "categories": 2}
    two_processes(
        assert_matches_unsharded,
        spec,
        axis,
        padded=True,
        size=3,
        **({"m": 4} if "m" in in_axes + out_axes else {}),
    )


@pytest.mark.parametrize("options", [{"size": 0}, {"size": 1}, {"size": 4}, {"batch": 0}])
def test_empty_and_even_shards(two_processes, options):
    two_processes(
        assert_matches_unsharded, create_linear_spec("S_n", "nn", "nn", reduce=["mean", "max"]), **options
    )


@pytest.mark.parametrize("padded", [False, True])
def test_ties_on_different_processes_share_the_gradient(two_processes, padded):
    two_processes(
        assert_matches_unsharded,
        create_linear_spec("S_n", "nn", "nn", reduce=["max", "min"]),
        ties=True,
        padded=padded,
        batch=3,
    )


@pytest.mark.parametrize(("padded", "training"), [(False, False), (True, True)])
def test_joins_norms_and_several_outputs(two_processes, padded, training):
    two_processes(assert_matches_unsharded, JOINS, padded=padded, training=training, batch=3)


def test_products_that_need_no_large_gather(two_processes):
    two_processes(assert_matches_unsharded, PRODUCTS, padded=True)


def test_second_derivatives(two_processes):
    spec = create_spec(
        "S_n", "nn", "linear", "tanh", {"linear": {"order": 0, "reduce": ["mean", "max"]}}, "tanh"
    )
    two_processes(assert_matches_unsharded, spec, second_order=True)


@pytest.mark.parametrize("axes", ["n", pytest.param("nn", marks=pytest.mark.long)])
def test_generated_kernels(two_processes, axes):
    spec = create_linear_spec("S_n", axes, axes, channels=4)
    two_processes(
        assert_matches_unsharded, spec, backend="numba", dtype=torch.float32, tolerance=1e-4, padded=True
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.02), (torch.bfloat16, 0.2)])
def test_half_precision(two_processes, dtype, tolerance):
    two_processes(
        assert_matches_unsharded,
        create_linear_spec("S_n", "nn", "nn", reduce=["mean", "max"]),
        dtype=dtype,
        tolerance=tolerance,
    )


def check_maximum_of_non_finite_values():
    model = commutant.compile(
        create_spec("S_n", "n", {"contract": {"equation": "i->", "reduce": "max"}}, channels=4)
    )
    model.backend = "torch"
    x = torch.tensor([[[-1, torch.nan, -torch.inf, 0], [-2, 1, -torch.inf, torch.nan]]])
    sharded = commutant.Sharded(model, get_mesh())
    torch.testing.assert_close(
        gather_tensor(sharded(**shard_arguments(sharded, {"x": x}))), model(x), equal_nan=True
    )


def test_maximum_propagates_nan_and_infinity(two_processes):
    two_processes(check_maximum_of_non_finite_values)


def sample_dropout_masks(same_seed):
    torch.manual_seed(0 if same_seed else get_mesh().get_rank())
    layers = {"dropout": 0.5, "name": "split"}, {"dropout": 0.5, "from": "g", "name": "copied"}
    spec = create_spec("S_n", "n", *layers, channels=64, g={"order": 0, "channels": 64})
    sharded = commutant.Sharded(commutant.compile(spec | {"outputs": ["split", "copied"]}), get_mesh())
    arguments = shard_arguments(sharded, {"x": torch.ones(1, 2, 64), "g": torch.ones(1, 64)})
    return [{name: y.to_local().tolist() for name, y in sharded(**arguments).items()} for _ in range(2)]


@pytest.mark.parametrize("same_seed", [False, True])
def test_dropout_differs_between_shards_but_not_between_replicas(two_processes, same_seed):
    (first, later), (other, _) = two_processes(sample_dropout_masks, same_seed)
    assert first["copied"] == other["copied"] != later["copied"]
    assert other["split"] != first["split"] != later["split"]


def sample_broadcast_dropout_mask():
    torch.manual_seed(0)
    layers = {"linear": {"order": 1}}, {"dropout": 0.5}, {"multiply": {"with": "x", "onto": 1}}
    model = commutant.compile(create_spec("S_n", "nn", *layers, channels=64), "torch")
    assert len(model.graph.steps) == 1
    sharded = commutant.Sharded(model, get_mesh())
    return sharded(**shard_arguments(sharded, {"x": torch.ones(1, 2, 2, 64)})).to_local().eq(0)[0, 0].tolist()


def test_processes_agree_on_a_fused_dropout_mask_that_is_broadcast(two_processes):
    first, second = two_processes(sample_broadcast_dropout_mask)
    assert first == second
    assert first[0] != first[1]


def run_optimizer_step():
    torch.manual_seed(get_mesh().get_rank())
    spec = create_spec("S_n", "nn", {"linear": {}, "name": "unused"}, {"linear": {"order": 0}, "from": "x"})
    sharded = commutant.Sharded(commutant.compile(spec, "torch"), get_mesh())
    optimizer = torch.optim.Adam(sharded.parameters())
    sharded(sharded.from_share(torch.randn(1, 2, 4, 2), 4)).to_local().square().sum().backward()
    optimizer.step()
    return {
        name: (weight.tolist(), weight.grad is None) for name, weight in sharded.module.named_parameters()
    }


def test_weights_start_and_stay_equal(two_processes):
    first, second = two_processes(run_optimizer_step)
    assert first == second
    assert [name for name, (_, unused) in first.items() if unused] == [
        "linear_unused.weight",
        "linear_unused.bias",
    ]


def check_invalid_calls_raise():
    from torch.distributed.tensor import DTensor, Replicate, Shard

    rank = get_mesh().get_rank()
    model, _ = create_model_and_arguments(create_linear_spec("S_n", "n", "n"), dtype=torch.float32)
    sharded = commutant.Sharded(model, get_mesh())
    x = sharded.from_share(torch.zeros(1, 2, 2), 4)
    with pytest.raises(TypeError, match=r"placements \[Shard\(dim=1\)\], but is a plain tensor"):
        sharded(torch.zeros(1, 4, 2))
    with pytest.raises(ValueError, match=r"but has \[Replicate\(\)\]"):
        sharded(DTensor.from_local(torch.zeros(1, 4, 2), get_mesh(), [Replicate()]))
    with pytest.raises(ValueError, match="has 3 channels"):
        sharded(sharded.from_share(torch.zeros(1, 2, 3), 4))
    with pytest.raises(ValueError, match="disagree on the inputs' global shapes"):
        sharded(DTensor.from_local(torch.zeros(1, 3 - rank, 2), get_mesh(), [Shard(1)]))
    with pytest.raises(ValueError, match=r"must have the lengths \[3, 2\]"):
        sharded(sharded.from_share(torch.zeros(1, 3, 2), 5))
    with pytest.raises(ValueError, match="disagree on `sizes`"):
        sharded(x, sizes={"n": [2 + rank]})
    with pytest.raises(ValueError, match="disagree on which tensors need gradients"):
        sharded(x.detach().requires_grad_(rank == 0))
    with pytest.raises(ValueError, match="disagree on the mode"):
        sharded.train(rank == 0)(x)


def test_invalid_calls_raise_on_every_rank(two_processes):
    two_processes(check_invalid_calls_raise)


def check_sharding_raises(spec, axis, message):
    with pytest.raises(ValueError, match=message):
        commutant.Sharded(commutant.compile(spec), get_mesh(), axis)


@pytest.mark.parametrize(
    ("spec", "axis", "message"),
    [
        ("ppgn", "n", r"ppgn.yaml:\d+: the layer '.*contract_0' cannot be sharded .* tensor over \[n, n\]"),
        ("set_transformer", "n", r"attention_0' cannot be sharded"),
        ("ordered_sets", "n", "sorted as a whole"),
        ("gcn", None, "is sparse"),
        ("schur", None, "has no symmetric axis"),
        ("dss", "t", "'t' is not a symmetric axis"),
        ("exchangeable", None, "specify the axis"),
        (create_linear_spec(NESTED, "nm", "nmnm"), "n", "both repeated and nested"),
    ],
)
def test_unshardable_specs_are_rejected(two_processes, spec, axis, message):
    two_processes(check_sharding_raises, spec, axis, message)


@pytest.mark.long
@pytest.mark.parametrize("reduce", ["mean", "max"])
@pytest.mark.parametrize(("in_order", "out_order"), list(itertools.product(range(1, 4), range(4))))
def test_all_orders_on_four_processes(four_processes, in_order, out_order, reduce):
    four_processes(
        assert_matches_unsharded,
        create_linear_spec("S_n", "n" * in_order, "n" * out_order, reduce=reduce),
        padded=True,
        ties=True,
        batch=3,
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("spec", "backend"),
    [
        (create_linear_spec("S_n", "nnn", "nnn", channels=4), "numba"),
        (create_linear_spec("S_n", "nn", "nn", reduce=["mean", "max"]), "numba"),
        (create_linear_spec(NESTED, "nm", "nm"), "numba"),
        (create_linear_spec("S_n", "nn", "nn", reduce=["mean", "max"]), "triton"),
    ],
)
def test_more_generated_kernels(two_processes, spec, backend):
    for size in (5, 1):
        two_processes(
            assert_matches_unsharded,
            spec,
            "n",
            backend,
            dtype=torch.float32,
            tolerance=1e-3,
            padded=True,
            size=size,
        )


def check_pytorch_features(backend):
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.utils.checkpoint import checkpoint

    model, arguments = create_model_and_arguments(create_linear_spec("S_n", "nn", "nn"), dtype=torch.float32)
    model.backend = backend
    x, weights = arguments["x"].detach(), list(model.parameters())
    expected = torch.autograd.grad(model(x).square().sum(), weights)
    sharded, shards = commutant.Sharded(model, get_mesh()), distribute_tensor(x, get_mesh(), [Shard(1)])
    losses = [
        lambda: sharded(shards).to_local().square().sum(),
        lambda: sharded(shards).square().sum().full_tensor(),
        lambda: checkpoint(sharded, shards, use_reentrant=False).to_local().square().sum(),
        lambda: torch.compile(sharded, backend="eager")(shards).to_local().square().sum(),
    ]
    for loss in losses:
        torch.testing.assert_close(torch.autograd.grad(loss(), weights), expected, rtol=1e-4, atol=1e-4)
    with torch.inference_mode():
        torch.testing.assert_close(sharded(shards).full_tensor(), model(x))
    with torch.autocast("cpu"):
        torch.testing.assert_close(sharded(shards).full_tensor(), model(x), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("backend", ["torch", pytest.param("numba", marks=pytest.mark.long)])
def test_losses_checkpointing_compile_inference_and_autocast(two_processes, backend):
    two_processes(check_pytorch_features, backend)


def test_bilinear_maps_that_need_no_large_gather(two_processes):
    layer = {"bilinear": {"with": "v", "max_cost": 2}}
    two_processes(
        assert_matches_unsharded, create_spec("S_n", "nn", layer, v={"order": 1, "channels": 2}), padded=True
    )


def shard_within_replicas():
    from torch.distributed.device_mesh import init_device_mesh

    mesh_2d = init_device_mesh("cpu", (2, 2), mesh_dim_names=("batch", "n"))
    model, arguments = create_model_and_arguments("ign")
    expected = torch.autograd.grad(model(**arguments).square().mean(), list(model.parameters()))
    sharded = commutant.Sharded(model, mesh_2d["n"])
    replica = torch.nn.parallel.DistributedDataParallel(sharded, process_group=mesh_2d.get_group("batch"))
    local_batch = arguments["x"].detach().chunk(2)[mesh_2d.get_local_rank("batch")]
    replica(**shard_arguments(sharded, {"x": local_batch})).to_local().square().mean().backward()
    torch.testing.assert_close([weight.grad for weight in model.parameters()], list(expected))


@pytest.mark.long
def test_sharding_under_ddp_on_a_mesh_of_two_dimensions(four_processes):
    four_processes(shard_within_replicas)
