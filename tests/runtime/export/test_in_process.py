"""Packages in a process that has the library, and other packages too."""

import importlib

import pytest
import torch

from tests.builtin_specs import create_example_arguments, create_seeded_model
from tests.fuzz.cases import assert_package_matches_the_definitions, random_trial
from tests.fuzz.sweeps import RANDOMS, counts, sweep


@pytest.fixture
def import_package(export_package, monkeypatch):
    def load(spec):
        monkeypatch.syspath_prepend(export_package(spec).parent)
        return importlib.import_module(export_package(spec).name)

    return load


@counts(6, 200)
def test_random_specs_match_the_definitions(import_package, count):
    trials = RANDOMS.map(random_trial)
    sweep(
        count, trials, lambda trial: assert_package_matches_the_definitions(trial, import_package(trial.spec))
    )


def test_each_package_has_its_own_operator_namespace(import_package):
    """A transform takes a sparse model through the operator that builds its tables."""
    for name in ("gcn", "gin", "gcn"):
        library, exported = create_seeded_model(name, "torch").eval(), import_package(name).Model().eval()
        exported.load_state_dict(library.state_dict())
        arguments = create_example_arguments(library)
        x = arguments.pop("x")
        gradients = [
            torch.func.grad(lambda x, m=model, inputs=arguments: m(x, **inputs).square().sum())(x)
            for model in (library, exported)
        ]
        torch.testing.assert_close(*gradients)


def test_gcn_uses_edge_weights(import_package):
    library, standalone = create_seeded_model("gcn", "torch").eval(), import_package("gcn").Model().eval()
    standalone.load_state_dict(library.state_dict())
    arguments = create_example_arguments(library)
    weights = torch.linspace(0.5, 2, arguments["edge_index"].shape[1]).requires_grad_()
    outputs = [model(**arguments, edge_weight=weights) for model in (library, standalone)]
    torch.testing.assert_close(*[(y, *torch.autograd.grad(y.square().sum(), weights)) for y in outputs])


@pytest.mark.long
def test_partly_padded_call_compiles_as_one_graph(import_package):
    model = import_package("exchangeable").Model()
    arguments = create_example_arguments(create_seeded_model("exchangeable"), padded=True)
    arguments["sizes"].popitem()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    torch.testing.assert_close(compiled(**arguments), model(**arguments))
