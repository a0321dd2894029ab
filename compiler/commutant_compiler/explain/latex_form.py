"""An explanation as a LaTeX document, using only packages that every installation has."""

from __future__ import annotations

import re

import sympy

from commutant_compiler.explain.explanation import Explanation
from commutant_compiler.explain.formatting import format_entries
from commutant_compiler.explain.formulas import Formula, IndexComparison, Indices
from commutant_compiler.explain.outline import Cell, ReportTable, build_outline

PREAMBLE = r"""\documentclass{article}
\usepackage{amsmath,array,longtable}
\usepackage[margin=2cm]{geometry}
\setlength{\LTleft}{0pt}
\setlength{\LTpre}{4pt}
\setlength{\LTpost}{4pt}
\setlength{\parindent}{0pt}
\begin{document}
\small
"""
# The typewriter font has every ASCII character at its own code; the roman one does not.
ESCAPES = {ord(character): rf"\texttt{{\symbol{{{ord(character)}}}}}" for character in '\\~^<>|"`$'}
ESCAPES |= {ord(character): rf"\{character}" for character in "_&%#{}"}
ESCAPES |= {ord(character): f"{{{character}}}" for character in "[]*"}  # `\\` would take them as arguments
REDUCERS = {"sum": r"\sum", "mean": r"\operatorname{mean}", "max": r"\max", "min": r"\min"}


def to_latex(explanation: Explanation, everything: bool = False) -> str:
    blocks = [PREAMBLE]
    for section in build_outline(explanation, everything):
        blocks.append(rf"\subsection*{{{escape_latex(section.heading)}}}")
        blocks += [
            _format_table(part) if isinstance(part, ReportTable) else escape_latex(part)
            for part in section.parts
        ]
    return "\n\n".join([*blocks, r"\end{document}"])


def escape_latex(text: str) -> str:
    """Escape `text` for LaTeX. Non-ASCII characters, which pdflatex may lack, become escape sequences."""
    parts = (part.encode("unicode_escape").decode().replace("\\\\", "\\") for part in text.split(" -> "))
    return r" $\to$ ".join(part.translate(ESCAPES).replace("--", "-{}-") for part in parts)


def _format_formula(formula: Formula) -> str:
    factors = [
        _format_entry(f"{coefficient.symbol}^{{({coefficient.number})}}", coefficient.indices)
        for coefficient in formula.coefficients
    ]
    factors += [_format_entry(*operand) for operand in formula.operands]
    value = " ".join(factors) or "1"
    for reduce, indices in formula.reductions:
        value = f"{_format_entry(REDUCERS[reduce], indices)} {value}"
    conditions = "".join(rf",\quad {_format_comparison(comparison)}" for comparison in formula.comparisons)
    conditions += "".join(
        rf",\quad {_format_subscripts(format_entries(orbit.indices))} \sim {format_entries(orbit.points)}"
        for orbit in formula.orbits
    )
    return "; ".join(
        [f"${_format_entry('y', formula.outputs)} = {value}{conditions}$", *map(escape_latex, formula.notes)]
    )


def _format_comparison(comparison: IndexComparison) -> str:
    indices = (comparison.left, comparison.right)
    sides = (
        _format_entry(r"\mathrm{key}", (i,)) if comparison.by_key else _format_subscripts(i) for i in indices
    )
    return f" {comparison.sign} ".join(sides)


def _format_entry(symbol: str, indices: Indices) -> str:
    return f"{symbol}_{{{_format_subscripts(''.join(indices))}}}" if indices else symbol


def _format_subscripts(indices: str) -> str:
    return re.sub(r"\d+", r"_{\g<0>}", indices)


def _format_table(table: ReportTable) -> str:
    columns = ["r" if numeric else "l" for numeric in table.numeric]
    if columns[-1] == "l":
        fraction = {2: 0.7, 3: 0.6}.get(len(columns), 0.2)
        columns[-1] = rf">{{\raggedright\arraybackslash}}p{{{fraction}\linewidth}}"
    lines = [rf"\begin{{longtable}}{{@{{}}{''.join(columns)}@{{}}}}"]
    if table.header:
        lines.append(" & ".join(map(escape_latex, table.header)) + r" \\ \hline \endhead")
    lines += [" & ".join(map(_format_cell, row)) + r" \\" for row in table.rows]
    return "\n".join([*lines, r"\end{longtable}"])


def _format_cell(cell: Cell) -> str:
    if isinstance(cell, Formula):
        return _format_formula(cell)
    if isinstance(cell, int | sympy.Integer):
        return f"{int(cell):,}"
    if isinstance(cell, str):
        return escape_latex(cell)
    names = {symbol: rf"\mathit{{{escape_latex(symbol.name)}}}" for symbol in cell.free_symbols}
    source = sympy.latex(cell, symbol_names=names, mul_symbol=r"\,")
    # Plain brackets let a long polynomial break across lines.
    return "$" + source.replace(r"\left(", "(").replace(r"\right)", ")") + "$"
