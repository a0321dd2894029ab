"""`check` passes correct models and does not modify them."""

import copy
import io
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from rich.console import Console
from torch import nn

import commutant
from commutant.checking import Example, VacuousCheckWarning, check
from tests.runtime.checking.specs import (
    GRAPH,
    NESTED,
    POOLED,
    SET,
    WREATH,
    create_linear_spec,
    create_signature_spec,
)


def subtract_mean(x):
    return x - x.mean(1, keepdim=True)


class DeepNetwork(nn.Module):
    """Amplifies rounding error in each layer."""

    def __init__(self, gain=4.0):
        super().__init__()
        self.gain = gain
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in [(2, 16), *[(16, 16)] * 20, (16, 2)])

    def forward(self, x):
        for dense in self.layers:
            x = dense(self.gain * (x + x.mean(1, keepdim=True)).tanh())
        return x


class StatefulModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.norm, self.dropout = nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.5)

    def forward(self, x):
        self.latest = self.dense(x)
        return self.dropout(self.norm(self.latest.mT).mT).relu()


def compute_masked_mean(x, sizes):
    valid_mask = torch.arange(x.shape[1])[:, None] < sizes["n"][:, None, None]
    return x.where(valid_mask, 0).sum(1) / sizes["n"][:, None]


def compute_in_float32(x):
    return subtract_mean(x.float()).tanh().double()


CORRECT_MODELS = {
    "relu": (lambda: lambda x: subtract_mean(x).relu().relu() + x.amax(1, keepdim=True), SET),
    "built-in": (lambda: torch.relu, SET),
    "in place": (lambda: nn.ReLU(inplace=True), SET),
    "steps": (lambda: lambda x: subtract_mean(x / 3).sign() + x, SET),
    "normalized": (
        lambda: lambda x: subtract_mean(x) / (subtract_mean(x).square().mean(1, True) + 1e-12).sqrt(),
        SET,
    ),
    "instance norm": (lambda: lambda x: nn.functional.instance_norm(x.mT).mT, SET),
    "unit rows": (lambda: lambda x: x / x.norm(dim=-1, keepdim=True), SET),
    "sorted": (lambda: lambda x: x.sort(1).values.cumsum(1).sum(1), POOLED),
    "large offset": (lambda: lambda x: subtract_mean(x + 1e8), SET),
    "large offset in float32": (lambda: lambda x: subtract_mean(x.float() + 100), SET),
    "float32 inside": (lambda: compute_in_float32, SET),
    "bfloat16": (lambda: lambda x: subtract_mean(x.bfloat16()), SET),
    "numpy": (lambda: lambda x: torch.from_numpy(np.tanh(x.numpy()).sum(1)), POOLED),
    "deep": (DeepNetwork, SET),
    "deep in float32": (lambda: (lambda module: lambda x: module(x))(DeepNetwork(2.0)), SET),
    "training": (StatefulModel, SET),
    "attention": (lambda: nn.TransformerEncoderLayer(2, 1, 8, batch_first=True), SET),
    "sizes": (lambda: compute_masked_mean, POOLED),
    "matrix product": (lambda: lambda x: torch.einsum("bikc,bkjc->bijc", x, x), GRAPH),
    "sets of sets": (lambda: lambda x: x - x.mean(2, keepdim=True).tanh().mean(1, keepdim=True), NESTED),
    "shift": (lambda: lambda x: x.roll(1, 1), create_signature_spec({"p": {"cyclic": 5}}, "p", "p")),
}


@pytest.mark.parametrize("name", CORRECT_MODELS)
def test_a_correct_model_passes(name):
    build, spec = CORRECT_MODELS[name]
    torch.manual_seed(0)
    report = check(build(), spec, examples=25)
    assert report["equivariance"].status == "passed"


@pytest.mark.parametrize(("gain", "seed"), [(2.0, 6), (4.0, 6), (4.0, 9)])
def test_amplified_rounding_error_on_zero_input_does_not_fail(gain, seed):
    torch.manual_seed(seed)
    module = DeepNetwork(gain)
    zeros = Example(batch=2, lengths={"n": 1}, seed=202, ties=True)
    assert check(lambda x: module(x), SET, replay=zeros)["batch"].status != "failed"


@pytest.mark.parametrize(
    "model",
    [torch.zeros_like, lambda x: 0 * x + 1, lambda x: subtract_mean(x).sum(1, keepdim=True).expand_as(x)],
    ids=["zero", "one", "cancels"],
)
def test_constant_output_is_reported_as_vacuous(model):
    with pytest.warns(VacuousCheckWarning, match="constant"):
        report = check(model, SET, examples=25)
    assert report.passed and report.vacuous
    assert "vacuous" in str(report)


def test_trivial_group_action_is_reported_as_vacuous():
    with pytest.warns(VacuousCheckWarning, match="identity"):
        assert check(lambda x: x.cumsum(1), SET, lengths={"n": 1}, examples=5).vacuous


