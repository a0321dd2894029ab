"""Each mutation of a built-in spec or its checkpoint either works or raises a commutant error."""

import json
from contextlib import nullcontext
from functools import cache
from unittest import mock

import pytest
import torch

import commutant
from commutant_compiler.explain.explanation import explain_graph
from commutant_compiler.explain.json_form import to_json
from commutant_compiler.explain.text_form import to_text
from commutant_compiler.frontend.build import build_graph
from commutant_compiler.frontend.layer_groups import ProgramGroup
from commutant_compiler.ir.verify import verify_program
from commutant_compiler.spec.builtin import list_builtin_specs
from tests.fuzz.mutations import corrupt_bytes, mutate_data, read_builtin_spec
from tests.fuzz.sweeps import RANDOMS, counts, sweep

parametrize_builtin_specs = pytest.mark.parametrize("name", list_builtin_specs())


def create_placeholder_modules(graph):
    return {node.layer.use: torch.tanh for node in graph.nodes if node.kind == "module"}


def assert_compiles_or_raises_spec_error(source, explain=False):
    try:
        graph = build_graph(source)
    except commutant.SpecError as error:
        assert error.location and error.cause and error.remedy
        return
    with torch.device("meta"):
        commutant.Model(graph, modules=create_placeholder_modules(graph))
    for program in {step.program() for step in graph.steps if isinstance(step, ProgramGroup)}:
        verify_program(program)
    if explain:
        explanation = explain_graph(graph, "spec")
        assert json.loads(to_json(explanation))["layers"] and to_text(explanation, False)


@parametrize_builtin_specs
@counts(5, 300)
def test_mutated_specs(name, count):
    specs = RANDOMS.map(lambda random: mutate_data(random, read_builtin_spec(name)))
    sweep(count, specs, lambda spec: assert_compiles_or_raises_spec_error(spec, explain=count > 100))


@parametrize_builtin_specs
@counts(2, 200)
def test_corrupted_spec_files(name, count, tmp_path):
    lines = list_builtin_specs()[name].read_bytes().splitlines(keepends=True)
    content = b"".join(line for line in lines if not line.startswith(b"#"))

    def check_case(corrupted):
        (tmp_path / "spec.yaml").write_bytes(corrupted)
        assert_compiles_or_raises_spec_error(tmp_path / "spec.yaml")

    sweep(count, RANDOMS.map(lambda random: corrupt_bytes(random, content, len(content))), check_case)


@cache
def build_model(name):
    graph = build_graph(name)
    return commutant.Model(graph, modules=create_placeholder_modules(graph))


def replace_header(content, change):
    """A safetensors file starts with the length of its JSON header."""
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.dumps(change(json.loads(content[8:end])), default=str).encode()
    return len(header).to_bytes(8, "little") + header + content[end:]


def mutate_checkpoint(random, content):
    def mutate_spec(header):
        metadata = header["__metadata__"]
        spec = json.dumps(mutate_data(random, json.loads(metadata["spec"])), default=str, skipkeys=True)
        return header | {"__metadata__": metadata | {"spec": spec}}

    def mutate_entry(header):
        key = random.choice(["__metadata__", random.choice(list(header))])
        return header | {key: {str(name): value for name, value in mutate_data(random, header[key]).items()}}

    def mutate_dtype(header):
        key = random.choice([key for key in header if key != "__metadata__"])
        dtype, ratio = random.choice(
            [("I32", 1), ("U32", 1), ("F16", 2), ("F8_E4M3", 4), ("F4", 8), ("BOOL", 4)]
        )
        *rows, last = header[key]["shape"]
        return header | {key: header[key] | {"dtype": dtype, "shape": [*rows, last * ratio]}}

    if change := random.choice([mutate_spec, mutate_entry, mutate_dtype, None, None]):
        return replace_header(content, change)
    return corrupt_bytes(
        random, content, random.choice([8, int.from_bytes(content[:8], "little"), len(content)])
    )


@parametrize_builtin_specs
@counts(3, 200)
def test_a_mutated_checkpoint_is_rejected_or_is_the_same_model(name, count, tmp_path):
    model, path = build_model(name), tmp_path / "model.safetensors"
    commutant.save(model, path)
    content = path.read_bytes()

    def check_case(random):
        path.write_bytes(mutate_checkpoint(random, content))
        verify_checksum = random.choice([True, False])  # without the checksum, the later checks are reached
        try:
            with nullcontext() if verify_checksum else mock.patch("commutant.checkpoints.require_checksum"):
                loaded = commutant.load(path, modules=create_placeholder_modules(model.graph))
        except (commutant.CheckpointError, commutant.SpecError) as error:
            assert str(path) in str(error)
            return
        if verify_checksum:
            assert loaded.graph.spec == model.graph.spec and loaded.training
            assert all(map(torch.equal, loaded.state_dict().values(), model.state_dict().values()))

    sweep(count, RANDOMS, check_case)
