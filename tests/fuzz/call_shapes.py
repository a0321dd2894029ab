"""The sizes, padding and graph of one call."""

from dataclasses import dataclass, field

import torch

from commutant_compiler.types.groups import Finite, Group


@dataclass
class CallShapes:
    group: Group
    batch: int
    extents: dict
    sizes: dict = field(default_factory=dict)  # of the padded axes
    edges: dict = field(default_factory=dict)  # by axis: [source, target and perhaps relation; edges]
    graph_of: dict = field(default_factory=dict)  # by axis: the graph of each element
    domains: dict = field(default_factory=dict)  # by family: lists of vertices

    def get_extent(self, axis):
        return self.group[axis].size if isinstance(self.group[axis], Finite) else self.extents[axis]

    def get_shape(self, axes):
        return (self.batch, *map(self.get_extent, axes))

    def compute_lengths(self, axes, owners):
        """For each index, the length of its range at every position of [batch, *axes]."""
        grid = torch.meshgrid(*map(torch.arange, self.get_shape(axes)), indexing="ij")
        chains, lengths = [], []
        for axis, owner in zip(axes, owners, strict=True):
            chains.append(() if owner is None else (*chains[owner], grid[1 + owner]))
            padded = axis in self.sizes
            full_length = torch.full_like(grid[0], self.get_extent(axis))
            lengths.append(self.sizes[axis][(grid[0], *chains[-1])] if padded else full_length)
        return grid[1:], lengths

    def get_valid_mask(self, axes, owners=None):
        """Whether each entry of [batch, *axes, 1] lies outside the padding."""
        valid_mask = torch.ones(self.get_shape(axes), dtype=torch.bool)
        for index, length in zip(*self.compute_lengths(axes, owners or self.group.owners(axes)), strict=True):
            valid_mask = valid_mask & (index < length)
        return valid_mask[..., None]

    def add_edges(self, axis, endpoints):
        self.edges[axis], self.extents[axis] = endpoints, endpoints.shape[1]
        if "n" in (axes := self.group[axis].ends):
            self.graph_of[axis] = self.graph_of["n"][endpoints[axes.index("n")]]
