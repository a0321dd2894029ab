"""Layers along ordered axes by brute force: one dense matrix for each map, from every tuple of indices."""

import itertools
import math
import operator

import torch

import commutant

COMPARISON_OPERATORS = {"=": operator.eq, "<": operator.lt, ">": operator.gt}
KINDS = ("ordered", "categorical", "position")


def build_layer(kind, source, target, channels=(2, 3), group=None, backend="torch", **options):
    """Build a layer with random weights in float64. Axis `n` is keyed, or ordered by position."""
    group = {"n": "ordered" if kind == "position" else "symmetric", **(group or {})}
    inputs = {"x": {"axes": list(source), "channels": channels[0]}}
    if kind == "position":
        inputs["length"] = {"axes": ["n"], "channels": 1}
    else:
        inputs["key"], options = {"axes": ["n"], "values": kind}, {"key": "key", **options}
    layers = [{"linear": {"axes": list(target), "channels": channels[1], **options}}]
    model = commutant.compile({"group": group, "inputs": inputs, "layers": layers}, backend).double()
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(generator=generator)
    return model


def call_layer(model, x, keys, sizes=None):
    """`keys` are [batch, n]. A positional axis takes only its length from them."""
    return model(x, keys.unsqueeze(-1).to(keys if "key" in model.graph.inputs else x), sizes=sizes)


def generate_tied_keys(batch, length, missing_fraction=0.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    keys = torch.randint(max(2 * length // 3, 1), (batch, length), generator=generator).double()
    return keys.masked_fill(torch.rand(keys.shape, generator=generator) < missing_fraction, math.nan)


def matrix(partition, in_axes, out_axes, lengths, keys, reduce):
    """Return one map as [*outputs, *inputs]. `keys` maps each compared axis to the keys of its indices."""
    labels = partition.outputs + partition.inputs
    axis_by_label = dict(zip(labels, (*out_axes, *in_axes), strict=True))
    pooled = set(partition.inputs) - set(partition.outputs)
    comparisons = getattr(partition, "comparisons", ())
    result = torch.zeros([lengths[axis_by_label[label]] for label in labels], dtype=torch.float64)
    valid_indices = {
        axis: [index for index in range(length) if axis not in keys or not math.isnan(keys[axis][index])]
        for axis, length in lengths.items()
    }
    ranges = [
        valid_indices[axis] if label in pooled else range(lengths[axis])
        for label, axis in axis_by_label.items()
    ]
    for indices in itertools.product(*ranges):
        index_by_label = dict(zip(axis_by_label, indices, strict=True))
        if all(
            COMPARISON_OPERATORS[sign](
                keys[axis_by_label[a]][index_by_label[a]], keys[axis_by_label[b]][index_by_label[b]]
            )
            for a, sign, b in comparisons
        ):
            result[tuple(index_by_label[label] for label in labels)] = 1
    result = result.reshape(math.prod(lengths[a] for a in out_axes), math.prod(lengths[a] for a in in_axes))
    if reduce == "matches":
        return result / result.sum(1, keepdim=True).clamp(min=1)
    return result / (
        max(math.prod(len(valid_indices[axis_by_label[a]]) for a in pooled), 1) if reduce == "mean" else 1
    )


def compute_expected_output(model, x, keys, sizes=None):
    """Compute the output of `model` separately for each batch element, excluding padding."""
    node, group = model.graph.nodes[-1], model.graph.group
    basis, (weight, bias) = node.basis, model.parameters()
    reduce = "matches" if node.layer.mean_over == "matches" else node.layer.reduce[0]
    padded_lengths = dict(zip(basis.in_axes, x.shape[1:], strict=False)) | {"n": keys.shape[1]}
    y = x.new_zeros(len(x), *(padded_lengths[axis] for axis in basis.out_axes), weight.shape[-1])
    for b in range(len(x)):
        lengths = padded_lengths | {axis: int(size[b]) for axis, size in (sizes or {}).items()}
        keys_by_axis = {
            axis: range(lengths[axis]) for axis in lengths if model.graph.spec["group"][axis] == "ordered"
        }
        keys_by_axis = {"n": keys[b].tolist()} | keys_by_axis
        assert not group.finite(group.axes)
        source = x[(b, *(slice(lengths[axis]) for axis in basis.in_axes))].reshape(-1, x.shape[-1])
        value = 0
        for maps, rows, values in (
            (basis, weight, source),
            (basis.bias, bias.unsqueeze(1), x.new_ones(1, 1)),
        ):
            dense = [
                matrix(p, maps.in_axes, maps.out_axes, lengths, keys_by_axis, reduce) for p in maps.partitions
            ]
            value = value + torch.einsum("moi,ic,mcd->od", torch.stack(dense), values, rows)
        shape = [lengths[axis] for axis in basis.out_axes]
        y[(b, *map(slice, shape))] = value.reshape(*shape, weight.shape[-1])
    return y


def assert_matches_reference(model, lengths, padded=False, missing_fraction=0.2, batch=2):
    """Assert that values and all gradients match the brute-force reference. Padding is filled with NaN."""
    axes = model.graph.inputs["x"].axes
    generator = torch.Generator().manual_seed(1)
    shape = (batch, *(lengths[axis] for axis in axes), model.graph.inputs["x"].channels)
    x, keys = (
        torch.randn(shape, generator=generator, dtype=torch.float64),
        generate_tied_keys(batch, lengths["n"], missing_fraction),
    )
    sizes = {a: torch.tensor([n - b for b in range(batch)]) for a, n in lengths.items()} if padded else None
    for (position, axis), b in itertools.product(enumerate(axes if padded else ()), range(batch)):
        x[b].movedim(position, 0)[sizes[axis][b] :] = math.nan
    leaves = [x.requires_grad_(), *model.parameters()]
    actual, expected = call_layer(model, x, keys, sizes), compute_expected_output(model, x, keys, sizes)
    torch.testing.assert_close(actual, expected)
    grad_output = torch.randn(actual.shape, generator=generator, dtype=torch.float64)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grad_output) for y in (actual, expected)))
