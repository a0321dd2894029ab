"""Under DDP and FSDP2, training every built-in spec matches single-process training."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import commutant
from tests.builtin_specs import SPECS, create_example_arguments, create_seeded_model, list_outputs
from tests.runtime.distributed.sharded import gather_tensor, get_mesh

SET = {"group": "S_n", "inputs": {"x": {"order": 1, "channels": 3}}, "layers": ["linear"]}


def wrap_with_ddp(model):
    return DistributedDataParallel(model)


def wrap_with_fsdp(model):
    return fully_shard(model, mesh=get_mesh())


def compute_loss(model, arguments, output_count):
    loss = sum((y - 1).square().mean() for y in list_outputs(model(**arguments))[:output_count])
    model = getattr(model, "module", model)
    return loss + model.penalty() if "candidates" in str(model.graph.spec["group"]) else loss


def assert_matches_single_process(spec, wrappers, backend="torch", output_count=None):
    """Run two steps, because DDP detects a parameter without a gradient only in the second."""
    reference, ranks = create_seeded_model(spec, backend).double(), range(dist.get_world_size())
    models = [wrap(copy.deepcopy(reference)) for wrap in wrappers]
    for step in range(2):
        batches = [
            create_example_arguments(reference, 4 + rank, seed=2 * step + rank, dtype=torch.float64)
            for rank in ranks
        ]
        for rank in ranks:
            torch.manual_seed(rank)
            (compute_loss(reference, batches[rank], output_count) / len(ranks)).backward()
        for model in models:
            torch.manual_seed(dist.get_rank())
            compute_loss(model, batches[dist.get_rank()], output_count).backward()
            actual, expected = (
                [gather_tensor(p.grad) for p in module.parameters()] for module in (model, reference)
            )
            torch.testing.assert_close(actual, expected)
        for model in (reference, *models):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            torch.optim.SGD(model.parameters(), 0.01).step()
            model.zero_grad()


@pytest.mark.parametrize("name", SPECS)
def test_builtin_specs(two_processes, name):
    two_processes(assert_matches_single_process, name, [wrap_with_ddp, wrap_with_fsdp])


def test_generated_kernels(two_processes):
    two_processes(assert_matches_single_process, SET, [wrap_with_ddp, wrap_with_fsdp], "numba")


def test_layers_that_no_output_reads(two_processes):
    two_processes(
        assert_matches_single_process,
        SET | {"layers": ["linear", {"linear": {}, "from": "x"}]},
        [wrap_with_ddp, wrap_with_fsdp],
    )


def wrap_with_ddp_find_unused(model):
    return DistributedDataParallel(model, find_unused_parameters=True)


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_outputs_unused_by_the_loss(two_processes, backend):
    layers = [{"linear": {}, "name": "first"}, {"linear": {}, "name": "second"}]
    spec = SET | {"layers": layers, "outputs": ["first", "second"]}
    two_processes(
        assert_matches_single_process,
        spec,
        [wrap_with_ddp_find_unused, wrap_with_fsdp],
        backend,
        output_count=1,
    )


def initialize_on_meta_and_save(path):
    with torch.device("meta"):
        model = wrap_with_fsdp(commutant.compile("pelican"))
    torch.manual_seed(0)
    model.to_empty(device="cpu").reset_parameters()
    with pytest.raises(commutant.CheckpointError, match="get_model_state_dict"):
        commutant.save(model, path)
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if dist.get_rank() == 0:
        gathered = commutant.compile("pelican")
        gathered.load_state_dict(state)
        commutant.save(gathered, path)


def test_fsdp_starts_on_meta_with_the_weights_of_one_process(two_processes, tmp_path):
    two_processes(initialize_on_meta_and_save, tmp_path / "model.safetensors")
    saved = commutant.load(tmp_path / "model.safetensors")
    torch.testing.assert_close(
        saved.state_dict(), create_seeded_model("pelican").state_dict(), rtol=0, atol=0
    )


def check_sharding_a_layer_raises():
    with pytest.raises(TypeError, match="give fully_shard the whole model"):
        wrap_with_fsdp(commutant.compile(SET).linear_0)


def test_fsdp_rejects_a_single_layer(two_processes):
    two_processes(check_sharding_a_layer_raises)
