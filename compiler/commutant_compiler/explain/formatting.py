"""Text formatting shared by all output formats of `explain`."""

from __future__ import annotations

from decimal import Decimal

from commutant_compiler.errors import escape_control_characters
from commutant_compiler.types.families import Copies, Domains, Family, Pairs, Tuples
from commutant_compiler.types.groups import Axes, Factor, Finite, Positional, Within
from commutant_compiler.types.index_sets import Edges, Graphs, IndexSet


def escape_name(name: str) -> str:
    """Escape the control characters of `name`, including newlines."""
    return escape_control_characters(name).replace("\n", "\\n")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_entries(entries: tuple[object, ...]) -> str:
    joined = ",".join(map(str, entries))
    return f"({joined})" if len(entries) > 1 else joined


def format_signature(in_axes: Axes, out_axes: Axes) -> str:
    return f"[{', '.join(in_axes)}] -> [{', '.join(out_axes)}]"


def _describe_domains(domains: Domains) -> str:
    if isinstance(domains, Pairs):
        rule = (
            "of which one holds the other" if domains.inside else f"that share {domains.least} or more nodes"
        )
        return f"the overlaps of {domains.left.name} and {domains.right.name} {rule}"
    if isinstance(domains, Copies):
        return f"the {domains.side} domain of each of {domains.pairs.name}"
    if not isinstance(domains, Family):
        return f"the subgraphs of {domains.greatest} nodes"
    if not domains.is_searched:
        return f"the sets of nodes that {domains.name} stands for"
    sizes = " to ".join(map(str, dict.fromkeys((domains.least, domains.greatest))))
    return f"the induced {'matches of a template' if domains.template else domains.kind} of {sizes} nodes"


def describe_factor(factor: Factor) -> str:
    if isinstance(factor, Tuples):
        tuples = f"the {factor.order}-tuples of nodes in each of {factor.domains.name}"
        return tuples if factor.order else _describe_domains(factor.domains)
    if isinstance(factor, IndexSet) and factor.derivation:
        return (
            f"derived from {factor.derivation.sources[0]} ({factor.derivation.operation.replace('_', ' ')})"
        )
    if isinstance(factor, Edges):
        return f"the edges of a sparse tensor over [{', '.join(factor.ends)}]"
    if isinstance(factor, Graphs):
        return "the graphs of a batch"
    if isinstance(factor, Within):
        return f"all permutations within each element of {factor.outer}, any size"
    if isinstance(factor, Positional):
        return "ordered by position, any length"
    if not isinstance(factor, Finite):
        return "all permutations, any size"
    if factor.graph:
        edges = format_count(len(factor.graph.edges), "directed edge" if factor.graph.directed else "edge")
        return f"automorphisms of a graph with {format_count(factor.size, 'node')} and {edges}"
    if factor.candidates:
        names = ", ".join(name for name, _ in factor.candidates)
        return f"{format_count(factor.size, 'point')}, with the candidate symmetries {names}"
    source = format_count(len(factor.generators), "generator") if factor.kind == "generators" else factor.kind
    return f"{source}, on {format_count(factor.size, 'point')}"


def format_large_number(number: int) -> str:
    """Use scientific notation from 10**18: a group's order can exceed Python's limit on integer digits."""
    return f"{number:,}" if number < 10**18 else f"{Decimal(number):.3e}"
