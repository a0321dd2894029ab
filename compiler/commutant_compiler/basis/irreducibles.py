"""The complete basis in the coordinates of irreducible representations, where its maps are sparse.

The eigenspaces of a random symmetric equivariant map are irreducible. By Schur's lemma, an equivariant map
joins two of them only if they are isomorphic, and then by a multiple of an orthogonal matrix. The coordinates
are only a way to compute: weights always belong to orbits.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from commutant_compiler.basis.finite import OrbitBasis
from commutant_compiler.basis.orbits import compute_generator_orbits, compute_orbits, decode_tuples
from commutant_compiler.caching import cache_on_instance
from commutant_compiler.types.groups import Finite

MAX_ATTEMPTS = 3
SAMPLE_COUNT = 4  # one to align the copies, and three to span the quaternions' skew part
MIN_BLOCK_NORM = 1e-6
ZERO_TOLERANCE = 1e-8
MAX_RELATIVE_ERROR = 1e-11


@dataclass(frozen=True, eq=False)
class Irreducibles:
    """With each orbit's weight in w, the map is outputs @ M @ inputs.T.

    M[u, v] = (w @ weights)[f] for each of the `rows` (u, v, f), and is zero elsewhere. Each column of
    `inputs` and `outputs` lies within one orbit of tuples.
    """

    inputs: np.ndarray
    outputs: np.ndarray
    weights: np.ndarray
    rows: np.ndarray


@cache_on_instance
def decompose_into_irreducibles(basis: OrbitBasis) -> Irreducibles | None:
    """Return None if no attempt reaches `MAX_RELATIVE_ERROR`, because its eigenvalues are too close."""
    labels = basis.orbits.labels().reshape(basis.outputs, basis.inputs)
    for seed in range(MAX_ATTEMPTS):
        random = np.random.default_rng(seed)
        decomposition = _sample_decomposition(basis, labels, random)
        probe = random.standard_normal(basis.size)
        sparse = np.zeros((decomposition.outputs.shape[1], decomposition.inputs.shape[1]))
        sparse[decomposition.rows[:, 0], decomposition.rows[:, 1]] = (probe @ decomposition.weights)[
            decomposition.rows[:, 2]
        ]
        error = decomposition.outputs @ sparse @ decomposition.inputs.T - probe[labels]
        if np.linalg.norm(error) <= MAX_RELATIVE_ERROR * np.linalg.norm(probe[labels]):
            return decomposition
    return None


def _sample_decomposition(basis: OrbitBasis, labels: np.ndarray, random: np.random.Generator) -> Irreducibles:
    sources = _sample_subspaces(basis.factor, basis.in_order, random)
    same = basis.in_order == basis.out_order
    targets = sources if same else _sample_subspaces(basis.factor, basis.out_order, random)
    left, right = np.hstack(targets).T, np.hstack(sources)
    samples = np.stack(
        [left @ random.standard_normal(basis.size)[labels] @ right for _ in range(SAMPLE_COUNT)]
    )
    target_spans, source_spans = _get_column_slices(targets), _get_column_slices(sources)
    joined = _compute_block_norms(samples[0], target_spans, source_spans) > MIN_BLOCK_NORM
    member_outputs, member_inputs = np.divmod(basis.orbits.first, basis.inputs)

    inputs, outputs, weights, rows = [], [], [], []
    offsets = np.zeros(3, dtype=np.int64)
    for related in np.unique(joined[joined.any(axis=1)], axis=0):
        copies, others = np.flatnonzero((joined == related).all(axis=1)), np.flatnonzero(related)
        # Rotate each copy so that the first sample joins it to the first copy of the other side by a scalar.
        first_row = samples[:, target_spans[copies[0]]]
        rotations = [_orthogonalize_matrix(first_row[0][:, source_spans[index]].T) for index in others]
        first_column = samples[:, :, source_spans[others[0]]] @ rotations[0]
        ins = np.stack(
            [sources[index] @ rotation for index, rotation in zip(others, rotations, strict=True)], axis=1
        )
        outs = np.stack(
            [
                targets[index] @ _orthogonalize_matrix(first_column[0, target_spans[index]])
                for index in copies
            ],
            axis=1,
        )

        # An orbit's map between two copies is its size times the mean over the group of y[p] x[q]', for any
        # member (p, q). That mean is the projection on the maps that commute with the representation.
        ys, xs, dimension = outs[member_outputs], ins[member_inputs], ins.shape[2]
        units = _compute_commutant_basis(first_column[1:, target_spans[copies[0]]])
        parts = np.einsum("eai,kij,ebj->eabk", ys, units, xs, optimize=True)
        positions = np.argwhere(np.abs(units).max(axis=0) > ZERO_TOLERANCE)
        entries = units[:, positions[:, 0], positions[:, 1]].T
        _, first, shared = np.unique(entries.round(9) + 0.0, axis=0, return_index=True, return_inverse=True)
        weights.append((parts @ entries[first].T).reshape(basis.size, -1) * basis.orbits.sizes[:, None])

        a, b, entry = np.indices((outs.shape[1], ins.shape[1], len(positions))).reshape(3, -1)
        number = (a * ins.shape[1] + b) * len(first) + shared.ravel()[entry]
        rows.append(
            offsets + np.c_[a * dimension + positions[entry, 0], b * dimension + positions[entry, 1], number]
        )
        outputs.append(outs.reshape(basis.outputs, -1))
        inputs.append(ins.reshape(basis.inputs, -1))
        offsets = offsets + [part[-1].shape[1] for part in (outputs, inputs, weights)]
    return Irreducibles(np.hstack(inputs), np.hstack(outputs), np.hstack(weights), np.vstack(rows))


def _sample_subspaces(factor: Finite, order: int, random: np.random.Generator) -> list[np.ndarray]:
    """Orthonormal bases of irreducible subspaces, which together span the functions on tuples."""
    labels = compute_orbits(factor, order).labels()
    tuples, strides = (
        decode_tuples(np.arange(len(labels)), factor.size, order),
        factor.size ** np.arange(order)[::-1],
    )
    images = [np.array(generator)[tuples] @ strides for generator in factor.generators]
    subspaces = []
    for orbit in range(labels.max() + 1):
        members = np.flatnonzero(labels == orbit)
        restricted = {tuple(np.searchsorted(members, image[members]).tolist()) for image in images}
        pairs = compute_generator_orbits(restricted, len(members), 2)
        matrix = random.standard_normal(pairs.count)[pairs.labels()].reshape(len(members), -1)
        eigenvalues, vectors = np.linalg.eigh(matrix + matrix.T)
        embedded = np.zeros((len(labels), len(members)))
        embedded[members] = vectors
        subspaces += np.hsplit(embedded, np.flatnonzero(np.diff(eigenvalues) > ZERO_TOLERANCE) + 1)
    return subspaces


def _get_column_slices(subspaces: list[np.ndarray]) -> list[slice]:
    """Return the column slice of each subspace in `np.hstack(subspaces)`."""
    bounds = itertools.accumulate((subspace.shape[1] for subspace in subspaces), initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))


def _compute_block_norms(matrix: np.ndarray, rows: list[slice], columns: list[slice]) -> np.ndarray:
    squares = matrix**2
    for axis, spans in enumerate((rows, columns)):
        squares = np.add.reduceat(squares, [span.start for span in spans], axis)
    return np.sqrt(squares)


def _orthogonalize_matrix(matrix: np.ndarray) -> np.ndarray:
    """Return the orthogonal matrix nearest to `matrix`."""
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    return left @ right


def _compute_commutant_basis(samples: np.ndarray) -> np.ndarray:
    """An orthonormal basis of the span of random maps that commute with one irreducible representation.

    The span is the real numbers, the complex numbers or the quaternions: the identity, and skew matrices.
    """
    dimension = samples.shape[1]
    skew = (samples - samples.transpose(0, 2, 1)).reshape(len(samples), -1)
    _, singular_values, units = np.linalg.svd(skew, full_matrices=False)
    units = units[singular_values > ZERO_TOLERANCE * np.linalg.norm(samples)].reshape(
        -1, dimension, dimension
    )
    return np.concatenate([np.eye(dimension)[None] / np.sqrt(dimension), units])
