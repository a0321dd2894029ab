"""Each layer from its definition in the docs, in eager float64 PyTorch.

Of the compiler they use the checked graph and the order of the bases, and nothing from later stages.
A definition takes the layer's options, its `LayerContext`, and tensors [batch, *axes, channels] that are
zero in the padding. The padding of its result is discarded.
"""

import functools
import itertools
import math
from dataclasses import dataclass

import torch
from torch.nn import functional

from commutant_compiler.basis.linear import build_linear_basis
from commutant_compiler.frontend.model import Node
from commutant_compiler.layers.dense.linear import AtLeast
from commutant_compiler.layers.linear_lowerings import PerGraphLinear
from commutant_compiler.layers.sparse.linear import SparseLinear
from commutant_compiler.layers.subgraph.linear import MessageLinear, TemplateLinear
from commutant_compiler.types.groups import Positional
from tests.fuzz.call_shapes import CallShapes
from tests.integration.groups import reference as groups
from tests.integration.ordered import reference as ordered
from tests.integration.products.reference import aligned
from tests.integration.subgraphs import reference as subgraphs
from tests.integration.values import reference as comparing
from tests.reference import oracle

ENDPOINTS = ("source", "target", "relation")
CUSTOM_MODULE = torch.cos  # which is not zero in the padding


@dataclass
class LayerContext:
    """One use of a layer. `weights` has its parameters and statistics under their short names."""

    node: Node
    shapes: CallShapes
    weights: dict
    training: bool

    @property
    def types(self):
        return tuple(value.type for value in self.node.inputs)

    @property
    def axes(self):
        return self.types[0].axes

    def get_dim(self, axis):
        return 1 + self.axes.index(axis)

    def get_endpoint(self, edges, end):
        """The axis at one end of some edges, and each edge's element of it."""
        index = ENDPOINTS.index(end)
        return self.shapes.group[edges].ends[index], self.shapes.edges[edges][index]


def evaluate(graph, shapes, inputs, state, training):
    """The outputs by name. `state` is like a state_dict, and its running statistics are updated."""
    values = dict(enumerate(inputs))
    for node in sorted((node for step in graph.steps for node in step.nodes), key=lambda n: n.output.number):
        layer_parameters = node.layer.parameters(graph.group, tuple(value.type for value in node.inputs))
        weights = {
            short.name: state[full.name]
            for short, full in zip(layer_parameters, node.parameters, strict=True)
        }
        definition = REFERENCE_LAYERS.get(type(node.layer)) or REFERENCE_LAYERS[node.kind]
        y = definition(
            node.layer,
            LayerContext(node, shapes, weights, training),
            *(values[v.number] for v in node.inputs),
        )
        values[node.output.number] = y.where(shapes.get_valid_mask(node.type.axes), 0)
    return {name: values[value.number] for name, value in graph.results.items()}


# Reductions. An empty reduction is zero, or one for a product.


def reduce_masked(x, valid_mask, dims, reduction):
    """Reduce the valid entries of `x` over `dims`, with keepdim=True."""
    x, valid_mask = x.unsqueeze(0), valid_mask.expand_as(x).unsqueeze(0)
    dims = [0, *(1 + dim for dim in dims)]
    count = valid_mask.sum(dims, keepdim=True)
    if reduction in ("sum", "mean") or not x.numel():
        return (
            x.where(valid_mask, 0).sum(dims, keepdim=True)
            / (count.clamp(min=1) if reduction == "mean" else 1)
        )[0]
    sign = 1 if reduction == "max" else -1
    return (sign * (sign * x).where(valid_mask, -torch.inf).amax(dims, keepdim=True)).where(count > 0, 0)[0]


def reduce_by_key(x, dim, keys, count, reduction="sum"):
    """Reduce the entries of `x` along `dim` that have the same key."""
    member = (keys == torch.arange(count)[:, None]).view(count, len(keys), *[1] * (x.dim() - 1))
    rows = x.movedim(dim, 0).expand(count, *[-1] * x.dim())
    if reduction == "product":
        return rows.where(member, 1).prod(1).movedim(0, dim)
    return reduce_masked(rows, member, [1], reduction)[:, 0].movedim(0, dim)


