"""The order of a finite group."""

from __future__ import annotations

import math

from commutant_compiler.caching import cache_on_instance
from commutant_compiler.types.graphs import count_automorphisms
from commutant_compiler.types.groups import Finite


@cache_on_instance
def compute_order(factor: Finite) -> int:
    """Return the order of the group without enumerating its elements."""
    if factor.graph:
        return count_automorphisms(factor.graph)
    if factor.is_ring:
        return factor.size * (2 if factor.kind == "dihedral" and factor.size > 2 else 1)
    if not factor.generators:
        return 1
    from sympy import combinatorics

    group = combinatorics.PermutationGroup(*map(combinatorics.Permutation, factor.generators))
    # Schreier-Sims is slow on the largest groups. This randomized test has no false positives.
    if factor.size >= 8 and group.is_alt_sym():
        return math.factorial(factor.size) // (1 if any(g.is_odd for g in group.generators) else 2)
    return int(group.order())
