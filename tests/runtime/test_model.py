"""A model as a PyTorch module: its calls, its errors, and PyTorch integration."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import commutant
from tests.reference import oracle

NESTED = {"n": "symmetric", "m": {"within": "n"}}
MIXED = {
    "group": "S_n",
    "inputs": {"x": {"order": 2, "channels": 3}, "atom type": {"order": 1, "categories": 4}},
    "layers": [
        {"embedding": 2, "from": "atom type"},
        {"concat": {"with": "x", "onto": 0}},
        {"linear": {"order": 1, "channels": 4}},
        "batch_norm",
        "gelu",
        {"dropout": 0.0},
        {"module": "own", "name": "nodes"},
        {"linear": {"order": 0}, "name": "graph"},
    ],
    "outputs": ["nodes", "graph"],
}


@pytest.fixture
def model():
    torch.manual_seed(0)
    return commutant.compile(MIXED, "torch", {"own": torch.nn.Linear(4, 4)})


def create_batch(batch_size=2, n=3):
    return torch.randn(batch_size, n, n, 3), torch.randint(4, (batch_size, n))


def test_importing_the_package_does_not_import_torch():
    code = (
        "import sys, commutant; commutant.SpecError; commutant.json_schema(); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("name", ["deepsets", "ign", "ign3", "exchangeable", "double_equivariant"])
def test_builtin_specs_train_every_parameter(name):
    torch.manual_seed(0)
    model = commutant.compile(name, "torch")
    (x,) = model.graph.inputs.values()
    model(torch.randn(2, *[4] * len(x.axes), x.channels), sizes={"n": [4, 3]}).square().sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())


@pytest.mark.parametrize("reduce", ["mean", "sum"])
def test_linear_matches_the_oracle_with_garbage_in_inner_sizes(reduce):
    layer = commutant.Linear(
        NESTED, ["n", "m"], ("n", "m", "m"), 2, 3, reduce=reduce, backend="torch"
    ).double()
    torch.nn.init.normal_(layer.bias)
    x = torch.randn(2, 2, 3, 2, dtype=torch.float64)
    sizes = {"n": torch.tensor([1, 2]), "m": torch.tensor([[2, 0], [0, 3]])}
    axes = ("n", "m"), ("n", "m", "m")
    expected = oracle.linear(layer.graph.group, *axes, x, layer.weight, layer.bias, reduce, sizes)
    assert_close(layer(x, sizes={"m": [[2, 999], [0, 3]], "n": [1, 2]}), expected)


def test_linear_exposes_weight_and_bias():
    layer = commutant.Linear("S_n", 2, 2, 16, 32)
    assert (layer.in_channels, layer.out_channels) == (16, 32)
    assert {name: p.shape for name, p in layer.state_dict().items()} == {
        "weight": (15, 16, 32),
        "bias": (2, 32),
    }
    assert repr(layer) == "Linear([n, n] with 16 channels -> [n, n] with 32 channels, 15 maps, bias=True)"
    assert commutant.Linear("S_n", 1, 0, 1, 1, bias=False).bias is None
    with pytest.raises(ValueError, match="Did you mean 'triton'"):
        layer.backend = "trition"


@pytest.mark.parametrize("n", [2, 5, 40])
def test_initial_weights_keep_the_variance_over_ten_layers(n):
    torch.manual_seed(0)
    layers = [commutant.Linear("S_n", 2, 2, 32, 32, backend="torch") for _ in range(10)]
    assert 0.1 < torch.nn.Sequential(*layers)(torch.randn(4, n, n, 32)).var() < 10


@pytest.mark.parametrize(("batch_size", "n"), [(0, 3), (2, 0), (2, 1)])
@pytest.mark.parametrize("padded", [False, True])
def test_empty_and_single_inputs(model, batch_size, n, padded):
    y = model(*create_batch(batch_size, n), sizes={"n": [n] * batch_size} if padded else None)
    assert (y["nodes"].shape, y["graph"].shape) == ((batch_size, n, 4), (batch_size, 4))
    y["graph"].sum().backward()
    assert all(
        t.isfinite().all() for t in (*y.values(), *model.buffers(), *(p.grad for p in model.parameters()))
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, x, t: m(x), TypeError, "not given its input 'atom type'"),
        (lambda m, x, t: m(x, t, x=x), TypeError, "both by position and by name"),
        (lambda m, x, t: m(x, t, size={}), TypeError, "Did you mean 'sizes'?"),
        (lambda m, x, t: m(x, t, {"n": [1, 2]}), TypeError, "sizes={...}"),
        (lambda m, x, t: m(x.numpy(), t), TypeError, "input 'x' must be a torch.Tensor"),
        (lambda m, x, t: m(x.long(), t), TypeError, "input 'x' must hold floating-point"),
        (lambda m, x, t: m(x.to_sparse(), t), TypeError, "input 'x' must be dense"),
        (lambda m, x, t: m(x.double(), t), TypeError, "input 'x' has dtype torch.float64"),
        (lambda m, x, t: m(x, t.to("meta")), ValueError, "input 'atom type' is on meta"),
        (lambda m, x, t: m(x[0], t), ValueError, "needs 4: [batch, n, n, 3]"),
        (lambda m, x, t: m(x[..., :2], t), ValueError, "input 'x' has 2 channels, but needs 3"),
        (lambda m, x, t: m(x[:, :2], t), ValueError, "size 3 on axis 'n' (dimension 2), but dimension 1"),
        (lambda m, x, t: m(x, t[:1]), ValueError, "'atom type' has size 1 on axis 'batch'"),
        (lambda m, x, t: m(x, t, sizes=[1, 2]), TypeError, "must be a dict"),
        (lambda m, x, t: m(x, t, sizes={"N": [1, 2]}), ValueError, "Did you mean 'n'?"),
        (lambda m, x, t: m(x, t, sizes={"n": [1]}), ValueError, "has shape [1], but needs [2]"),
        (lambda m, x, t: m(x, t, sizes={"n": [1, [2]]}), ValueError, "nested lists"),
        (lambda m, x, t: m(x, t, sizes={"n": [1.5, 2]}), TypeError, "must hold integers"),
        (lambda m, x, t: m(x, t, sizes={"n": [1, 4]}), ValueError, "sizes['n'] holds 4, outside 0 to 3"),
        (lambda m, x, t: m(x, t, sizes={"n": [-1, 2]}), ValueError, "holds -1"),
    ],
)
def test_invalid_call_errors_name_the_cause(model, call, error, message):
    with pytest.raises(error) as caught:
        call(model, *create_batch())
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("channels", "shape", "suffix"),
    [
        (8, (5, 5, 8), "add a batch dimension with .unsqueeze(0)"),
        (8, (2, 8, 5, 5), "use .movedim(1, -1)"),
        (1, (2, 5, 5), "add a last dimension with .unsqueeze(-1)"),
        (8, (2, 5, 4, 8), "for [batch, n, n, 8]"),
    ],
)
def test_common_shape_errors_suggest_a_fix(channels, shape, suffix):
    with pytest.raises(ValueError) as caught:
        commutant.Linear("S_n", 2, 0, channels, 1)(torch.zeros(shape))
    assert str(caught.value).endswith(suffix)


def test_editing_a_models_spec_changes_no_model():
    model = commutant.compile("ign")
    spec = model.graph.spec
    spec["inputs"]["x"]["channels"] = 3
    assert commutant.compile(spec).graph.inputs["x"].channels == 3
    for unchanged in (model, commutant.compile("ign")):
        assert unchanged.graph.spec["inputs"]["x"]["channels"] == 8


def test_linear_takes_a_device_and_a_dtype():
    layer = commutant.Linear("S_n", 1, 1, 2, 3, device="meta", dtype=torch.float64)
    assert {(p.device.type, p.dtype) for p in layer.parameters()} == {("meta", torch.float64)}


def test_a_finite_axis_has_a_fixed_size():
    spec = {"group": {"t": {"cyclic": 6}}, "inputs": {"x": {"order": 1, "channels": 1}}, "layers": ["relu"]}
    with pytest.raises(ValueError, match="size 5 on axis 't', which the group fixes at 6"):
        commutant.compile(spec)(torch.zeros(1, 5, 1))
    with pytest.raises(ValueError, match="cannot be padded"):
        commutant.compile(spec)(torch.zeros(1, 6, 1), sizes={"t": [5]})


def test_copies_after_a_call_are_equal_and_independent(model):
    x, labels = create_batch()
    model(x, labels)
    expected = model.eval()(x, labels)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.reset_parameters()
    assert model.batch_norm_0.running_mean.eq(0).all()
    assert not model(x, labels)["graph"].allclose(expected["graph"])
    for other in copies:
        assert_close(other(x, labels), expected, rtol=0, atol=0)
        assert_close(other.double()(x.double(), labels), expected, check_dtype=False, rtol=1e-4, atol=1e-5)


def test_pickle_loads_after_its_model_is_deleted():
    layer, x = commutant.Linear("S_gone", 1, 2, 2, 2, backend="torch"), torch.randn(1, 3, 2)
    expected, pickled = layer(x).detach(), pickle.dumps(layer)
    del layer
    assert_close(pickle.loads(pickled)(x), expected)


def test_torch_compile_traces_the_first_call_without_graph_breaks(model):
    torch.compiler.reset()
    reference = copy.deepcopy(model)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for n in (3, 5):
        inputs, sizes = create_batch(2, n), {"n": torch.tensor([2, n])}
        assert_close(compiled(*inputs, sizes=sizes), reference(*inputs, sizes=sizes))
    assert_close(model.state_dict(), reference.state_dict())
    with pytest.raises(RuntimeError, match="out of range"):
        compiled(*inputs, sizes={"n": torch.tensor([2, 6])})


def test_one_trace_can_call_a_layer_with_and_without_sizes():
    layer = commutant.Linear("S_traced", 1, 1, 2, 2, backend="torch")
    x, sizes = torch.randn(1, 3, 2), torch.tensor([2])

    def call_with_and_without_sizes(x):
        return layer(x) + layer(x, sizes={"traced": sizes})

    assert_close(
        torch.compile(call_with_and_without_sizes, fullgraph=True, backend="eager")(x),
        call_with_and_without_sizes(x),
    )


def test_per_sample_gradients_with_sizes(model):
    weights, (x, labels), sizes = dict(model.eval().named_parameters()), create_batch(), torch.tensor([2, 3])

    def compute_loss(weights, x, labels, size):
        arguments = (x[None], labels[None]), {"sizes": {"n": size[None]}}
        return torch.func.functional_call(model, weights, *arguments)["graph"].square().sum()

    actual = torch.func.vmap(torch.func.grad(compute_loss), (None, 0, 0, 0))(weights, x, labels, sizes)
    expected = torch.autograd.grad(compute_loss(weights, x[0], labels[0], sizes[0]), weights.values())
    assert_close([gradient[0] for gradient in actual.values()], list(expected))


def test_autocast_runs_steps_in_its_dtype(model):
    inputs = create_batch()
    with torch.autocast("cpu", torch.bfloat16):
        y = model(*inputs)["graph"]
    assert y.dtype is torch.bfloat16
    assert_close(y.float(), model(*inputs)["graph"], rtol=0.1, atol=0.05)
    y.sum().backward()
    assert all(p.grad.dtype is torch.float32 for p in model.parameters())


def test_the_meta_device():
    with torch.device("meta"):
        model = commutant.compile("deepsets")
        assert model(torch.empty(2, 5, 3), sizes={"n": [1, 5]}).shape == (2, 1)
    model.to_empty(device="cpu").reset_parameters()
    assert model(torch.randn(2, 5, 3)).isfinite().all()
