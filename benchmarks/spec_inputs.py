"""Random arguments for every built-in spec, at a small shape and a large one."""

from __future__ import annotations

from typing import Any

import torch

import commutant
from commutant.benchmark.backends import choose_layout, create_random_arguments
from commutant_compiler.types.families import has_families

# For each spec, the batch size and lengths of a small call and a large one. They are not tile multiples.
SMALL_GRAPH, LARGE_GRAPH = {"batch": 1, "n": 51}, {"batch": 1, "n": 5003}
MOLECULES = ({"batch": 3}, {"batch": 67})
SHAPES: dict[str, tuple[dict[str, int], dict[str, int]]] = {
    "deepsets": ({"batch": 3, "n": 11}, {"batch": 67, "n": 901}),
    "double_equivariant": ({"batch": 1, "n": 7, "r": 3}, {"batch": 3, "n": 53, "r": 11}),
    "dss": ({"batch": 3, "n": 5}, {"batch": 43, "n": 91}),
    "edge_transformer": ({"batch": 3, "n": 7}, {"batch": 7, "n": 29}),
    "exchangeable": ({"batch": 1, "n": 7, "m": 11}, {"batch": 1, "n": 331, "m": 211}),
    "fullerene": ({"batch": 3}, {"batch": 131}),
    "gat": (SMALL_GRAPH, LARGE_GRAPH),
    "gcn": (SMALL_GRAPH, LARGE_GRAPH),
    "gin": (SMALL_GRAPH, LARGE_GRAPH),
    "gine": (SMALL_GRAPH, {"batch": 1, "n": 1999}),
    "graphany": (
        SMALL_GRAPH | {"f": 13, "c": 3, "labels": 17},
        LARGE_GRAPH | {"f": 301, "c": 7, "labels": 139},
    ),
    "hierarchy": (
        {"batch": 1, "school": 3, "class": 3, "pupil": 7},
        {"batch": 11, "school": 19, "class": 13, "pupil": 29},
    ),
    "holognn": (SMALL_GRAPH | {"s": 11, "members": 23}, {"batch": 1, "n": 1999, "s": 1009, "members": 2017}),
    "ign": ({"batch": 3, "n": 7}, {"batch": 23, "n": 45}),
    "ign3": ({"batch": 1, "n": 5}, {"batch": 5, "n": 23}),
    "isdea": (SMALL_GRAPH | {"r": 5}, {"batch": 3, "n": 1009, "r": 23}),
    "learned_symmetry": ({"batch": 3}, {"batch": 20011}),
    "nbfnet": (SMALL_GRAPH, {"batch": 3, "n": 503}),
    "ordered_sets": ({"batch": 3, "n": 9}, {"batch": 23, "n": 701}),
    "pelican": ({"batch": 3, "n": 7}, {"batch": 7, "n": 43}),
    "ppgn": ({"batch": 3, "n": 7}, {"batch": 7, "n": 43}),
    "ptensor": MOLECULES,
    "ptensor2": MOLECULES,
    "schur": ({"batch": 3}, {"batch": 10007}),
    "schurnet": MOLECULES,
    "set_transformer": ({"batch": 3, "n": 9}, {"batch": 7, "n": 151}),
    "stage": ({"batch": 1, "n": 11, "f": 3}, {"batch": 1, "n": 101, "f": 5}),
    "triplet_gmpnn": ({"batch": 3, "n": 7}, {"batch": 7, "n": 37}),
    "ultra": (SMALL_GRAPH | {"r": 5}, {"batch": 3, "n": 503, "r": 13}),
}
# Two fused rings of six atoms, one of five, and a chain.
BONDS = [*((atom, atom + 1) for atom in range(22)), (0, 9), (2, 7), (12, 16)]
ATOM_COUNT = 23


def create_molecules(count: int) -> dict[str, Any]:
    bonds = torch.cat([torch.tensor(BONDS).T + ATOM_COUNT * index for index in range(count)], 1)
    return {
        "x": torch.randint(9, (ATOM_COUNT * count,)),
        "edge_index": torch.cat([bonds, bonds.flip(0)], 1),
        "edge_attr": torch.randint(3, (bonds.shape[1],)).repeat(2),
        "ptr": torch.arange(count + 1) * ATOM_COUNT,
    }


def create_arguments(model: commutant.Model, shape: dict[str, int], device: torch.device) -> dict[str, Any]:
    if has_families(model.graph.group):
        arguments = create_molecules(shape["batch"])
    else:
        layout = choose_layout(model.graph, shape["batch"], shape, False)
        inputs, options = create_random_arguments(
            model, layout, device, torch.float32, torch.default_generator
        )
        arguments = inputs | options
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}
