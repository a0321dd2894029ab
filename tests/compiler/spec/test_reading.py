"""Parsing of spec files and dicts, and the errors for invalid ones."""

import copy
import json
from pathlib import Path

import commutant_specs
import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commutant_compiler.errors import SpecError
from commutant_compiler.frontend.build import build_graph
from commutant_compiler.frontend.schema import json_schema
from commutant_compiler.spec.builtin import list_builtin_specs
from commutant_compiler.spec.document import read_document
from tests.fuzz.mutations import iter_entries

SPEC_HEADER = "group: S_n\ninputs:\n  x: {order: 2, channels: 4}\nlayers:\n"
FULL_SPEC = {
    "group": {"n": "symmetric", "m": {"within": "n"}},
    "inputs": {"x": {"axes": ["n", "n"], "channels": 4}, "t": {"axes": ["n", "m"], "categories": 3}},
    "blocks": {
        "short": ["tanh"],
        "long": {"inputs": ["a", "b"], "layers": [{"multiply": {"with": "b", "onto": [1]}}, {"add": "a"}]},
    },
    "layers": [
        {"embedding": 4, "from": "t"},
        {"linear": {"axes": ["n"], "reduce": "sum", "bias": False}, "name": "g"},
        {"mlp": {"hidden": [3], "activation": "gelu"}, "from": "x", "name": "h"},
        {"repeat": {"times": 2, "carry": ["h"], "layers": [{"block": {"use": "long", "with": "g"}}]}},
        {"block": "short"},
        {"dropout": 0.1},
        {"batch_norm": {"eps": 1e-3}},
        {"concat": ["h", "x"]},
        {"module": "own", "name": "y"},
    ],
    "outputs": ["y", "g"],
}


@pytest.fixture
def write_spec(tmp_path):
    def write(content):
        path = tmp_path / "model.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def capture_spec_error(source):
    with pytest.raises(SpecError) as caught:
        build_graph(source)
    return caught.value


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: f"---\n\n{text}\n\n...\n",
        lambda text: text.rstrip(),
    ],
)
def test_parsing_ignores_encoding_and_line_endings(write_spec, encode):
    text = SPEC_HEADER + "  - {relu: , name: größe}\n"
    assert build_graph(write_spec(encode(text))).spec == build_graph(write_spec(text)).spec


def test_yaml_is_version_1_2(write_spec):
    graph = build_graph(
        write_spec(SPEC_HEADER + "  - {layer_norm: {eps: 1e-3}, name: on}\n  - {add: on, name: no}\n")
    )
    assert graph.nodes[0].layer.eps == 0.001
    assert list(graph.outputs) == ["no"]


def test_anchors_and_merge_keys(write_spec):
    graph = build_graph(
        write_spec(SPEC_HEADER + "  - linear: &a {order: 1, channels: 3}\n  - linear: {<<: *a, order: 0}\n")
    )
    assert [(node.type.axes, node.type.channels) for node in graph.nodes] == [(("n",), 3), ((), 3)]


@pytest.mark.parametrize(
    ("layers", "line", "message"),
    [
        ("  - relu\n  - liner: {order: 1}\n", 6, "Did you mean 'linear'?"),
        ("  - ReLU\n", 5, "Did you mean 'relu'?"),
        ("  - linear:\n      order: 1\n      chanels: 3\n", 7, "Did you mean 'channels'?"),
        ("  - linear:\n    channels: 3\n", 6, "Indent it under 'linear'"),
        ("  - linear: {reduce: maen}\n", 5, "Did you mean 'mean'?"),
        ("  - linear: {channels: 0}\n", 5, "must be at least 1, but is 0"),
        ("  - linear: {channels: true}\n", 5, "must be an integer"),
        ("  - linear: {bias: no}\n", 5, "must be true or false"),
        ("  - linear: [16]\n", 5, "must be a mapping"),
        ("  - linear: 16\n", 5, "Write `linear: {channels: 16}`"),
        ("  - linear: {order:1}\n", 5, "a space after the colon, as in `order: 1`"),
        ("  - linear:\n      order: 1\n      name: h\n", 7, "Put it beside the layer"),
        ("  - pool: mean\n", 5, "Dense axes are pooled and broadcast by `linear`"),
        ("  - linear:\n      order: 1\n      order: 2\n", 7, "duplicate key 'order', first given on line 6"),
        ("  - relu: {}\n    tanh: {}\n", 6, "its own `-`"),
        ("  - {relu: {}, name: 7}\n", 5, "Put it in quotes"),
        ("  - {relu: {}, name: hidden}\n  - tanh:\n    from: hiden\n", 7, "Did you mean 'hidden'?"),
        ("  - repeat:\n      times: 2\n      layers:\n        - relu\n        - rleu\n", 9, "'relu'"),
        ("  - repeat: {layers: [relu]}\n", 5, "needs 'times'"),
        ("  - relu\noutput: [x]\n", 6, "Did you mean 'outputs'?"),
        ("  - relu\n  -\n", 6, "a layer must be"),
        ("  - linear: {order: 1\n", 6, "not valid YAML"),
        ("\t- relu\n", 5, "not tabs"),
        ("  - !!python/object/apply:os.getcwd []\n", 5, "not valid YAML"),
        ("  - &a [*a]\n", 5, "alias"),
        ("  - linear: {order: 1000000000000}\n", 5, "order 1,000,000,000,000 is past the limit"),
        ("  - linear: {order: 5}\n  - linear: {order: 5}\n", 6, "115,975 elements"),
        (
            "  - repeat: {times: 9999, layers: [repeat: {times: 9999, layers: [relu]}]}\n",
            5,
            "99,980,001 layers",
        ),
        ("  - " + "[" * 5000 + "]" * 5000 + "\n", 5, "past the limit of 64"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_give_file_line_cause_and_remedy(write_spec, layers, line, message):
    path = write_spec(SPEC_HEADER + layers)
    error = capture_spec_error(path)
    assert (error.file, error.line) == (str(path), line)
    assert message in str(error)
    assert error.remedy


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"- relu", "must be a mapping"),
        (b"group: \xff\xfe", "UTF-8"),
        (b"group: !!int x", "not valid YAML"),
        (b"a: 1\n---\nb: 2", "single document"),
        (b"#" * (2**20 + 1), "1,048,577 bytes"),
    ],
    ids=range(6),
)
def test_invalid_spec_files_are_rejected(write_spec, content, message):
    assert message in str(capture_spec_error(write_spec(content)))


