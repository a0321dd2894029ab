"""The type checker, and the grouping of layers into programs."""

import pytest

from commutant_compiler.errors import SpecError
from commutant_compiler.frontend.build import build_graph
from commutant_compiler.ir.printing import format_statement
from commutant_compiler.ir.verify import verify_program

GROUP = {"n": "symmetric", "r": "symmetric", "m": {"within": "n"}, "unused": "symmetric"}
INPUTS = {
    "pair": {"axes": ["n", "n"], "channels": 4},
    "node": {"axes": ["n"], "channels": 4},
    "kind": {"axes": ["r"], "channels": 4},
    "narrow": {"axes": ["n"], "channels": 3},
    "inner": {"axes": ["n", "m"], "channels": 4},
    "whole": {"axes": [], "channels": 4},
    "label": {"axes": ["n"], "categories": 5},
}


def build_test_graph(layers, **overrides):
    return build_graph({"group": GROUP, "inputs": INPUTS, "layers": layers, **overrides})


def create_repeat(layers, times=2, **options):
    return {"repeat": {"times": times, "layers": layers, **options}}


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([{"linear": {"axes": ["unused"]}}], "no input has the axis 'unused'"),
        ([{"linear": {"axes": ["k"]}}], "no axis 'k'"),
        ([{"linear": {"axes": ["m", "n"]}}], "no 'n' comes before it"),
        ([{"linear": {"order": 2}}], "'order' is ambiguous"),
        ([{"linear": {"order": 0, "axes": []}}], "both"),
        ([{"add": "node"}], "`onto: 0` or `onto: 1`"),
        ([{"add": {"with": "node", "onto": 2}}], "`onto: 0` or `onto: 1`"),
        ([{"add": {"with": "whole", "onto": 0}}], "no axis to place"),
        ([{"add": "kind"}], "neither has all"),
        ([{"add": "narrow", "from": "node"}], "same number of channels"),
        (
            [{"linear": {"axes": ["n", "n", "m"]}}, {"add": {"with": "inner", "onto": [0, 2]}}],
            "`onto: [1, 2]`",
        ),
        (["add"], "needs another value"),
        ([{"relu": {}, "from": ["pair", "node"]}], "takes one value"),
        ([{"relu": {}, "from": "label"}], "`embedding` layer before it"),
        ([{"embedding": 4}], "takes labels"),
        ([{"instance_norm": {}, "from": "whole"}], "no axis to normalize"),
        ([{"relu": {}, "name": "pair"}], "already taken"),
        ([{"add": "later"}, {"relu": {}, "name": "later"}], "no input or earlier layer"),
        ([create_repeat([{"relu": {}, "name": "local"}]), {"add": "local"}], "no input or earlier layer"),
        ([create_repeat(["relu"], carry=["pair", "node"])], "one result"),
        ([create_repeat([{"linear": {"channels": 9}}], share=True)], "shares its weights"),
        ([create_repeat([{"relu": {}, "name": "h"}, {"concat": "h"}], times=40)], "channels, past the limit"),
        ([create_repeat([{"linear": {"channels": 2**20}}])], "parameters, past the limit"),
        ([create_repeat(["relu"], times=0)], "is an input of the model"),
        ([{"block": "absent"}], "no block is named"),
    ],
)
def test_invalid_compositions_are_rejected(layers, message):
    with pytest.raises(SpecError) as caught:
        build_test_graph(layers)
    assert message in str(caught.value)
    assert caught.value.file.startswith("spec['layers']")


def test_blocks_reject_recursion_and_excessive_expansion():
    with pytest.raises(SpecError, match="uses itself"):
        build_test_graph(["relu"], blocks={"a": [{"block": "b"}], "b": [{"block": "a"}]})
    doubling = {"b0": ["relu"]} | {f"b{i}": [{"block": f"b{i - 1}"}] * 2 for i in range(1, 40)}
    with pytest.raises(SpecError, match="16,384 layers"):
        build_test_graph([{"block": "b39"}], blocks=doubling)
    chain = {"b0": ["relu"]} | {f"b{i}": [{"block": f"b{i - 1}"}] for i in range(1, 2000)}
    with pytest.raises(SpecError, match="nesting"):
        build_test_graph([{"block": "b1999"}], blocks=chain)


def test_parameter_names_follow_the_spec_and_sharing():
    linear = {"linear": {"bias": False}}
    shared = {"block": {"use": "b", "share": True}}
    layers = ["relu", linear | {"name": "first"}, linear | {"name": "a.b"}, "relu", linear]
    layers += [create_repeat([linear]), create_repeat([linear], share=True), shared, {"block": "b"}, shared]
    assert [parameter.name for parameter in build_test_graph(layers, blocks={"b": [linear]}).parameters] == [
        "linear_first.weight",
        "linear_0.weight",
        "linear_1.weight",
        "repeat_0.0.linear_0.weight",
        "repeat_0.1.linear_0.weight",
        "repeat_1.linear_0.weight",
        "block_0.linear_0.weight",
        "block_1.linear_0.weight",
    ]


def get_group_kinds(model_graph):
    return [[node.kind for node in step.nodes] for step in model_graph.steps]


def test_elementwise_layers_are_fused_into_the_preceding_step():
    layers = ["linear", "relu", {"add": "pair"}, "layer_norm", "gelu", "dropout", "dropout", "tanh"]
    assert get_group_kinds(build_test_graph(layers)) == [
        ["linear", "relu", "add"],
        ["layer_norm", "gelu", "dropout"],
        ["dropout", "tanh"],
    ]


def test_a_value_with_another_reader_ends_its_step():
    layers = [{"linear": {}, "name": "h"}, {"relu": {}, "name": "a"}, {"add": "h", "name": "y"}]
    assert get_group_kinds(build_test_graph(layers)) == [["linear"], ["relu", "add"]]
    assert get_group_kinds(build_test_graph(layers, outputs=["a", "y"])) == [["linear"], ["relu"], ["add"]]
    assert get_group_kinds(build_test_graph(layers, outputs=["a"])) == [["linear", "relu"]]


def test_equal_steps_lower_once_and_programs_omit_value_names():
    layers = [{"relu": {}, "name": "secret 0"}]
    for depth in range(20):
        layers += ["linear", {"add": f"secret {depth}", "name": f"secret {depth + 1}"}]
    programs = [step.program(frozenset("n")) for step in build_test_graph(layers).steps[1:]]
    assert len(programs) == 20
    assert all(program is programs[0] for program in programs)
    assert "secret" not in "".join(map(format_statement, verify_program(programs[0]).statements))


@pytest.mark.parametrize("name", ["self", "sizes"])
def test_an_input_that_could_not_be_passed_by_name_is_rejected(name):
    with pytest.raises(SpecError, match=f"'{name}'.*\n.*Rename the input"):
        build_graph({"group": "S_n", "inputs": {name: {"order": 1, "channels": 1}}, "layers": ["relu"]})
