"""Molecules as graphs, from SMILES, and batches of them."""

from __future__ import annotations

import re
from dataclasses import dataclass

import torch
from torch import Tensor

# An atom's label encodes its element (these, or any other), the sign of its charge and its hydrogens.
ELEMENTS = ("C", "N", "O", "F", "P", "S", "Cl", "Br", "I", "B", "Si", "Se", "Na", "K", "Sn")
MAX_HYDROGENS = 3
BONDS = ("SINGLE", "DOUBLE", "TRIPLE", "AROMATIC")  # any other kind has the next label
# Stored in checkpoints. Version 1 gives a node to each hydrogen that RDKit retains for its isotope or for the
# geometry of a double bond. Version 2 counts it in its neighbor's label, like any other hydrogen.
FEATURIZER_VERSION = 2


@dataclass
class Molecule:
    """A graph with PyG's attributes."""

    x: Tensor
    edge_index: Tensor
    edge_attr: Tensor
    subgraphs: Tensor | None = None


@dataclass
class Batch(Molecule):
    ptr: Tensor | None = None


def collate(molecules: list[Molecule], device: str) -> Batch:
    atoms = torch.tensor([0, *(molecule.x.shape[0] for molecule in molecules)]).cumsum(0)
    bonds = torch.tensor([molecule.edge_attr.shape[0] for molecule in molecules])
    edges = torch.cat([molecule.edge_index for molecule in molecules], 1) + atoms[:-1].repeat_interleave(
        bonds
    )

    def concatenate(name: str) -> Tensor:
        return torch.cat([getattr(molecule, name) for molecule in molecules]).to(device)

    subgraphs = None if molecules[0].subgraphs is None else concatenate("subgraphs")
    return Batch(concatenate("x"), edges.to(device), concatenate("edge_attr"), subgraphs, atoms.to(device))


def parse_smiles(smiles: str, featurizer_version: int = FEATURIZER_VERSION) -> Molecule | None:
    from rdkit import Chem, rdBase

    # RDKit would take all that follows a space as a name, and drop characters outside ASCII at either end.
    if not smiles.isascii() or not re.fullmatch(r"\S+( \|.*\|)?", smiles):
        return None
    with rdBase.BlockLogs():
        molecule = Chem.MolFromSmiles(smiles)
    if molecule is None:
        return None
    merged_hydrogens = {
        atom.GetIdx()
        for atom in molecule.GetAtoms()
        if featurizer_version >= 2 and atom.GetAtomicNum() == 1 and atom.GetDegree() == 1
        if atom.GetNeighbors()[0].GetAtomicNum() != 1
    }
    atoms, node_indices = [], {}
    for atom in molecule.GetAtoms():
        if atom.GetIdx() in merged_hydrogens:
            continue
        node_indices[atom.GetIdx()] = len(atoms)
        charge = max(-1, min(atom.GetFormalCharge(), 1))
        kind = 3 * _get_label(ELEMENTS, atom.GetSymbol()) + 1 + charge
        hydrogen_count = atom.GetTotalNumHs()
        if merged_hydrogens:
            hydrogen_count += sum(neighbor.GetIdx() in merged_hydrogens for neighbor in atom.GetNeighbors())
        atoms.append(kind * (MAX_HYDROGENS + 1) + min(hydrogen_count, MAX_HYDROGENS))
    bonds = []
    for bond in molecule.GetBonds():
        tail, head = node_indices.get(bond.GetBeginAtomIdx()), node_indices.get(bond.GetEndAtomIdx())
        if tail is not None and head is not None:
            kind = _get_label(BONDS, bond.GetBondType().name)
            bonds += [(tail, head, kind), (head, tail, kind)]
    columns = torch.tensor(bonds, dtype=torch.long).reshape(-1, 3).T.contiguous()
    return Molecule(torch.tensor(atoms), columns[:2], columns[2])


def _get_label(known: tuple[str, ...], name: str) -> int:
    return known.index(name) if name in known else len(known)
