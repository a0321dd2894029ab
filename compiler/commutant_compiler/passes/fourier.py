"""The Fourier transform on S_k, which block-diagonalizes the k! products of a k->k layer.

Visit only the tuples i <= j <= ..., and transform the k! entries of each: F = sum of x[t] R(t). Then
y[p] = sum of x[ps] W[s] becomes one small matrix product for each irreducible R: F · sum of R(s)ᵀ W[s].
That is 2 channel products in place of 4 at k = 2, and 10 in place of 36 at k = 3. Weight gradients
factor alike.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from commutant_compiler.ir.algebra import (
    Renaming,
    add,
    get_factors,
    get_terms,
    map_children,
    mul,
    substitute,
    where,
)
from commutant_compiler.ir.kernels import Kernel, Store, get_domain
from commutant_compiler.ir.nodes import Dim, DimKind, Expr, Index, IndexEqual, Load, Sum, Tensor
from commutant_compiler.passes.horizontal_fusion import hoist_sums
from commutant_compiler.types.groups import Permutation

# Past order 3 the k! epilogues make a kernel too large. With fewer channels, it saves too little to be
# worth its longer build.
MAX_ORDER = 3
MIN_CHANNELS = 4

Matrix = list[list[float]]


@dataclass(frozen=True)
class _Entry:
    """One entry of one irreducible representation."""

    irreducible: int
    row: int
    column: int
    dimension: int


@cache
def _compute_transform(order: int) -> dict[_Entry, dict[Permutation, float]]:
    """Each entry's value at each permutation: the trivial, sign and (at order 3) standard representation."""
    plane = [
        [1 / math.sqrt(2), -1 / math.sqrt(2), 0],
        [1 / math.sqrt(6), 1 / math.sqrt(6), -2 / math.sqrt(6)],
    ]
    entries: dict[_Entry, dict[Permutation, float]] = {}
    for images in itertools.permutations(range(order)):
        matrices: list[Matrix] = [[[1]], [[(-1) ** sum(a > b for a, b in itertools.combinations(images, 2))]]]
        if order == 3:
            matrices.append([[sum(u[images[t]] * v[t] for t in range(3)) for v in plane] for u in plane])
        for number, matrix in enumerate(matrices):
            for row, column in itertools.product(range(len(matrix)), repeat=2):
                entry = _Entry(number, row, column, len(matrix))
                entries.setdefault(entry, {})[images] = round(matrix[row][column], 15)
    return entries


class _Orbit:
    """The permutations of some indices of a kernel's domain."""

    def __init__(self, indices: tuple[Index, ...]) -> None:
        self.indices, self.transform = indices, _compute_transform(len(indices))
        self.entries = list(self.transform)
        self.permutations = list(itertools.permutations(range(len(indices))))

    def get_renaming(self, images: Permutation) -> Renaming:
        return {index: self.indices[image] for index, image in zip(self.indices, images, strict=True)}

    def enumerate_permuted(self, expr: Expr) -> dict[Expr, Permutation]:
        return {substitute(expr, self.get_renaming(images)): images for images in self.permutations}

    def build_spectrum(self, expr: Expr, entry: _Entry) -> Expr:
        permuted = self.enumerate_permuted(expr)
        return add(*(mul(self.transform[entry][images], value) for value, images in permuted.items()))

    def build_inverse(self, values: dict[_Entry, Expr], images: Permutation) -> Expr:
        weights = {e: e.dimension * self.transform[e][images] / len(self.permutations) for e in self.entries}
        return add(*(mul(weights[entry], value) for entry, value in values.items()))

    def build_stabilizer_scale(self) -> Expr:
        """One over the number of permutations that fix an ascending tuple."""
        ties = [IndexEqual(left, right) for left, right in itertools.pairwise(self.indices)]
        return add(1, *(where([tie], mul(-1 / 2)) for tie in ties), where(ties, mul((len(ties) - 1) / 6)))

    def create_stack(self, name: str, indices: tuple[Index, ...]) -> dict[_Entry, Load]:
        tensor = Tensor(name, (Dim(DimKind.STACK, len(self.entries)), *(index.dim for index in indices)))
        return {entry: tensor[(slot, *indices)] for slot, entry in enumerate(self.entries)}


def apply_symmetric_fourier(kernels: list[Kernel]) -> list[Kernel]:
    return [
        part
        for kernel in kernels
        for part in _rewrite_mixing(kernel) or _rewrite_weight_gradient(kernel) or [kernel]
    ]


def _iter_orbits(domain: tuple[Index, ...]) -> Iterator[_Orbit]:
    if not any(index.owner for index in domain):
        for dim in dict.fromkeys(index.dim for index in domain):
            indices = tuple(index for index in domain if index.dim == dim)
            if 2 <= len(indices) <= MAX_ORDER:
                yield _Orbit(indices)


def _has_enough_channels(expr: Expr) -> bool:
    kinds = (DimKind.STACK, DimKind.CHANNEL)
    return all(
        index.dim.kind in kinds and (index.dim.kind == DimKind.STACK or index.dim.extent({}) >= MIN_CHANNELS)
        for index in expr.free
        if index.dim.size
    )