def compute_masked_softmax(x, valid_mask, dims):
    weights = (x - reduce_masked(x.detach(), valid_mask, dims, "max")).where(valid_mask, -torch.inf).exp()
    total = reduce_masked(weights, valid_mask, dims, "sum")
    return weights / total.where(total > 0, 1)


# Layers on any tensor


def apply_activation(kind, x, layer=None):
    options = [getattr(layer, name) for name in ("slope", "alpha") if hasattr(layer, name)]
    return getattr(functional, kind)(x, *options, **({"threshold": 40} if kind == "softplus" else {}))


def align_inputs(layer, context, xs):
    axes, placements = layer.align(context.shapes.group, context.types)
    letters = "ijklmn"[: len(axes)]
    terms = ["".join(letters[position] for position in placement) for placement in placements]
    return [
        aligned(x, term, letters).expand(*context.shapes.get_shape(axes), -1)
        for x, term in zip(xs, terms, strict=True)
    ]


def apply_mlp(layer, context, *xs):
    x = torch.cat(align_inputs(layer, context, xs), -1)
    for index in range(sum(name.endswith("weight") for name in context.weights)):
        x = apply_activation(layer.activation, x) if index else x
        x = x @ context.weights[f"{index}.weight"] + context.weights.get(f"{index}.bias", 0)
    return x


def standardize(layer, context, centered, variance):
    return centered / (variance + layer.eps).sqrt() * context.weights.get("weight", 1) + context.weights.get(
        "bias", 0
    )


def apply_norm(layer, context, x, mean):
    centered = x - context.weights.get("mean_scale", 1) * mean(x)
    return standardize(layer, context, centered, mean(centered.square()))


def find_per_graph_axis(context):
    return next((axis for axis in context.axes if axis in context.shapes.graph_of), None)


def apply_instance_norm(layer, context, x):
    def mean(x):
        if not (axis := find_per_graph_axis(context)):
            return reduce_masked(
                x, context.shapes.get_valid_mask(context.axes), range(1, x.dim() - 1), "mean"
            )
        dim, graph_of = context.get_dim(axis), context.shapes.graph_of[axis]
        rows = reduce_masked(x, torch.tensor(True), set(range(1, x.dim() - 1)) - {dim}, "mean")
        return reduce_by_key(rows, dim, graph_of, context.shapes.get_extent("graphs"), "mean").index_select(
            dim, graph_of
        )

    return apply_norm(layer, context, x, mean)


def apply_batch_norm(layer, context, x):
    mean, variance = context.weights["running_mean"], context.weights["running_var"]
    if not context.training:
        return standardize(layer, context, x - mean, variance)
    valid_mask = context.shapes.get_valid_mask(context.axes)
    rows = x.detach()[valid_mask[..., 0]]
    if len(rows) > 0:
        mean.lerp_(rows.mean(0), layer.momentum)
    if len(rows) > 1:
        variance.lerp_(rows.var(0), layer.momentum)
    return apply_norm(layer, context, x, lambda x: reduce_masked(x, valid_mask, range(x.dim() - 1), "mean"))


def apply_table(layer, context):
    factors = [context.shapes.group[axis] for axis in layer.axes]
    varies = [slice(None) if getattr(factor, "generators", True) == () else None for factor in factors]
    return context.weights["weight"][(None, *varies)].expand(*context.shapes.get_shape(layer.axes), -1)


def broadcast_marks(marks, dim, rank):
    return marks.view(len(marks), *[1] * (dim - 1), marks.shape[1], *[1] * (rank - dim - 1))


def apply_mark(layer, context, x, *others):
    marks = broadcast_marks(others[0], context.get_dim(context.types[1].axes[0]), x.dim()) if layer.at else x
    vector = others[-1][(slice(None), *[None] * len(context.axes))] if layer.vector else 1
    return ((x if layer.at else 0) + marks * vector).expand(*x.shape[:-1], context.node.type.channels)


def apply_select(layer, context, x, marks):
    dim = context.get_dim(context.types[1].axes[0])
    return (x * broadcast_marks(marks, dim, x.dim())).sum(dim)


# Linear layers and products


