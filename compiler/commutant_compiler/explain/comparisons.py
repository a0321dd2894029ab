"""Definitions and time complexity of the rank layers."""

from __future__ import annotations

from commutant_compiler.frontend.model import Node
from commutant_compiler.layers.ordered.ranks import Frequencies, RankLayer, Sort

_EVENTS = {
    "ordered": "x[j,a] <= x[i,a]",
    "categorical": "x[j,a] = x[i,a]",
    "mixed": "x[j,a] <= x[i,a] if column a is ordered, and x[j,a] = x[i,a] if it is categorical",
}
_FREQUENCIES = {
    "marginal": "y[i,a] = P(A(i,a))",
    "joint": "y[i,a,b] = P(A(i,a) and A(i,b))",
    "conditional": "y[i,a,b] = P(A(i,a) given A(i,b))",
}
_RANK_OPERATORS = {"below": "<", "equal": "=", "above": ">"}


def describe_rank_channels(node: Node) -> dict[str, str]:
    """Return the definition of each channel or symbol of a rank layer, or {} for any other layer."""
    layer = node.layer
    if not isinstance(layer, Sort | RankLayer):
        return {}
    table = node.inputs[0].type
    rows = node.type.axes[0]
    each = "pair of columns" if isinstance(layer, Frequencies) and layer.of != ("marginal",) else "column"
    time = {"time": f"{rows} log {rows} for each {each}"}
    if isinstance(layer, Sort):
        return {
            "codes": "each column's order, and the number of values below, equal to and above each"
        } | time
    if isinstance(layer, Frequencies):
        assert table.values
        definitions = {name: _FREQUENCIES[name] for name in layer.of} | {"A(i,a)": _EVENTS[table.values]}
    else:
        names = ["equal"] if table.values == "categorical" else _RANK_OPERATORS
        zero = ", or 0 if column a is categorical" * (table.values == "mixed")
        definitions = {
            n: f"y[i,a] = P(x[j,a] {_RANK_OPERATORS[n]} x[i,a]){zero * (n != 'equal')}" for n in names
        }
        time = time if layer.over else {}
    ends = "; a column is one of either end" * bool(layer.over)
    return (
        definitions
        | {"P": f"a fraction of the rows j along {rows} that have these columns' values{ends}"}
        | time
    )
