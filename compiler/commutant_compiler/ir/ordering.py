"""The contraction order of a reduction's operands, and the layout of the intermediate tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from commutant_compiler.ir.nodes import Index

# The order must depend on the spec alone, so sizes that are given at run time are assumed to be this.
TYPICAL_SIZE = 32
MAX_SEARCHED_OPERANDS = 6


def sort_indices(indices: Iterable[Index]) -> tuple[Index, ...]:
    """The usual order: batch, axes, points, slots, channels. Inner indices directly follow their owner."""

    def get_sort_key(index: Index) -> tuple[int, list[str]]:
        ancestry = (*index.owners, index)
        return ancestry[0].dim.kind.rank, [member.name for member in ancestry]

    return tuple(sorted(indices, key=get_sort_key))


def find_contraction_path(
    operands: Sequence[frozenset[Index]], result: frozenset[Index], bounded: bool = False
) -> list[tuple[int, ...]]:
    """Each step takes some operands from the list, and appends their result.

    If `bounded`, no such result is larger than the largest operand or the final result.
    """
    import opt_einsum

    indices = sort_indices(frozenset().union(*operands))
    letters = {index: opt_einsum.get_symbol(number) for number, index in enumerate(indices)}
    ordered = [[index for index in indices if index in operand] for operand in (*operands, result)]
    *terms, output = ("".join(letters[index] for index in operand) for operand in ordered)
    path, _ = opt_einsum.contract_path(
        f"{','.join(terms)}->{output}",
        *(tuple(index.dim.size or TYPICAL_SIZE for index in operand) for operand in ordered[:-1]),
        shapes=True,
        optimize="optimal" if len(operands) <= MAX_SEARCHED_OPERANDS else "greedy",
        memory_limit="max_input" if bounded else None,
    )
    return [tuple(step) for step in path]
