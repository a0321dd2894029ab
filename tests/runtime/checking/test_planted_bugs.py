"""Each model with an injected bug fails the property that the bug violates."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

import commutant
from commutant.checking import CheckFailed, Example, check
from commutant.execution.executor import Executor
from commutant_compiler.layers.dense import linear
from tests.runtime.checking.specs import GRAPH, NESTED, POOLED, SET, create_linear_spec, create_signature_spec


def get_check_failure(model, spec=None, **options):
    with pytest.raises(CheckFailed) as caught:
        check(model, spec, **options)
    return caught.value


def create_positions(x):
    return torch.arange(x.shape[1], dtype=x.dtype)[:, None]


def compute_valid_mask(x, sizes):
    return create_positions(x) < (sizes["n"][:, None, None] if sizes else x.shape[1])


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, error):
        ctx.derivative = x.cos() * (1 + error)
        return x.sin()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.derivative, None


def average_over_padding(x, sizes=None):
    return torch.where(compute_valid_mask(x, sizes), x, 0).mean(1)


def sum_with_first_size(x, sizes=None):
    return torch.where(compute_valid_mask(x, sizes and {"n": sizes["n"][:1]}), x, 0).sum(1)


def mask_after_activation(x, sizes=None):
    return torch.where(compute_valid_mask(x, sizes), x.tanh(), 0).sum(1)


def mix_in_float32(x):
    return (x + 1e-5 * x.roll(1, 1)) @ torch.eye(2)


def infer_sizes_from_zeros(x):
    return x * (x.abs().sum(-1, keepdim=True) > 0).cumprod(1)


BUGS = {
    "position": (lambda x: x + create_positions(x), SET, "equivariance"),
    "1e-5": (lambda x: x + 1e-5 * x.roll(1, 1), SET, "equivariance"),
    "1e-5 in float32": (mix_in_float32, SET, "equivariance"),
    "1e-9": (lambda x: x + 1e-9 * create_positions(x), SET, "equivariance"),
    "tiny output": (lambda x: 1e-30 * x.cumsum(1), SET, "equivariance"),
    "first element": (lambda x: x[:, 0], POOLED, "equivariance"),
    "large sets only": (lambda x: x[:, :8].sum(1), POOLED, "equivariance"),
    "ties broken by position": (lambda x: x.argsort(dim=1, stable=True).argsort(1), SET, "equivariance"),
    "sizes guessed from zeros": (infer_sizes_from_zeros, SET, "equivariance"),
    "upper triangle": (lambda x: x.movedim(3, 1).triu().movedim(1, 3), GRAPH, "equivariance"),
    "product taken for one group": (
        lambda x: x + x * torch.eye(*x.shape[1:3])[..., None],
        create_signature_spec("S_n x S_r", "nr", "nr"),
        "equivariance",
    ),
    "wreath taken for a product": (lambda x: x - x.mean(1, keepdim=True), NESTED, "equivariance"),
    "dihedral taken for cyclic": (
        lambda x: x.roll(1, 1),
        create_signature_spec({"p": {"dihedral": 5}}, "p", "p"),
        "equivariance",
    ),
    "no wrap-around": (
        lambda x: x.diff(dim=1, prepend=x[:, :1]),
        create_signature_spec({"p": {"cyclic": 4096}}, "p", "p"),
        "equivariance",
    ),
    "all NaN": (lambda x: x * torch.nan, SET, "outputs"),
    "infinite": (lambda x: x / 0, SET, "outputs"),
    "NaN for one element": (lambda x: x / x.var(1, keepdim=True, correction=0), SET, "outputs"),
    "squeezed batch": (lambda x: x.sum(1).squeeze(0), POOLED, "outputs"),
    "random": (
        lambda x: x + 1e-5 * torch.from_numpy(np.random.default_rng().random(x.shape)),
        SET,
        "outputs",
    ),
    "batch leak": (lambda x: x - 1e-5 * x.mean((0, 1)), SET, "batch"),
    "sizes of the first element": (sum_with_first_size, POOLED, "batch"),
    "padding summed": (lambda x, sizes=None: x.sum(1), POOLED, "padding"),
    "padding counted": (average_over_padding, POOLED, "padding"),
    "padding multiplied by zero": (
        lambda x, sizes=None: (x * compute_valid_mask(x, sizes)).sum(1),
        POOLED,
        "padding",
    ),
    "padding reaches the gradient": (
        lambda x, sizes=None: mask_after_activation(
            x * x.nan_to_num().where(compute_valid_mask(x, sizes), 0).sum(1, True), sizes
        ),
        POOLED,
        "padding",
    ),
    "detached term": (lambda x: x - x.mean(1, keepdim=True).detach(), SET, "gradients"),
    "gradient off by 1e-5": (lambda x: Sine.apply(x, 1e-5), SET, "gradients"),
}


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("bug", BUGS)
def test_injected_bug_fails_and_replays(bug):
    model, spec, name = BUGS[bug]
    error = get_check_failure(model, spec)
    assert error.failure.name == name
    with pytest.raises(CheckFailed, match=f"^{name}"):
        error.replay()


@pytest.mark.parametrize("seed", range(4))
def test_a_failure_shrinks_to_one_swap_of_two_elements(seed):
    error = get_check_failure(lambda x: x.cumsum(1), SET, seed=seed)
    assert error.example == Example(1, {"n": 2}, moves={"n": {(0,): [1, 0]}})
    assert error.case.inputs["x"].shape == (1, 2, 2)
    assert repr(error.example) in str(error)


def test_printed_example_replays_and_passes_after_the_fix():
    example_repr = repr(get_check_failure(lambda x: x - x.mean(1, keepdim=True), NESTED).example)
    example = eval(example_repr, {"Example": Example})
    assert get_check_failure(lambda x: x - x.mean(1, keepdim=True), NESTED, replay=example).example == example
    assert (
        check(lambda x: x - x.mean(2, keepdim=True), NESTED, replay=example)["equivariance"].status
        == "passed"
    )


def test_a_failure_survives_pickling():
    error = get_check_failure(lambda x: x.cumsum(1), SET)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_exception_is_chained_as_the_cause():
    error = get_check_failure(lambda x: x.reshape(len(x), 5, 2), SET)
    assert isinstance(error.__cause__, RuntimeError)
    assert "pass `lengths`" in str(error)


def test_new_weights_expose_an_embedding_that_starts_at_zero():
    class Positional(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Parameter(torch.zeros(16, 2))

        def forward(self, x):
            return x + self.embedding[: x.shape[1]]

    assert get_check_failure(Positional(), SET).example.new_weights
    assert check(Positional(), SET, new_weights=False).passed


def test_a_wrong_gradient_is_traced_to_its_weight():
    class Scaled(nn.Linear):
        def forward(self, x):
            return x @ self.weight + Sine.apply(self.bias, 1e-3)

    assert "the gradient of weight 'bias'" in get_check_failure(Scaled(2, 2), SET).failure.detail


def test_a_user_module_that_mixes_positions_fails_inside_a_compiled_model():
    class CumulativeSum(nn.Module):
        def forward(self, x):
            return x.cumsum(-2)

    spec = {**create_linear_spec("S_n", "n", "n"), "layers": [{"module": "running"}]}
    error = get_check_failure(
        commutant.compile(spec, modules={"running": CumulativeSum()}), backends=["torch"], examples=20
    )
    assert error.report["equivariance"].status == "failed"


class ChannelBatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.flatten(0, -2)).view_as(x)


def compile_module_layer(module, group="S_n"):
    spec = {"group": group, "inputs": {"x": {"axes": ["n"], "channels": 2}}, "layers": [{"module": "own"}]}
    return commutant.compile(spec, modules={"own": module})


@pytest.mark.parametrize(
    "module", [lambda x: x.cumsum(1), lambda x: x + create_positions(x)], ids=["sum", "index"]
)
def test_module_that_depends_on_position_fails_on_an_ordered_axis(module):
    error = get_check_failure(compile_module_layer(module, {"n": "ordered"}), backends=["torch"], examples=10)
    assert "module 'own' depends on an entry's position" in error.report["modules"].detail


def test_module_with_batch_statistics_fails_only_in_training_mode():
    norm, options = ChannelBatchNorm(2), {"backends": ["torch"], "examples": 10}
    model = compile_module_layer(norm)
    error = get_check_failure(model, **options)
    assert error.failure.name == "modules" and "in training mode" in error.failure.detail
    assert norm.training and norm.num_batches_tracked == 0
    assert check(model.eval(), **options)["modules"].status == "passed"
    random_module = nn.Sequential(nn.Dropout(), nn.RReLU(inplace=True), nn.LayerNorm(2), norm)
    assert check(compile_module_layer(random_module), **options)["modules"].status == "passed"


def test_gradient_that_is_exactly_zero_discards_no_example():
    skipped = ["batch", "equivariance", "gradients", "backends"]
    report = check(commutant.compile("set_transformer"), examples=4, skip=skipped)
    assert report["padding"].status == "passed" and "too few digits" not in report["padding"].detail


def test_a_basis_that_lacks_maps_fails(monkeypatch):
    # The basis of S_5 is equivariant to cyclic shifts too, but spans only 2 of their 5 maps.
    basis = linear.build_linear_basis
    symmetric = {"p": {"generators": [[1, 2, 3, 4, 0], [1, 0, 2, 3, 4]]}}
    larger = commutant.compile(create_linear_spec(symmetric, "p", "p")).graph.group
    monkeypatch.setattr(linear, "build_linear_basis", lambda group, *rest: basis(larger, *rest))
    error = get_check_failure(
        commutant.compile(create_linear_spec({"p": {"cyclic": 5}}, "p", "p")), backends=["torch"], examples=5
    )
    assert [result.name for result in error.report.failures] == ["completeness"]
    assert "maps: rank 2, Burnside's count 5" in error.failure.detail


@pytest.mark.parametrize(("operand", "message"), [(1, "maps: rank 14, .* 15"), (2, "bias: rank 1, .* 2")])
def test_a_layer_that_computes_one_element_twice_fails(monkeypatch, operand, message):
    call = Executor.__call__

    def call_with_tied_weights(self, values, *rest):
        value = self.calls[0].inputs[operand]
        rows = values[value]
        values[value] = torch.cat([rows[:1] + rows[1:2], 0 * rows[1:2], rows[2:]])
        call(self, values, *rest)

    monkeypatch.setattr(Executor, "__call__", call_with_tied_weights)
    with pytest.raises(CheckFailed, match=f"^completeness.*{message}"):
        check(commutant.compile(create_linear_spec("S_n", "nn", "nn")), backends=["torch"], examples=5)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda result, sizes: result * (1 + 1e-7),
        lambda result, sizes: result.float().double(),
        lambda result, sizes: result + 1e-5 * (result - result.detach()),
        lambda result, sizes: result * (1 if sizes else 1.001),
        lambda result, sizes: result * (1.001 if sizes else 1),
    ],
    ids=["1e-7", "float32 inside", "gradient only", "unpadded only", "padded only"],
)
def test_a_backend_that_disagrees_fails(monkeypatch, corrupt):
    call = Executor.__call__

    def call_and_corrupt(self, values, extents, sizes):
        call(Executor(self.calls, self.outputs, "torch", {}), values, extents, sizes)
        if self.backend != "torch":
            values.update({value: corrupt(values[value], sizes) for value in self.outputs})

    monkeypatch.setattr(Executor, "__call__", call_and_corrupt)
    error = get_check_failure(
        commutant.compile(create_linear_spec("S_n", "n", "n")), backends=["numba"], examples=5
    )
    assert [result.name for result in error.report.failures] == ["backends"]
    assert "numba: it disagrees with torch" in error.failure.detail
