"""What a package does beyond the built-in specs: kernels, unusual names, errors, and PyTorch's features."""

import ast
import shutil
from types import SimpleNamespace

import networkx as nx
import pytest
import safetensors.torch
import torch

import commutant
from commutant.export.vendored_runtime import tensor_files
from commutant.subgraphs import FindSubgraphs
from tests.builtin_specs import create_example_arguments, create_seeded_model
from tests.integration.subgraphs.test_search import FAMILIES, RING_MODEL
from tests.runtime.export import isolated_process
from tests.runtime.export.assertions import (
    assert_same_training,
    create_calls,
    find_imported_libraries,
    find_undefined_names,
)

SETS = {
    "group": "S_n",
    "inputs": {"x": {"order": 1, "channels": 2}},
    "layers": [{"linear": {"channels": 3}}, "tanh"],
}
GRAPHS = {
    "group": "S_n",
    "inputs": {"x": {"axes": ["n"], "channels": 2}, "edges": {"axes": ["n", "n"], "sparse": True}},
    "layers": [{"mlp": {"hidden": [], "bias": False}}, "propagate"],
}
ORBITS = {
    "group": {"p": {"generators": [[1, 0, 2]]}},
    "inputs": {"x": {"order": 1, "channels": 2}},
    "layers": ["linear"],
}
PATHS = GRAPHS | {
    "families": {"paths": {"paths": 3}},
    "layers": [{"linear": {"family": "paths", "bias": False}}],
}
RESIDUAL = SETS | {
    "layers": [
        {"mlp": {"hidden": []}, "name": "h"},
        {"linear": {}, "from": "h", "name": "mixed"},
        {"mlp": {"hidden": []}, "from": "h", "name": "g"},
        {"add": {}, "from": ["g", "mixed"]},
    ]
}
KEYED = {"x": SETS["inputs"]["x"], "key": {"order": 1, "values": "ordered"}}
RANKS = SETS | {"inputs": KEYED, "layers": [{"ranks": {}, "from": "key"}, {"mlp": {"hidden": []}}]}
ORDERED = SETS | {"inputs": KEYED, "layers": [{"linear": {"key": "key"}, "from": "x"}]}
PRODUCT = {
    "group": "S_n",
    "inputs": {"x": {"order": 2, "channels": 2}},
    "layers": [{"mlp": {"hidden": []}, "name": "h"}, {"contract": "ik,kj->ij", "from": ["h", "x"]}],
}
UNUSUAL_NAMES = [
    "class",
    "a\"\"\"b'''",
    "line\nimport os\r",
    "back\\",
    "{torch}",
    "é\u202e\U0001f600\u2028",
    "Model",
    "#",
    "a.b",
]


def save_checkpoint(model, directory):
    commutant.save(model, directory / "weights")
    return directory / "weights"


@pytest.mark.parametrize(
    ("spec", "backend", "libraries"),
    [
        (GRAPHS, "numba", {"numba", "llvmlite", "numpy"}),
        (SETS, "triton", {"triton"}),
        (ORBITS, "triton", {"triton"}),
        (GRAPHS, "triton", {"triton"}),
        pytest.param(ORBITS, "numba", {"numba", "llvmlite", "numpy"}, marks=pytest.mark.long),
    ],
)
def test_kernel_training_matches_the_library(
    export_package, run_with_kernels, tmp_path, spec, backend, libraries
):
    pytest.importorskip(backend)
    model, directory = create_seeded_model(spec, "torch"), export_package(spec, (backend,))
    assert find_imported_libraries(directory) == {"torch", *libraries} and not find_undefined_names(directory)
    assert_same_training(
        run_with_kernels, directory, model, create_calls(model)[-1:], tmp_path / "weights", backend
    )


def test_kernels_support_other_gradient_masks_and_second_derivatives(
    export_package, run_with_kernels, tmp_path
):
    pytest.importorskip("triton")
    model = create_seeded_model(SETS, "torch")
    arguments, directory = create_example_arguments(model), export_package(SETS, ("triton",))
    actual = run_with_kernels(
        "differentiate_twice", directory, save_checkpoint(model, tmp_path), "triton", {}, arguments
    )
    torch.testing.assert_close(actual, isolated_process.compute_second_derivatives(model, arguments))


