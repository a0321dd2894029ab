"""The kinds of factor. A new one is a `FactorKind` in a file here, and an entry in a list below."""

from commutant_compiler.spec.factors import automorphisms, candidates, generators, sized, within
from commutant_compiler.spec.factors.kind import FactorKind
from commutant_compiler.types.groups import Factor, Positional, Symmetric

WORDS: dict[str, Factor] = {"symmetric": Symmetric(), "ordered": Positional()}
FINITE = [sized.CYCLIC, sized.DIHEDRAL, sized.TRIVIAL, generators.GENERATORS, automorphisms.AUTOMORPHISMS]
FACTORS: list[FactorKind[Factor]] = [*FINITE, within.WITHIN, candidates.create_candidates_kind(FINITE)]