def test_a_checkpoint_path_is_rejected_as_a_spec():
    assert "commutant.load" in capture_spec_error("model.safetensors").remedy


def test_an_alias_bomb_is_rejected_before_it_expands(write_spec):
    lines = ["a0: &a0 [x, x]"] + [f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]" for i in range(1, 50)]
    assert "past the limit of 1,000,000" in str(capture_spec_error(write_spec("\n".join(lines))))


def test_invalid_spec_sources_are_rejected():
    assert "Did you mean 'deepsets'?" in str(capture_spec_error("deepset"))
    assert "not its path" in str(capture_spec_error(SPEC_HEADER))
    assert "cannot be a list" in str(capture_spec_error([]))
    cyclic_spec = {}
    cyclic_spec["layers"] = [cyclic_spec]
    assert "nesting" in str(capture_spec_error(cyclic_spec))


def test_a_dict_gives_a_key_path_and_is_copied():
    spec = {"group": "S_n", "inputs": {"x": {"axes": ("n",), "channels": np.int64(2)}}, "layers": ["relu"]}
    graph = build_graph(spec)
    spec["layers"].append({"linear": {"chanels": 1}})
    assert str(capture_spec_error(spec)).startswith("spec['layers'][1]['linear']['chanels']: unknown key")
    assert json.loads(json.dumps(graph.spec)) == graph.spec
    assert graph.spec["layers"] == ["relu"]


@settings(max_examples=400)
@given(st.data())
def test_a_mutated_spec_compiles_or_raises_a_spec_error(data):
    spec = copy.deepcopy(FULL_SPEC)
    entries = list(iter_entries(spec))
    container, key = entries[data.draw(st.integers(0, len(entries) - 1))]
    edge_values = [
        None,
        -1,
        0,
        10**30,
        1.5,
        float("nan"),
        True,
        "",
        "n",
        "h",
        [],
        [[]],
        [0],
        {},
        {1: 2},
        {"x": None},
    ]
    container[key] = copy.deepcopy(data.draw(st.sampled_from(edge_values + [h[k] for h, k in entries])))
    try:
        graph = build_graph(spec)
    except SpecError as error:
        assert error.location and error.remedy
    else:
        jsonschema.Draft202012Validator(_read_committed_schema()).validate(graph.spec)


def _read_committed_schema():
    return json.loads((Path(commutant_specs.__file__).parent / "schema.json").read_text())


def test_the_committed_schema_is_current():
    assert _read_committed_schema() == json_schema(), "run: commutant schema > specs/schema.json"


@pytest.mark.parametrize("name", list_builtin_specs())
def test_builtin_specs_are_described_and_match_the_schema(name):
    assert list_builtin_specs()[name].read_text().startswith("# ")
    jsonschema.Draft202012Validator(json_schema()).validate(read_document(name)[0])


@pytest.mark.parametrize("layer", ["liner", "repeat", {"linear": {"chanels": 1}}, {"relu": {}, "tanh": {}}])
def test_the_schema_rejects_invalid_layers(layer):
    validator = jsonschema.Draft202012Validator(json_schema())
    assert validator.is_valid(FULL_SPEC)
    assert not validator.is_valid(FULL_SPEC | {"layers": [layer]})


def test_an_error_in_a_union_type_is_located_at_the_spec_key():
    spec = {
        "group": "S_n",
        "inputs": {"x": {"order": 2, "channels": 1}},
        "layers": [{"softmax": {"over": [-1]}}],
    }
    with pytest.raises(SpecError, match="at least 0") as caught:
        build_graph(spec)
    assert caught.value.file == "spec['layers'][0]['softmax']['over'][0]"