def test_auto_selects_kernels_only_for_exported_dtypes(export_package, run_with_kernels, run_with_torch_only):
    edges = torch.tensor([[0, 1], [1, 2]])
    directory, names = export_package(GRAPHS, ("numba",)), {"x": torch.ones(2**17, 2), "edges": edges}
    built = "sorted(package.operators.step1_mlp.unpadded._callables)"
    call = f"(torch.no_grad()(package.Model().to(x.dtype))(x, edges).shape[0], {built})"
    assert run_with_torch_only("evaluate_expression", directory, call, names) == (2**17, ["torch"])
    shutil.copytree(directory, renamed := directory.with_name("renamed"))  # with its machine code
    assert run_with_kernels("evaluate_expression", renamed, call, names) == (2**17, ["numba"])
    names["x"] = names["x"].double()
    assert run_with_kernels("evaluate_expression", renamed, call, names) == (2**17, ["numba", "torch"])
    kind, text = run_with_kernels(
        "evaluate_expression", renamed, "package.Model('numba').double()(x, edges)", names
    )
    assert kind == "TypeError" and "--dtype float64" in text


@pytest.mark.parametrize("backend_variable", ["auto", "numba", "triton"])
def test_auto_ignores_a_backend_that_was_not_exported(
    export_package, run_with_torch_only, run_with_kernels, tmp_path, backend_variable
):
    model = create_seeded_model(GRAPHS, "torch").eval()
    arguments, path = create_example_arguments(model), save_checkpoint(model, tmp_path)
    for run, backends in [(run_with_torch_only, ()), (run_with_kernels, ("numba",))]:
        output, imported = run(
            "run_prepared", export_package(GRAPHS, backends), path, backend_variable, arguments
        )
        torch.testing.assert_close(output, model(**arguments))
        assert imported == list(backends)


def test_training_launches_the_same_programs_as_the_library(export_package, run_with_kernels):
    """The residual connection requests a backward program that accumulates."""
    pytest.importorskip("triton")
    model = create_seeded_model(RESIDUAL, "triton")
    arguments = create_example_arguments(model)
    actual = run_with_kernels(
        "list_package_kernel_calls", export_package(RESIDUAL, ("triton",)), "triton", arguments
    )
    assert actual == isolated_process.list_kernel_calls(model, arguments)
    assert "add" not in actual[1]


def test_spec_names_are_escaped_strings(export_package, run_with_torch_only, tmp_path):
    layers = [{"linear": {"channels": 2}, "name": f"{name}!"} for name in UNUSUAL_NAMES]
    spec = {
        "group": {"lambda": "symmetric", "torch": "symmetric", "STORE": {"cyclic": 3}},
        "inputs": {name: {"axes": ["lambda", "torch", "STORE"], "channels": 1} for name in UNUSUAL_NAMES},
        "blocks": {UNUSUAL_NAMES[1]: [{"module": UNUSUAL_NAMES[2]}]},
        "layers": [
            {"concat": {"with": UNUSUAL_NAMES[1:]}, "from": UNUSUAL_NAMES[0]},
            *layers,
            {"block": UNUSUAL_NAMES[1], "name": "def"},
        ],
        "outputs": [f"{UNUSUAL_NAMES[2]}!", f"{UNUSUAL_NAMES[5]}!", "def"],
    }
    model = commutant.compile(spec, "torch", {UNUSUAL_NAMES[2]: torch.nn.Linear(2, 2)})
    assert_same_training(
        run_with_torch_only, export_package(spec), model, create_calls(model, 2), tmp_path / "weights"
    )
    assert find_imported_libraries(export_package(spec)) == {"torch"}
    source = (export_package(spec) / "model.py").read_text("ascii")
    constants = {node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)}
    assert constants >= set(UNUSUAL_NAMES)


@pytest.mark.parametrize(
    "call",
    [
        "model(torch.ones(2, 3, 5))",
        "model(y=torch.ones(2, 3, 2))",
        "model(torch.ones(2, 3, 2).double())",
        "model(torch.ones(2, 3, 2), sizes={'n': [1, 4]})",
        "model(torch.ones(2, 3, 2), sizes={'m': [1, 2]})",
        "model(torch.ones(2, 3, 2), sizes=[1, 2])",
        "model.penalty()",
    ],
)
def test_invalid_call_raises_the_library_error(export_package, run_with_torch_only, call):
    expected = isolated_process.evaluate_expression(None, call, {"model": commutant.compile(SETS)})
    assert expected[0] in ("TypeError", "ValueError")
    assert (
        run_with_torch_only(
            "evaluate_expression", export_package(SETS), call.replace("model", "package.Model()"), {}
        )
        == expected
    )


def test_backend_that_was_not_exported_is_rejected(export_package, run_with_torch_only):
    kind, text = run_with_torch_only(
        "evaluate_expression", export_package(SETS), "package.Model('numba')", {}
    )
    assert kind == "ValueError" and "'auto', 'torch'" in text


