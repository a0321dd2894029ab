"""Each kind of layer against its PyTorch equivalent, and padded batches against unpadded runs."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import commutant
from commutant_compiler.frontend.layer_groups import ProgramGroup
from commutant_compiler.ir.verify import verify_program
from commutant_compiler.layers.dense.activations import ACTIVATIONS

PAIRS = {"x": {"order": 2, "channels": 3}}


def build_model(layers, inputs=PAIRS, group="S_n", modules=None, **spec_fields):
    torch.manual_seed(0)
    model = commutant.compile(
        {"group": group, "inputs": inputs, "layers": layers, **spec_fields}, "torch", modules
    )
    for step in (step for step in model.graph.steps if isinstance(step, ProgramGroup)):
        for training in (False, True):
            verify_program(step.program(frozenset(model.graph.group.axes), training))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return model.double()


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def assert_same_function(function, reference, x, parameters=()):
    x = x.detach().requires_grad_()
    y, expected = function(x), reference(x)
    assert_close(y, expected)
    grad_output, leaves = torch.randn_like(y), [x, *parameters]
    assert_close(*(torch.autograd.grad(result, leaves, grad_output) for result in (y, expected)))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_match_torch_on_extreme_values(name):
    model = build_model([name], {"x": {"order": 1, "channels": 1}})
    x = torch.tensor([-1e30, -800, -3, -1e-9, 0, 0.5, 30, 800, 1e30], dtype=torch.float64).view(1, -1, 1)
    assert_same_function(model, getattr(functional, name), x)
    assert model(torch.full((1, 1, 1), torch.nan, dtype=torch.float64)).isnan().all()


def test_maximum_matches_torch_on_infinities_and_nan():
    vector = {"order": 1, "channels": 1}
    values = torch.tensor([-torch.inf, -1, 0, 2, torch.inf, torch.nan], dtype=torch.float64)
    x, v = (column.view(1, -1, 1) for column in torch.cartesian_prod(values, values).unbind(1))
    model = build_model([{"maximum": "v"}], {"x": vector, "v": vector})
    assert_close(model(x, v), torch.maximum(x, v), equal_nan=True)


def test_activation_options():
    model = build_model([{"leaky_relu": 0.2}, {"elu": {"alpha": 2}}])
    assert_same_function(model, lambda x: functional.elu(functional.leaky_relu(x, 0.2), 2), randn(2, 3, 3, 3))


def test_mlp():
    model = build_model([{"mlp": {"hidden": [5, 4], "channels": 2, "activation": "silu"}}])
    w0, b0, w1, b1, w2, b2 = model.parameters()

    def run_reference(x):
        return functional.silu(functional.silu(x @ w0 + b0) @ w1 + b1) @ w2 + b2

    assert_same_function(model, run_reference, randn(2, 3, 3, 3), model.parameters())


def test_layer_and_instance_norm():
    x = randn(2, 4, 4, 3) + 1000
    model = build_model(["layer_norm"])
    scale, shift = model.parameters()
    assert_same_function(model, lambda x: functional.layer_norm(x, [3], scale, shift), x, [scale, shift])
    model = build_model([{"instance_norm": {"affine": False}}])
    assert_same_function(model, lambda x: functional.instance_norm(x.movedim(-1, 1)).movedim(1, -1), x)


def test_batch_norm_uses_only_valid_entries():
    model = build_model([{"batch_norm": {"momentum": 0.3}}])
    reference = nn.BatchNorm1d(3, momentum=0.3).double()
    reference.weight, reference.bias = model.parameters()
    sizes = torch.tensor([2, 0, 3])
    rows = torch.arange(3) < sizes[:, None]
    valid_mask = rows[:, :, None] & rows[:, None, :]

    def run_valid_entries(x):
        return model(x, sizes={"n": sizes})[valid_mask]

    for training in (True, True, False):
        x = torch.where(valid_mask[..., None], randn(3, 3, 3, 3), torch.nan)
        model.train(training), reference.train(training)
        assert_same_function(run_valid_entries, lambda x: reference(x[valid_mask]), x, model.parameters())
        assert_close(list(model.buffers()), [reference.running_mean, reference.running_var])


def test_batch_norm_skips_statistics_updates_with_too_few_entries():
    model = build_model(["batch_norm"])
    model(randn(0, 2, 2, 3))
    model(randn(2, 2, 2, 3), sizes={"n": [0, 0]})
    assert model.batch_norm_0.running_mean.eq(0).all()
    assert model(randn(1, 1, 1, 3)).isfinite().all()
    assert model.batch_norm_0.running_var.eq(1).all()


def test_instance_norm_weighs_the_entries_of_unequal_sets_equally():
    group = {"n": "symmetric", "m": {"within": "n"}}
    model = build_model(
        [{"instance_norm": {"affine": False}}], {"x": {"axes": ["n", "m"], "channels": 2}}, group
    )
    x = randn(1, 3, 3, 2)
    y = model(x, sizes={"n": [2], "m": [[1, 3, -77]]})
    expected = functional.batch_norm(torch.cat([x[0, 0, :1], x[0, 1]]), None, None, training=True)
    assert_close(torch.cat([y[0, 0, :1], y[0, 1]]), expected)


@pytest.mark.parametrize(
    ("axes", "onto", "view"),
    [
        ([], None, lambda v: v[:, None, None, None]),
        (["r"], None, lambda v: v[:, None, None]),
        (["n"], 0, lambda v: v[:, :, None, None]),
        (["n"], 1, lambda v: v[:, None, :, None]),
        (["n", "n"], None, lambda v: v[:, :, :, None]),
        (["r", "n"], [2, 0], lambda v: v.transpose(1, 2)[:, :, None]),
        (["r", "n", "n"], None, lambda v: v.movedim(1, 3)),
        (["n", "n", "r"], [1, 0, 2], lambda v: v.transpose(1, 2)),
    ],
)
@pytest.mark.parametrize("channels", [1, 4])
def test_joins_broadcast(axes, onto, view, channels):
    inputs = {"x": {"axes": ["n", "n", "r"], "channels": 4}, "v": {"axes": axes, "channels": channels}}
    joins = ["add", "multiply", "concat"]
    layers = [{join: {"with": "v", "onto": onto}, "from": "x", "name": join} for join in joins]
    x, v = randn(2, 3, 3, 5, 4), randn(2, *({"n": 3, "r": 5}[axis] for axis in axes), channels)
    joined = torch.cat([x, view(v).expand(2, 3, 3, 5, -1)], -1)
    expected = {"add": x + view(v), "multiply": x * view(v), "concat": joined}
    assert_close(build_model(layers, inputs, "S_n x S_r", outputs=joins)(v=v, x=x), expected)


def test_the_smaller_value_may_come_first():
    inputs = {"v": {"order": 1, "channels": 3}, **PAIRS}
    v, x = randn(2, 4, 3), randn(2, 4, 4, 3)
    assert_close(
        build_model(["tanh", {"add": {"with": "x", "onto": 1}}], inputs)(v, x), x + v.tanh()[:, None]
    )


@pytest.mark.parametrize("share", [False, True])
def test_repeat_with_a_gate_and_a_module(share):
    body = [
        {"linear": {"order": 1, "channels": 3}, "from": "h"},
        {"sigmoid": {}, "name": "gate"},
        {"module": "update", "from": "h"},
        {"multiply": {"with": "gate", "onto": 0}},
        {"add": {"with": "h"}},
    ]
    repeat = {"repeat": {"times": 3, "carry": ["h"], "share": share, "layers": body}}
    update = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 3))
    model = build_model([{"tanh": {}, "name": "h"}, repeat], modules={"update": update})

    def run_reference(x):
        h, gate = x.tanh(), commutant.Linear("S_n", 2, 1, 3, 3, backend="torch")
        for iteration in range(3):
            weights = model.get_submodule("repeat_0.linear_0" if share else f"repeat_0.{iteration}.linear_0")
            gate.weight, gate.bias = weights.weight, weights.bias
            h = update(h.clone()) * gate(h).sigmoid()[:, :, None] + h
        return h

    assert_same_function(model, run_reference, randn(2, 4, 4, 3), model.parameters())


def test_repeat_carries_several_values_into_a_block():
    body = [{"block": {"use": "gated", "with": "b"}, "from": "a", "name": "a"}, {"add": "b"}]
    layers = [
        {"tanh": {}, "name": "a"},
        {"sigmoid": {}, "name": "b"},
        {"repeat": {"times": 2, "carry": ["a", "b"], "layers": body}},
    ]
    blocks = {"gated": {"inputs": ["p", "q"], "layers": [{"multiply": "q"}, {"add": ["p", "x"]}]}}
    x = randn(1, 2, 2, 3)
    a, b = x.tanh(), x.tanh().sigmoid()
    for _ in range(2):
        a = a * b + a + x
        b = a + b
    assert_close(build_model(layers, blocks=blocks, outputs=["a", "b"])(x), {"a": a, "b": b})


def test_carried_value_is_updated_in_a_nested_repeat():
    inner = {"repeat": {"times": 2, "carry": ["x"], "layers": [{"tanh": {}, "from": "x"}]}}
    model = build_model([{"repeat": {"times": 2, "carry": ["x"], "layers": [inner, "sigmoid"]}}])
    x = randn(1, 2, 2, 3)
    assert_close(model(x), x.tanh().tanh().sigmoid().tanh().tanh().sigmoid())


def test_embedding_validates_only_unpadded_labels():
    model = build_model([{"embedding": 2}], {"atoms": {"order": 1, "categories": 4}})
    labels = torch.tensor([[3, 0, -5]], dtype=torch.int32)
    expected = functional.pad(model.embedding_0.weight[[3, 0]], (0, 0, 0, 1))
    assert_close(model(labels, sizes={"n": [2]})[0], expected)
    with pytest.raises(ValueError, match="input 'atoms' holds -5, outside 0 to 3"):
        model(labels)
    with pytest.raises(TypeError, match="integer labels"):
        model(labels.double())


def test_dropout_applies_only_in_training_mode():
    model, x = build_model([{"dropout": 0.25}]), torch.ones(8, 9, 9, 3, dtype=torch.float64)
    y = model(x)
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert 0.2 < y.eq(0).double().mean() < 0.3
    assert model.eval()(x).equal(x)


class NormalizedLinear(nn.Linear):
    """Returns NaN for a zero input, which reveals zero padding that propagates into a gradient."""

    def forward(self, x):
        return super().forward(x / x.norm(dim=-1, keepdim=True))


@pytest.mark.parametrize(
    "layers",
    [
        ["linear", "softplus", {"add": "x"}],
        ["sigmoid"],
        ["mlp"],
        ["layer_norm"],
        ["instance_norm"],
        ["batch_norm"],
        ["dropout"],
        [{"linear": {"order": 0}}, {"concat": "x"}, "dropout"],
        [{"module": "own"}],
        ["linear", {"module": "own"}],
    ],
    ids=str,
)
def test_padded_batch_matches_unpadded_runs_and_zeroes_padding(layers):
    model = build_model(
        layers, modules={"own": NormalizedLinear(3, 3)} if {"module": "own"} in layers else None
    ).eval()
    sizes = [0, 2, 3, 1]
    parts = [randn(1, n, n, 3).requires_grad_() for n in sizes]

    def pad_and_concat(tensors, value):
        pads = [(0, 0, 0, 4 - n, 0, 4 - n) for n in sizes]
        return torch.cat([functional.pad(t, pad, value=value) for t, pad in zip(tensors, pads, strict=True)])

    x = pad_and_concat(parts, torch.nan).detach().requires_grad_()
    y, unpadded_outputs = model(x, sizes={"n": sizes}), [model(part) for part in parts]
    assert_close(y, pad_and_concat(unpadded_outputs, 0))
    grad_outputs = [torch.randn_like(result) for result in unpadded_outputs]
    actual = torch.autograd.grad(y, [x, *model.parameters()], pad_and_concat(grad_outputs, torch.nan))
    expected = torch.autograd.grad(unpadded_outputs, [*parts, *model.parameters()], grad_outputs)
    assert_close(actual, (pad_and_concat(expected[:4], 0), *expected[4:]))


class ChannelBatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.flatten(0, -2)).view_as(x)


@pytest.mark.parametrize("length", [5, 20])
def test_module_receives_only_valid_entries(length):
    sizes, norm = [3, 5], ChannelBatchNorm(3, affine=False)
    reference = nn.BatchNorm1d(3, affine=False).double()
    model, x = build_model([{"module": "own"}], modules={"own": norm}), randn(2, length, length, 3)

    def select_valid(tensor):
        return torch.cat([part[:n, :n].flatten(0, 1) for part, n in zip(tensor, sizes, strict=True)])

    assert_close(select_valid(model(x, sizes={"n": sizes})), reference(select_valid(x)))
    assert_close(norm.running_var, reference.running_var)


@pytest.mark.parametrize("mode", ["compile", "export", "vmap", "meta"])
def test_module_on_padded_batch_under_transforms(mode):
    model = build_model([{"module": "own"}], modules={"own": nn.Linear(3, 3)})
    x, sizes = randn(2, 4, 4, 3), {"n": torch.tensor([1, 3])}
    expected = model(x, sizes=sizes)
    if mode == "meta":
        assert model.to("meta")(x.to("meta"), sizes=sizes).shape == expected.shape
    elif mode == "vmap":
        run = torch.vmap(lambda x, n: model(x[None], sizes={"n": n[None]})[0])
        assert_close(run(x, sizes["n"]), expected)
    elif mode == "compile":
        assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x, sizes=sizes), expected)
    else:
        program = torch.export.export(model, (x,), {"sizes": {"n": torch.tensor([4, 2])}})
        assert_close(program.module()(x, sizes=sizes), expected)


def test_invalid_module_errors_name_the_module():
    layers = [{"module": "update"}]
    with pytest.raises(commutant.SpecError, match=r"(?s)'update' is not given.*Did you mean 'updte'"):
        build_model(layers, modules={"updte": nn.ReLU()})
    with pytest.raises(ValueError, match="'spare', which no"):
        build_model(layers, modules={"update": nn.ReLU(), "spare": nn.ReLU()})
    with pytest.raises(ValueError, match=r"'update' returned shape \[1, 2, 2, 5\].*\[1, 2, 2, 3\]"):
        build_model(layers, modules={"update": nn.Linear(3, 5)})(randn(1, 2, 2, 3))
