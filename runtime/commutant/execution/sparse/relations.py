"""The tables of inverse relations and of the relation graph."""

from __future__ import annotations

import warnings

import torch

from commutant_compiler.types.index_sets import ENDPOINT_PAIRS


def add_inverse_edges(ends: torch.Tensor, relations: int) -> torch.Tensor:
    """Edges [source, target and relation; edges], and then their inverses."""
    sources, targets, types = ends
    return torch.cat([ends, torch.stack([targets, sources, types + relations])], 1)


def build_relation_edges(ends: torch.Tensor) -> torch.Tensor:
    """[relation, relation and shared-endpoint kind; edges], each once."""
    *nodes, types = ends.cpu()
    shape = (int(ends[:2].max()) + 1, int(types.max()) + 1) if len(types) else (1, 1)
    incidences = [_build_incidence_matrix(end, types, shape) for end in nodes]
    parts = []
    for kind, (first, second) in enumerate(ENDPOINT_PAIRS):
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # PyTorch calls its CSR a beta
            pairs = torch.sparse.mm(incidences[first].t(), incidences[second]).coalesce().indices()
        parts.append(torch.cat([pairs, torch.full_like(pairs[:1], kind)]))
    return torch.cat(parts, 1).to(ends.device)


def _build_incidence_matrix(nodes: torch.Tensor, types: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
    keys = (nodes * shape[1] + types).unique()
    indices = torch.stack([keys // shape[1], keys % shape[1]])
    ones = torch.ones_like(keys, dtype=torch.float32)
    return torch.sparse_coo_tensor(
        indices, ones, shape, device="cpu", is_coalesced=True, check_invariants=False
    )