def test_foreign_and_corrupt_checkpoints_are_rejected(export_package, run_with_torch_only, tmp_path):
    path = save_checkpoint(commutant.compile(SETS | {"layers": [*SETS["layers"], "relu"]}), tmp_path)

    def evaluate(expression):
        return run_with_torch_only("evaluate_expression", export_package(SETS), expression, {"path": path})

    assert "another spec" in evaluate("package.load(path)")[1]
    assert evaluate("list(package.Model().load_state_dict(package.read_state(path)))") == [[], []]
    original = save_checkpoint(commutant.compile(SETS), tmp_path).read_bytes()
    corruptions = [(b"F32", b"F64"), (b"F32", b"X32"), (b'"shape":[', b'"shape":{'), (b"[1,3]", b"[3,1]")]
    for content in (
        b"",
        original[:40],
        original[:-1],
        original + b"0",
        *(original.replace(*corruption) for corruption in corruptions),
    ):
        path.write_bytes(content)
        assert evaluate("package.load(path)")[0] == "CheckpointError"


@pytest.mark.parametrize("dtype", tensor_files.DTYPES.values(), ids=str)
def test_tensor_files_match_safetensors(dtype):
    shapes = {"scalar": (), "empty": (0, 3), "é": (3, 5)}
    tensors = {name: (9 * torch.rand(shape)).to(dtype) for name, shape in shapes.items()}
    tensors["odd"] = torch.ones(3, dtype=torch.uint8)
    torch.testing.assert_close(safetensors.torch.load(tensor_files.encode_tensors(tensors, {})), tensors)
    metadata, actual = tensor_files.decode_tensors(safetensors.torch.save(tensors, {"a": "b"}))
    torch.testing.assert_close(actual, tensors, rtol=0, atol=0)
    assert metadata == {"a": "b"}


def test_penalty_matches_the_library(export_package, run_with_torch_only, tmp_path):
    model = create_seeded_model("learned_symmetry")
    expression = "[(model.penalty().detach(), model.symmetry_errors()) for model in [package.load(path)]][0]"
    actual = run_with_torch_only(
        "evaluate_expression",
        export_package("learned_symmetry"),
        expression,
        {"path": save_checkpoint(model, tmp_path)},
    )
    torch.testing.assert_close(actual, (model.penalty(), model.symmetry_errors()))


def test_search_without_numpy_matches_the_library(export_package, run_with_torch_only, tmp_path):
    spec = RING_MODEL | {"families": FAMILIES | RING_MODEL["families"]}
    model, pairs = create_seeded_model(spec, "torch"), list(nx.gnp_random_graph(8, 0.45, seed=1).edges)
    graphs = [
        SimpleNamespace(x=torch.randn(8, 2), edge_index=torch.tensor(edges, dtype=torch.int64).view(-1, 2).T)
        for edges in (pairs, [])
    ]
    expression = "[package.FindSubgraphs()(graph).subgraphs for graph in graphs]"
    records = run_with_torch_only("evaluate_expression", export_package(spec), expression, {"graphs": graphs})
    torch.testing.assert_close(records, [FindSubgraphs(model)(graph).subgraphs for graph in graphs])
    calls = [*map(vars, graphs), vars(graphs[0]) | {"subgraphs": records[0]}]
    assert_same_training(run_with_torch_only, export_package(spec), model, calls, tmp_path / "weights")


@pytest.mark.parametrize(
    ("spec", "backends"), [(SETS, ()), (GRAPHS, ("numba",)), pytest.param(GRAPHS, (), marks=pytest.mark.long)]
)
def test_copies_compiles_and_exports(export_package, run_with_kernels, tmp_path, spec, backends):
    model = create_seeded_model(spec, "torch")
    arguments, path = create_example_arguments(model), save_checkpoint(model, tmp_path)
    actual = run_with_kernels(
        "copy_compile_and_export", export_package(spec, backends), path, *backends or ["auto"], arguments
    )
    expected = model(**arguments).detach()
    torch.testing.assert_close(actual, ([expected] * 4, [expected]))


@pytest.mark.long
@pytest.mark.parametrize(
    ("spec", "backend"),
    [
        (PATHS, "numba"),
        (RANKS, "numba"),
        (ORDERED, "numba"),
        (ORDERED, "triton"),
        (PRODUCT, "numba"),
        (PRODUCT, "triton"),
    ],
)
def test_searches_routines_scans_and_products_on_kernels(
    export_package, run_with_kernels, tmp_path, spec, backend
):
    pytest.importorskip(backend)
    model, directory = create_seeded_model(spec, "torch"), export_package(spec, (backend,))
    assert_same_training(
        run_with_kernels, directory, model, create_calls(model)[-1:], tmp_path / "weights", backend
    )
