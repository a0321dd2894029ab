"""An explanation as plain text."""

from __future__ import annotations

import textwrap

import sympy

from commutant_compiler.explain.explanation import Explanation
from commutant_compiler.explain.formatting import escape_name, format_entries
from commutant_compiler.explain.formulas import Formula, IndexComparison, Indices
from commutant_compiler.explain.outline import Cell, ReportTable, build_outline

WIDTH = 100
INDENT = "  "


def to_text(explanation: Explanation, everything: bool = False) -> str:
    blocks = []
    for section in build_outline(explanation, everything):
        parts = [
            _format_table(part) if isinstance(part, ReportTable) else _format_paragraph(part)
            for part in section.parts
        ]
        body = textwrap.indent("\n\n".join(parts), INDENT)
        blocks.append(f"{escape_name(section.heading)}\n{body}")
    return "\n\n".join(blocks)


def format_formula(formula: Formula) -> str:
    factors = [
        _format_entry(f"{coefficient.symbol}{coefficient.number}", coefficient.indices)
        for coefficient in formula.coefficients
    ]
    factors += [_format_entry(*operand) for operand in formula.operands]
    value = " ".join(factors) or "1"
    for reduce, indices in formula.reductions:
        value = f"{reduce}({','.join(indices)}: {value})"
    orbits = (f"{format_entries(orbit.indices)} ~ {format_entries(orbit.points)}" for orbit in formula.orbits)
    conditions = " and ".join([*map(_format_comparison, formula.comparisons), *orbits])
    notes = "".join(f"; {escape_name(note)}" for note in formula.notes)
    return (
        f"{_format_entry('y', formula.outputs)} = {value}{f' for {conditions}' if conditions else ''}{notes}"
    )


def _format_comparison(comparison: IndexComparison) -> str:
    sides = (f"key[{index}]" if comparison.by_key else index for index in (comparison.left, comparison.right))
    return f" {comparison.sign} ".join(sides)


def _format_entry(tensor: str, indices: Indices) -> str:
    return f"{tensor}[{','.join(indices)}]" if indices else tensor


def _format_paragraph(text: str) -> str:
    return textwrap.fill(escape_name(text), WIDTH, break_long_words=False, break_on_hyphens=False)


def _format_table(table: ReportTable) -> str:
    rows = [
        [_format_cell(cell) for cell in row] for row in ([table.header] if table.header else []) + table.rows
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    justify = [str.rjust if numeric else str.ljust for numeric in table.numeric]
    return "\n".join(
        "  ".join(pad(text, width) for pad, text, width in zip(justify, row, widths, strict=True)).rstrip()
        for row in rows
    )


def _format_cell(cell: Cell) -> str:
    if isinstance(cell, Formula):
        return format_formula(cell)
    if isinstance(cell, int | sympy.Integer):
        return f"{int(cell):,}"
    return escape_name(str(cell))