def _find_channel_products(expr: Expr) -> dict[Expr, tuple[Sum, Load]]:
    """The channel products among an expression's terms, by the value that they mix."""
    found = {}
    for term in get_terms(expr):
        if isinstance(term, Sum) and not get_domain(term.indices) and _has_enough_channels(term.body):
            factors = get_factors(term.body)
            match [factor for factor in factors if not get_domain(factor.free)]:
                case [Load() as weight] if weight.free >= set(term.indices):
                    found[mul(*(factor for factor in factors if factor != weight))] = (term, weight)
    return found


def _rewrite_mixing(kernel: Kernel) -> list[Kernel]:
    nodes = dict.fromkeys(node for store in kernel.stores for node in store.value.walk())
    for orbit, channel_products in itertools.product(
        _iter_orbits(kernel.domain), filter(None, map(_find_channel_products, nodes))
    ):
        mixed, (first, weight) = next(iter(channel_products.items()))
        permuted = orbit.enumerate_permuted(mixed)
        if len(permuted) == len(orbit.permutations) and all(
            value in channel_products
            and channel_products[value][0].indices == first.indices
            and channel_products[value][1].free == weight.free
            for value in permuted
        ):
            return _transform_mixing(
                kernel, orbit, mixed, {permuted[value]: channel_products[value] for value in permuted}
            )
    return []


def _transform_mixing(
    kernel: Kernel, orbit: _Orbit, mixed: Expr, products: dict[Permutation, tuple[Sum, Load]]
) -> list[Kernel]:
    first, weight = products[orbit.permutations[0]]
    target = kernel.stores[0].target
    outer = [index for index in target.subscripts if isinstance(index, Index) and index in weight.free]
    weights = orbit.create_stack(f"{target.tensor.name}_weights", (*outer[:-1], *first.indices, *outer[-1:]))
    prepare = []
    for entry, load in weights.items():
        values = orbit.transform[_Entry(entry.irreducible, entry.column, entry.row, entry.dimension)]
        prepare.append(Store(load, add(*(mul(values[images], w) for images, (_, w) in products.items()))))

    spectra = {entry: orbit.build_spectrum(mixed, entry) for entry in orbit.entries}
    results = {
        entry: add(*(Sum(first.indices, mul(spectra[a], weights[b])) for a, b in _iter_factor_pairs(entry)))
        for entry in orbit.entries
    }
    # The stores are permuted with a marker in place of the products, which all of them share.
    marker = Tensor("products", ())[()]
    terms = [term for term, _ in products.values()]

    def insert_marker(expr: Expr) -> Expr:
        if set(terms) <= set(get_terms(expr)):
            return add(marker, *(insert_marker(term) for term in get_terms(expr) if term not in terms))
        return map_children(expr, insert_marker)

    def replace_marker(expr: Expr, value: Expr) -> Expr:
        return value if expr == marker else map_children(expr, lambda child: replace_marker(child, value))

    stores = []
    for images, store in itertools.product(orbit.permutations, kernel.stores):
        permuted = Store(store.target, insert_marker(store.value)).renamed(orbit.get_renaming(images))
        stores.append(
            Store(permuted.target, replace_marker(permuted.value, orbit.build_inverse(results, images)))
        )
    return [Kernel((), tuple(prepare)), Kernel(kernel.domain, tuple(stores), orbit.indices)]


def _iter_factor_pairs(entry: _Entry, transposed: bool = False) -> Iterator[tuple[_Entry, _Entry]]:
    """The pairs of entries whose products sum to this entry of A · B, or of Aᵀ · B."""
    for inner in range(entry.dimension):
        left = (inner, entry.row) if transposed else (entry.row, inner)
        yield (
            _Entry(entry.irreducible, *left, entry.dimension),
            _Entry(entry.irreducible, inner, entry.column, entry.dimension),
        )


def _rewrite_weight_gradient(kernel: Kernel) -> list[Kernel]:
    passes = hoist_sums(kernel)
    if kernel.domain or len({one.domain for one in passes}) > 1:
        return []
    stores = [one.stores[0] for one in passes]
    shared = [
        factor
        for factor in get_factors(stores[0].value)
        if all(factor in get_factors(s.value) for s in stores)
    ]
    targets = {mul(*(f for f in get_factors(s.value) if f not in shared)): s.target for s in stores}
    fixed, varying = mul(*shared), next(iter(targets))
    for orbit in _iter_orbits(passes[0].domain):
        permuted = orbit.enumerate_permuted(varying)
        complete = (
            len(stores) == len(permuted) == len(orbit.enumerate_permuted(fixed)) == len(orbit.permutations)
        )
        if complete and permuted.keys() == targets.keys() and _has_enough_channels(stores[0].value):
            break
    else:
        return []

    target = stores[0].target
    indices = tuple(index for index in target.subscripts if isinstance(index, Index))
    sums = orbit.create_stack(f"{target.tensor.name}_spectrum", indices)
    accumulate = [
        Store(
            load,
            mul(
                orbit.build_stabilizer_scale(),
                orbit.build_spectrum(fixed, a),
                orbit.build_spectrum(varying, b),
            ),
            accumulate=True,
        )
        for entry, load in sums.items()
        for a, b in _iter_factor_pairs(entry, transposed=True)
    ]
    finish = [
        Store(targets[value], orbit.build_inverse(dict(sums), images)) for value, images in permuted.items()
    ]
    return [Kernel(passes[0].domain, tuple(accumulate), orbit.indices), Kernel((), tuple(finish))]