def test_several_inputs_and_outputs():
    spec = {
        "group": "S_n",
        "inputs": {"edges": {"order": 2, "channels": 1}, "labels": {"order": 1, "categories": 3}},
        "outputs": {"nodes": {"order": 1, "channels": 1}, "flag": {"order": 0, "channels": 1}},
    }

    def forward_by_name(labels, edges):
        return {"flag": torch.ones(len(edges), 1).to(edges), "nodes": edges.sum(2) * labels[..., None]}

    def forward_by_position(a, b):
        return a.sum(2) * b[..., None], a.sum((1, 2))

    assert "constant, so their pass is vacuous: flag" in str(check(forward_by_name, spec, examples=10))
    assert "vacuous" not in str(check(forward_by_position, spec, examples=10))


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x)])
def test_model_and_random_state_are_unchanged(wrap):
    model = StatefulModel()
    model(torch.randn(4, 3, 2)).sum().backward()
    model.dense.eval()

    def capture_state():
        weights = [*model.state_dict().values(), *(p.grad for p in model.parameters()), torch.get_rng_state()]
        modes = [module.training for module in model.modules()]
        return (
            [(x.dtype, x.tolist()) for x in weights],
            modes,
            random.getstate(),
            np.random.get_state()[1].tolist(),
        )

    before = copy.deepcopy(capture_state())
    with torch.inference_mode():
        assert check(wrap(model), SET, examples=10)["gradients"].status == "passed"
    assert capture_state() == before


def test_nothing_is_written_to_the_working_directory(tmp_path):
    (tmp_path / "mine.py").write_text(f"import commutant, torch\nprint(commutant.check(torch.tanh, {SET}))")
    process = subprocess.run(
        [sys.executable, "mine.py"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert process.stdout.endswith("Passed.\n")
    assert [path.name for path in tmp_path.iterdir()] == ["mine.py"]


def test_the_seed_determines_the_examples():
    def record_shapes(**options):
        seen = []
        check(lambda x: seen.append(x.shape) or x.tanh(), SET, examples=10, **options)
        return seen

    assert record_shapes() == record_shapes() != record_shapes(seed=1)


@pytest.mark.parametrize(
    "spec",
    [
        create_linear_spec("S_n x S_r", "nnr", "nr"),
        create_linear_spec("S_n x S_r", "nr", "rnr", reduce="sum"),
        create_linear_spec(WREATH, "nm", "nmm"),
        create_linear_spec({"n": "symmetric", "p": {"dihedral": 4}}, "np", "npp"),
    ],
    ids=["product", "sum", "wreath", "finite"],
)
def test_a_compiled_layer_passes(spec):
    report = check(commutant.compile(spec), backends=["torch"], examples=12)
    assert {result.status for result in report.results if result.name != "backends"} == {"passed"}


def test_every_available_backend_is_compared():
    model = commutant.compile(create_linear_spec("S_n", "n", "n"), backend="numba")
    details = [result.detail for result in check(model, examples=5).results if result.name == "backends"]
    assert [detail.split()[0].strip(":") for detail in details] == [
        *commutant.backends.list_available_backends("cpu")[1:]
    ]
    assert model.backend == "numba"


def test_compiled_layers_inside_a_module_are_checked_for_completeness():
    model = nn.Sequential(commutant.Linear("S_n", 2, 1, 2, 3), nn.ReLU(), commutant.Linear("S_n", 1, 2, 3, 2))
    report = check(model, GRAPH, backends=["torch"], examples=5)
    assert str(report).count("maps: rank 5, Burnside's count 5") == 2


def test_rich_prints_brackets_and_names_verbatim():
    spec = create_linear_spec("S_n", "n", "n")
    spec["layers"][0]["name"] = "[bold]first"
    console = Console(file=io.StringIO(), width=200)
    console.print(check(commutant.compile(spec), backends=["torch"], examples=5))
    assert "[bold]first, [n] -> [n]" in console.file.getvalue()


def test_uncopyable_module_error_suggests_a_fix():
    model = nn.Tanh()
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match="Pass a function that calls it"):
        check(model, SET)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, TypeError, "needs a spec"),
        ({"spec": SET, "examples": 0}, ValueError, "at least 1"),
        ({"spec": SET, "skip": ["gradient"]}, ValueError, "not 'gradient'"),
        ({"spec": SET, "backends": ["cuda"]}, ValueError, "not 'cuda'"),
        ({"spec": SET, "replay": Example(1, {"m": 3})}, ValueError, "on the same spec"),
        ({"spec": SET, "lengths": {"m": 3}}, ValueError, "names 'm'"),
        ({"spec": SET, "lengths": {"n": (3, 2)}}, ValueError, "least, greatest"),
        ({"spec": {"group": "S_n", "inputs": SET["inputs"]}}, commutant.SpecError, "needs 'outputs'"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, error, message):
    with pytest.raises(error, match=message):
        check(torch.tanh, **arguments)


def test_a_model_under_torch_compile_needs_no_spec():
    model = torch.compile(commutant.Linear("S_n", 1, 1, 2, 2), backend="eager")
    assert check(model, examples=3, backends=["torch"])["completeness"].status == "passed"
