"""P-tensor messages from their definition, one pair and one assignment of vertices at a time."""

import itertools

import networkx as nx
import torch

import commutant

# Two fused rings that share two bonds, a triangle at a corner, a branch, and an isolated node.
MOLECULE = nx.Graph([(0, 1), (1, 2), (2, 3), (3, 0), (0, 4), (4, 5), (5, 2), (5, 6), (6, 7), (7, 5), (3, 8)])
MOLECULE.add_node(9)


def build_edge_index(graph):
    edges = [*graph.edges, *((head, tail) for tail, head in graph.edges)]
    return torch.tensor(edges, dtype=torch.long).reshape(-1, 2).T


def build_spec(families, *layers, channels=2, **extra_fields):
    inputs = {"x": {"axes": ["n"], "channels": channels}, "edges": {"axes": ["n", "n"], "sparse": True}}
    return {"group": "S_n", "inputs": inputs, "families": families, "layers": list(layers), **extra_fields}


def build_randomized_model(source, backend="torch"):
    torch.manual_seed(0)
    model = commutant.compile(source, backend).double()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def split(rows, domains, order):
    """Split the `rows` of a family into one tensor [size, ..., size, channels] for each domain."""
    parts = rows.split([len(domain) ** order for domain in domains])
    return [part.reshape(*[len(domain)] * order, -1) for part, domain in zip(parts, domains, strict=True)]


def compute_message(pool, broadcast, x, source, target, reduce):
    """Apply one basis map, without weights, to the domain pair (`source`, `target`)."""
    overlap = [vertex for vertex in source if vertex in target]

    def get_index_ranges(factor, domain):
        return [overlap] * (factor.shared - factor.copied) + [domain] * factor.whole

    y = x.new_zeros(*[len(target)] * len(broadcast.blocks), x.shape[-1])
    for copied in itertools.product(overlap, repeat=pool.copied):
        entries = torch.stack(
            [
                x[tuple(source.index((*copied, *summed)[block]) for block in pool.blocks)]
                for summed in itertools.product(*get_index_ranges(pool, source))
            ]
        )
        value = entries.mean(0) if reduce == "mean" else entries.sum(0)
        for broadcast_vertices in itertools.product(*get_index_ranges(broadcast, target)):
            y[tuple(target.index((*copied, *broadcast_vertices)[block]) for block in broadcast.blocks)] += (
                value
            )
    return y


def has_required_overlap(source, target, overlap):
    shared_count = len({*source} & {*target})
    if overlap == "inside":
        return shared_count == min(len(source), len(target))
    return shared_count >= (1 if overlap == "any" else overlap["at_least"])


def layer(basis, weight, bias, xs, sources, targets, overlap="any", reduce="mean", aggregate="sum"):
    """Return the output rows. If `overlap` is None, each domain receives messages only from itself."""
    combine = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}[aggregate]
    empty_factor, rows = type(basis.bias[0])(0, 0, ()), []
    for target in targets:
        y = sum(
            compute_message(empty_factor, factor, row, target, target, "sum")
            for factor, row in zip(basis.bias, bias, strict=True)
        )
        messages = [
            sum(
                compute_message(*factors, x, source, target, reduce) @ w
                for factors, w in zip(basis, weight, strict=True)
            )
            for x, source in zip(xs, sources, strict=True)
            if (has_required_overlap(source, target, overlap) if overlap else source == target)
        ]
        rows.append((y + combine(torch.stack(messages), 0) if messages else y).reshape(-1, y.shape[-1]))
    return torch.cat(rows)