def apply_basis(context, basis, x, weight, bias, reduce, first=None):
    extents = {
        axis: context.shapes.get_extent(axis) for axis in basis.group.select_dynamic_axes(basis.out_axes)
    }
    return groups.linear(basis, x, weight, bias, reduce, context.shapes.sizes, extents, first)


def expand_weight(weight, partition_mask, basis):
    """The weights of the full `basis`, with zeros for partitions outside `partition_mask`."""
    partition_mask = torch.tensor(partition_mask).repeat_interleave(basis.size // basis.partitions.size)
    return weight.new_zeros(basis.size, *weight.shape[1:]).index_put((partition_mask,), weight)


def apply_linear(layer, context, x, *key):
    if key or isinstance(dict(context.shapes.group.factors).get("n"), Positional):
        return apply_ordered_linear(layer, context, x, *key)
    basis = context.node.basis
    y = apply_basis(
        context, basis, x, context.weights["weight"], context.weights.get("bias"), layer.reduce[0]
    )
    pooling = [bool(set(partition.inputs) - set(partition.outputs)) for partition in basis.partitions]
    for reduce in layer.reduce[1:] if any(pooling) else ():
        weight = expand_weight(context.weights[f"weight_{reduce}"], pooling, basis)
        y = y + apply_basis(context, basis, x, weight, None, reduce, layer.reduce[0])
    return y


def apply_bilinear(layer, context, x, z):
    left, right = (value_type.axes for value_type in context.types)
    x, z = x[(..., *[None] * len(right), slice(None))], z[(slice(None), *[None] * len(left))]
    outer = (x[..., None] * z[..., None, :]).flatten(-2) if layer.pairs == "all" else x * z
    full_basis, used_partitions = (
        build_linear_basis(context.shapes.group, left + right, context.node.type.axes),
        {*context.node.basis.partitions},
    )
    weight = expand_weight(
        context.weights["weight"],
        [partition in used_partitions for partition in full_basis.partitions],
        full_basis,
    )
    return apply_basis(context, full_basis, outer, weight, context.weights.get("bias"), layer.reduce)


def expand_operands(layer, context, xs):
    """Return the operands expanded to all indices, their valid mask, and the reduced indices' lengths."""
    left, output = layer.equation.split("->")
    axis_of, owner_of = {}, {}
    for term, axes in [
        (output, context.node.type.axes),
        *zip(left.split(","), (t.axes for t in context.types), strict=True),
    ]:
        for letter, axis, owner in zip(term, axes, context.shapes.group.owners(axes), strict=True):
            axis_of[letter], owner_of[letter] = axis, None if owner is None else term[owner]
    letters, axes = "".join(axis_of), tuple(axis_of.values())
    owners = [owner and letters.index(owner) for owner in owner_of.values()]
    operands = [aligned(x, term, letters) for x, term in zip(xs, left.split(","), strict=True)]
    lengths = dict(enumerate(context.shapes.compute_lengths(axes, owners)[1], 1))
    over = {dim: length for dim, length in lengths.items() if dim > len(set(output))}
    return (
        [x.expand(*context.shapes.get_shape(axes), -1) for x in operands],
        context.shapes.get_valid_mask(axes, owners),
        over,
    )


def scatter_output(layer, context, y, over):
    """The result on its distinct letters, put on the diagonal of any repeated one."""
    output = layer.equation.split("->")[1]
    result = y.new_zeros(*context.shapes.get_shape(context.node.type.axes), y.shape[-1])
    torch.einsum(f"B{output}C->B{''.join(dict.fromkeys(output))}C", result).copy_(
        y.squeeze(tuple(over)) if over else y
    )
    return result


def repeat_channels(xs):
    width = max(x.shape[-1] for x in xs)
    return [x.repeat_interleave(width // x.shape[-1], -1) for x in xs]


def sum_per_head(x, heads):
    return x.unflatten(-1, (heads, x.shape[-1] // heads)).sum(-1)


def apply_contract(layer, context, *xs):
    operands, valid_mask, over = expand_operands(layer, context, repeat_channels(xs))
    joint = math.prod(operands) if layer.combine == "product" else sum(operands)
    joint = sum_per_head(joint, layer.heads or 1) if layer.per == "head" else joint
    if layer.reduce == "mean":  # of sets within sets, the mean of their means
        for length in over.values():
            joint = joint / length.clamp(min=1)[..., None]
    return scatter_output(
        layer, context, reduce_masked(joint, valid_mask, over, layer.reduce.replace("mean", "sum")), over
    )


def apply_attention(layer, context, *xs):
    (query, key, *values), valid_mask, over = expand_operands(
        layer, context, [*xs[:2], *repeat_channels(xs[2:])]
    )
    scores = sum_per_head(query * key, layer.heads) * (layer.scale or (layer.heads / key.shape[-1]) ** 0.5)
    terms = math.prod(repeat_channels([compute_masked_softmax(scores, valid_mask, over), *values]))
    return scatter_output(layer, context, reduce_masked(terms, valid_mask, over, "sum"), over)


def apply_softmax(layer, context, x):
    dims = [x.dim() - 1 if choice == "channels" else 1 + choice for choice in layer.over]
    parts = x.chunk(layer.heads, -1)
    return torch.cat(
        [compute_masked_softmax(part, context.shapes.get_valid_mask(context.axes), dims) for part in parts],
        -1,
    )


def apply_least_squares(layer, context, x, y):
    x, y = (value.movedim(-1, 1) for value in repeat_channels([x, y]))
    inverse = torch.linalg.pinv(x, rtol=layer.cutoff)
    return torch.einsum("bcfn,bcn...->bcf...", inverse, y).movedim(1, -1)


# Ordinal and categorical values


def map_unpadded_batch(context, function, *xs):
    """Call `function(lengths, *inputs)` on each batch element, with the padding removed."""
    y = xs[0].new_zeros(*context.shapes.get_shape(context.node.type.axes), context.node.type.channels)
    for element in range(len(y)):
        lengths = context.shapes.extents | {
            axis: int(sizes[element]) for axis, sizes in context.shapes.sizes.items()
        }

        def get_valid_slices(axes, element=element, lengths=lengths):
            return (element, *(slice(lengths[axis]) for axis in axes))

        unpadded = [
            x[get_valid_slices(value_type.axes)] for x, value_type in zip(xs, context.types, strict=True)
        ]
        target = y[get_valid_slices(context.node.type.axes)]
        target.copy_(function(lengths, *unpadded).reshape(target.shape))
    return y


def apply_rank_layer(layer, context, table):
    categorical = context.types[0].values == "categorical"

    def compute_fractions(lengths, table):
        columns = table[..., 0], [categorical] * lengths["f"]
        if layer.kind == "ranks":
            return comparing.ranks(*columns)[..., 1 if categorical else slice(None)]
        pairs = comparing.frequencies(*columns)
        if layer.of == ("marginal",):
            return pairs[..., 0].diagonal(0, 1, 2)
        return pairs[..., [["joint", "conditional"].index(name) for name in layer.of]]

    return map_unpadded_batch(context, compute_fractions, table)


def apply_ordered_linear(layer, context, x, *key):
    basis, reduce = context.node.basis, "matches" if layer.mean_over == "matches" else layer.reduce[0]

    def apply_maps(lengths, x, key=None):
        keys = {"n": range(lengths["n"]) if key is None else key[:, 0].tolist()}
        terms = [(basis, context.weights["weight"], x.reshape(-1, x.shape[-1]))]
        terms += [(basis.bias, context.weights["bias"][:, None], x.new_ones(1, 1))] if layer.bias else []
        y = 0
        for maps, weight, rows in terms:
            dense = [
                ordered.matrix(p, maps.in_axes, maps.out_axes, lengths, keys, reduce) for p in maps.partitions
            ]
            y = y + torch.einsum("moi,ic,mcd->od", torch.stack(dense), rows, weight)
        return y

    return map_unpadded_batch(context, apply_maps, x, *key)


# Sparse graphs


def apply_propagate(layer, context, x, *others):
    sender, sources = context.get_endpoint(layer.over, "source" if layer.to == "target" else "target")
    receiver, keys = context.get_endpoint(layer.over, layer.to)
    dim, count = context.get_dim(sender), context.shapes.get_extent(receiver)
    messages = x.index_select(dim, sources)

    def broadcast_edge_values(value):
        return value[(slice(None), *[None] * (dim - 1), slice(None), *[None] * (x.dim() - dim - 2))]

    if layer.features:
        on_relations = context.types[1].axes != (layer.over,)
        features = broadcast_edge_values(
            others[0][:, context.get_endpoint(layer.over, "relation")[1]] if on_relations else others[0]
        )
        messages = messages + features if layer.message == "add" else messages * features
    messages = apply_activation(layer.activation, messages) if layer.activation else messages
    messages = (
        math.prod(repeat_channels([messages, broadcast_edge_values(others[-1])]))
        if layer.weights
        else messages
    )
    if not layer.per_relation:
        return reduce_by_key(messages, dim, keys, count, layer.aggregate)
    relations, types = context.get_endpoint(layer.over, "relation")
    relation_dim = context.get_dim(relations) if relations in context.axes else None
    parts = [
        reduce_by_key(messages, dim, keys.where(types == relation, -1), count, layer.aggregate)
        for relation in range(context.shapes.get_extent(relations))
    ]
    if relation_dim is None:
        return torch.stack(parts, -2)
    return torch.stack(
        [part.select(relation_dim, relation) for relation, part in enumerate(parts)], relation_dim
    )


def apply_gather(layer, context, x):
    axis, elements = context.get_endpoint(layer.over, layer.end)
    return x.index_select(context.get_dim(axis), elements)


def reduce_to_endpoint(context, x, end, reduction="sum"):
    axis, keys = context.get_endpoint(context.axes[0], end)
    return reduce_by_key(x, 1, keys, context.shapes.get_extent(axis), reduction)


def apply_pool(layer, context, x):
    if layer.to != "graphs":
        return reduce_to_endpoint(context, x, layer.to, layer.aggregate)
    axis = find_per_graph_axis(context)
    return reduce_by_key(
        x,
        context.get_dim(axis),
        context.shapes.graph_of[axis],
        context.shapes.get_extent("graphs"),
        layer.aggregate,
    )


def apply_edge_softmax(layer, context, x):
    keys = context.get_endpoint(context.axes[0], layer.per)[1]
    weights = (x - reduce_to_endpoint(context, x.detach(), layer.per, "max")[:, keys]).exp()
    return weights / reduce_to_endpoint(context, weights, layer.per)[:, keys]


def apply_degree_norm(layer, context, x):
    def compute_degree_scale(end, degree_end, power):
        degrees = reduce_to_endpoint(context, x, degree_end)[:, context.get_endpoint(context.axes[0], end)[1]]
        return (degrees.where(degrees != 0, 1) ** -power).where(degrees != 0, 0)

    if layer.by in ENDPOINTS:
        return x * compute_degree_scale(layer.by, layer.by, 1)
    return (
        x
        * compute_degree_scale("source", "source" if layer.by == "both" else "target", 0.5)
        * compute_degree_scale("target", "target", 0.5)
    )


def apply_self_loops(layer, context, x):
    endpoints, nodes = (
        context.shapes.edges[context.axes[0]],
        torch.arange(context.shapes.get_extent(context.get_endpoint(context.axes[0], "source")[0])),
    )
    merged = (endpoints[0] == endpoints[1]) & (layer.existing == "merge")
    context.shapes.add_edges(
        context.node.type.axes[0], torch.cat([endpoints[:, ~merged], nodes.expand(2, -1)], 1)
    )
    loops = reduce_by_key(x[:, merged] - layer.fill, 1, endpoints[0, merged], len(nodes), "mean") + layer.fill
    return torch.cat([x[:, ~merged], loops], 1)


def apply_inverse_relations(layer, context, x):
    (relations, types), endpoints = (
        context.get_endpoint(layer.over, "relation"),
        context.shapes.edges[layer.over],
    )
    count = context.shapes.get_extent(relations)
    context.shapes.extents[f"{relations}_and_inverses"] = 2 * count
    inverses = torch.stack([endpoints[1], endpoints[0], types + count])
    context.shapes.add_edges(f"{layer.over}_and_inverses", torch.cat([endpoints, inverses], 1))
    return (
        torch.cat([x, x], 1)
        if context.axes[0] == layer.over
        else torch.cat(x.chunk(2, -1), context.get_dim(relations))
    )


def apply_relation_graph(layer, context, x):
    triples = context.shapes.edges[context.axes[0]].T.tolist()
    relation_edges = {
        (first[2], second[2], edge_type)
        for first, second in itertools.product(triples, repeat=2)
        for edge_type, (left, right) in enumerate([(0, 0), (1, 1), (0, 1), (1, 0)])
        if first[left] == second[right]
    }
    context.shapes.add_edges(
        context.node.type.axes[0], torch.tensor(sorted(relation_edges), dtype=torch.int64).view(-1, 3).T
    )
    return x.new_ones(len(x), len(relation_edges), 1)


def apply_distance(layer, context, x):
    (nodes, sources), (_, targets) = (
        context.get_endpoint(layer.over, "source"),
        context.get_endpoint(layer.over, "target"),
    )
    dim = context.get_dim(nodes)
    hops = layer.limit * (x <= 0).double()
    for _ in range(layer.limit):
        steps = (hops.index_select(dim, sources) + 1 - layer.limit).clamp(max=0)
        hops = hops.minimum(layer.limit + reduce_by_key(steps, dim, targets, x.shape[dim], "min"))
    return hops


def apply_sparse_linear(layer, context, x):
    """The dense layer, on the edges' sums. A mean divides each map by the number of edges that it reads."""
    basis, weight, shapes = context.node.basis, context.weights["weight"], context.shapes

    def apply_maps(values, reduce):
        """[batch, *axes, map, channel]"""
        width = values.shape[-1]
        identity = torch.eye(basis.size * width).view(basis.size, width, -1)
        y = oracle.linear(
            shapes.group, basis.in_axes, basis.out_axes, values, identity, None, reduce, None, shapes.extents
        )
        return y.unflatten(-1, (basis.size, width))

    if context.axes == basis.in_axes:
        terms = apply_maps(x, layer.reduce[0])
    else:
        rows = torch.cat([x, x.new_ones(*x.shape[:-1], 1)], -1).transpose(0, 1)
        dense = x.new_zeros(*shapes.get_shape(basis.in_axes)[1:], *rows.shape[1:])
        sums = apply_maps(
            dense.index_put(tuple(shapes.edges[context.axes[0]]), rows, True).movedim(-2, 0), "sum"
        )
        terms = sums[..., :-1] / (sums[..., -1:].clamp(min=1) if layer.reduce == ("mean",) else 1)
    y = torch.einsum("...kc,kcd->...d", terms, weight)
    if layer.bias:
        y = y + apply_basis(
            context, basis.bias, x.new_ones(len(x), 1), context.weights["bias"][:, None], None, "sum"
        )
    return y if layer.axes == basis.out_axes else y[(slice(None), *shapes.edges[layer.axes[0]])]


# Subgraphs


def register_domains(context, family, order):
    """Return the domains of `family`, and add the axis of its tuples to `context.shapes`."""
    shapes, axis = context.shapes, family.axis(order)
    if family.kind == "nodes" and family.name == "n":
        domains = [[node] for node in range(shapes.get_extent("n"))]
    elif family.kind == "listed":
        domains = [list(dict.fromkeys(edge)) for edge in shapes.edges[family.name].T.tolist()]
    else:
        domains = shapes.domains[family.name]
    graphs = [int(shapes.graph_of["n"][domain[0]]) for domain in domains for _ in range(len(domain) ** order)]
    shapes.extents[axis], shapes.graph_of[axis] = len(graphs), torch.tensor(graphs, dtype=torch.int64)
    return domains


def map_domains(layer, context, x, compute_rows):
    source, in_order, target, out_order = layer.get_families(context.shapes.group, context.types)
    sources, targets = (
        register_domains(context, source, in_order),
        register_domains(context, target, out_order),
    )
    if not targets:
        return x.new_zeros(len(x), 0, context.node.type.channels)
    return torch.stack(
        [
            compute_rows(subgraphs.split(rows, sources, in_order) if sources else [], sources, targets)
            for rows in x
        ]
    )


def apply_messages(layer, context, x):
    basis, weight = layer.messages(context.shapes.group, context.types).basis, context.weights["weight"]
    bias = context.weights.get("bias", weight.new_zeros(len(basis.bias), weight.shape[-1]))
    maps = functools.partial(
        subgraphs.layer, basis, weight, bias, reduce=layer.reduce[0], aggregate=layer.aggregate
    )
    overlap = layer.overlap.model_dump() if isinstance(layer.overlap, AtLeast) else layer.overlap

    def compute_rows(xs, sources, targets):
        if layer.basis == "partitions":
            return torch.cat(
                [maps([x], [domain], [domain], None) for x, domain in zip(xs, sources, strict=True)]
            )
        return maps(xs, sources, targets, overlap)

    return map_domains(layer, context, x, compute_rows)


def apply_templates(layer, context, x):
    bases = {maps.size: maps.basis for maps in layer.build_templates(context.shapes.group, context.types)}

    def apply_template(x, size):
        if size not in bases:
            return x.new_zeros(size**layer.order, context.node.type.channels)
        weight, bias = (context.weights.get(f"size{size}.{name}") for name in ("weight", "bias"))
        return groups.linear(bases[size], x[None], weight, bias, layer.reduce[0]).flatten(0, -2)

    return map_domains(
        layer, context, x, lambda xs, sources, _: torch.cat(list(map(apply_template, xs, map(len, sources))))
    )


REFERENCE_LAYERS = {
    **dict.fromkeys(
        ("relu", "gelu", "silu", "sigmoid", "tanh", "softplus", "leaky_relu", "elu"),
        lambda layer, context, x: apply_activation(layer.kind, x, layer),
    ),
    "add": lambda layer, context, *xs: sum(align_inputs(layer, context, xs)),
    "multiply": lambda layer, context, *xs: math.prod(align_inputs(layer, context, xs)),
    "maximum": lambda layer, context, *xs: functools.reduce(
        lambda a, b: a.where(a >= b, b), align_inputs(layer, context, xs)
    ),
    "concat": lambda layer, context, *xs: torch.cat(align_inputs(layer, context, xs), -1),
    "subtract": lambda layer, context, *xs: functools.reduce(torch.sub, align_inputs(layer, context, xs)),
    "differences": lambda layer, context, x: torch.stack(
        [a - b for a, b in itertools.permutations(x.unbind(-1), 2)], -1
    ),
    "sort": lambda layer, context, table: table,
    "ranks": apply_rank_layer,
    "frequencies": apply_rank_layer,
    "bias": lambda layer, context, x: x + context.weights["bias"],
    "scale": lambda layer, context, x: x * context.weights.get("weight", layer.initial),
    "dropout": lambda layer, context, x: x,
    "module": lambda layer, context, x: CUSTOM_MODULE(x),
    "embedding": lambda layer, context, labels: context.weights["weight"][labels],
    "head_scores": lambda layer, context, x: sum_per_head(
        x * context.weights["weight"].flatten(), layer.heads
    ),
    "layer_norm": lambda layer, context, x: apply_norm(layer, context, x, lambda x: x.mean(-1, keepdim=True)),
    "graph_norm": apply_instance_norm,
    "broadcast": lambda layer, context, x: x.index_select(
        context.get_dim("graphs"), context.shapes.graph_of[layer.onto]
    ),
    **{
        definition.__name__.removeprefix("apply_"): definition
        for definition in (
            *(apply_mlp, apply_instance_norm, apply_batch_norm, apply_table, apply_mark, apply_select),
            *(
                apply_linear,
                apply_bilinear,
                apply_contract,
                apply_attention,
                apply_softmax,
                apply_least_squares,
            ),
            *(
                apply_propagate,
                apply_gather,
                apply_pool,
                apply_edge_softmax,
                apply_degree_norm,
                apply_self_loops,
            ),
            *(apply_inverse_relations, apply_relation_graph, apply_distance),
        )
    },
    PerGraphLinear: lambda layer, context, x: (
        x @ context.weights["weight"][0] + context.weights.get("bias", 0)
    ),
    SparseLinear: apply_sparse_linear,
    MessageLinear: apply_messages,
    TemplateLinear: apply_templates,
}
