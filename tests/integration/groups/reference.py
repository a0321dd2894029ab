"""Finite groups by brute force: enumerated elements, orbits as sets, and layers as dense matrices."""

import itertools

import numpy as np
import torch

from commutant_compiler.spec.groups import parse_group
from tests.reference import oracle


def parse_factor(declaration):
    return parse_group({"p": declaration}, None)[0]["p"]


def enumerate_elements(size, generators):
    visited, frontier = set(), {tuple(range(size))}
    while frontier:
        visited |= frontier
        frontier = {tuple(g[point] for point in h) for h in frontier for g in generators} - visited
    return sorted(visited)


def count_orbits(group_elements, order):
    fixed_point_counts = [sum(image == point for point, image in enumerate(g)) for g in group_elements]
    count, remainder = divmod(sum(points**order for points in fixed_point_counts), len(fixed_point_counts))
    assert remainder == 0
    return count


def build_orbit_matrices(factor, in_order, out_order, reduce):
    """[orbits, outputs, inputs], with the orbits in order of their least (output, input) tuple."""
    group = enumerate_elements(factor.size, factor.generators)
    shape, seen, matrices = (factor.size,) * (out_order + in_order), set(), []
    for member in itertools.product(range(factor.size), repeat=len(shape)):
        if member not in seen:
            orbit = {tuple(g[point] for point in member) for g in group}
            seen |= orbit
            matrix = np.zeros(shape)
            for entry in orbit:
                matrix[entry] = 1
            matrix = matrix.reshape(factor.size**out_order, -1)
            matrices.append(matrix / matrix.sum(axis=1).max() if reduce == "mean" else matrix)
    return np.stack(matrices)


def build_axis_matrices(part, reduce):
    if type(part).__name__ == "OrbitBasis":
        return build_orbit_matrices(part.factor, part.in_order, part.out_order, reduce)
    return np.stack([part.matrix(element, reduce) for element in range(part.size)])


def linear(basis, x, weight, bias, reduce, sizes=None, extents=None, first=None):
    """Fold the finite axes into the channels, and apply `oracle.linear` to the other axes.

    If a layer has several reductions, `first` is its first one, which applies to the finite axes.
    """
    group = basis.group

    def fold_finite_axes(parts, values, reduction):
        matrices = torch.ones(1, 1, 1, dtype=torch.float64)
        for part in parts:
            matrices = torch.kron(matrices, torch.tensor(build_axis_matrices(part, reduction)).contiguous())
        dense = torch.einsum("epq,keco->kqcpo", matrices, values.double().unflatten(0, (-1, len(matrices))))
        return dense.flatten(3).flatten(1, 2)

    def get_finite_last_permutation(axes):
        ranks = [group.axes.index(axis) if group.finite((axis,)) else -1 for axis in axes]
        return [0, *(1 + np.argsort(ranks, kind="stable")).tolist(), len(axes) + 1]

    in_axes, out_axes = group.select_dynamic_axes(basis.in_axes), group.select_dynamic_axes(basis.out_axes)
    rows = x.permute(get_finite_last_permutation(basis.in_axes)).flatten(1 + len(in_axes))
    offsets = None if bias is None else fold_finite_axes(basis.bias.finite, bias[:, None], "mean")[:, 0]
    matrices = fold_finite_axes(basis.finite, weight, "sum" if (first or reduce) == "sum" else "mean")
    y = oracle.linear(group, in_axes, out_axes, rows, matrices, offsets, reduce, sizes, extents)
    points = [group[axis].size for axis in sorted(group.finite(basis.out_axes), key=group.axes.index)]
    return y.unflatten(-1, (*points, -1)).permute(
        np.argsort(get_finite_last_permutation(basis.out_axes)).tolist()
    )
