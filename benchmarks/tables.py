"""Format rows as Markdown tables, for the terminal and the performance page, and plot them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

from benchmarks.records import Measurement, Results, Row


def format_number(value: float | None, suffix: str = "") -> str:
    if value is None:
        return ""
    return f"{value:,.0f}{suffix}" if value >= 100 else f"{value:.3g}{suffix}"


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_column_count: int = 1) -> str:
    """Omit empty columns. The first `text_column_count` are left-aligned, and the others right-aligned."""
    columns = []
    for index, (heading, *cells) in enumerate(zip(headings, *rows, strict=True)):
        if any(cells):
            width = max(map(len, (heading, *cells)))
            align, rule = (str.ljust, "---") if index < text_column_count else (str.rjust, "--:")
            columns.append([align(heading, width), rule.rjust(width, "-"), *(align(c, width) for c in cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def format_results(results: Results) -> str:
    """Return the table of a suite, with its environment, skipped baselines and failed cases."""
    rows = results.rows
    environments = dict.fromkeys(f"{row.machine}; {row.versions}." for row in rows)
    cases_by_reason = defaultdict(dict)
    for row in rows:
        for name, reason in row.skipped.items():
            cases_by_reason[name, reason][row.case] = None
    notes = [
        f"- Skipped {name} in {', '.join(cases)}: {reason}."
        for (name, reason), cases in cases_by_reason.items()
    ]
    notes += [f"- No result for {case}: {message}" for case, message in results.errors.items()]
    return "\n\n".join(filter(None, [*environments, _format_rows(rows), "\n".join(notes)]))


def format_ranking(rows: Iterable[Row]) -> str:
    """Return the rows that have a baseline, lowest speedup first."""
    cells = [
        [
            row.suite,
            row.case,
            row.work,
            _format_milliseconds(row.ours),
            format_number(row.compute_speedup(), "x"),
        ]
        for row in sorted((row for row in rows if row.baselines), key=Row.compute_speedup)
    ]
    return format_table(["Suite", "Case", "Work", "Time, ms", "vs. fastest baseline"], cells, 3)


def format_mean_speedup(rows: Iterable[Row], baseline: str | None = None) -> str:
    speedups = [speedup for row in rows if (speedup := row.compute_speedup(baseline))]
    return format_number(geometric_mean(speedups), "x") if speedups else ""


def plot_speedups(rows: Sequence[Row], path: Path) -> None:
    if not (rows := [row for row in rows if row.baselines]):
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for name in _list_baselines(rows):
        indices = [index for index, row in enumerate(rows) if name in row.baselines]
        axes.scatter([rows[index].compute_speedup(name) for index in indices], indices, label=name)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="baseline's time / Commutant's time", title=rows[0].machine)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(rows)), [f"{row.case}, {row.work}" for row in rows])
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=130)


def _format_rows(rows: Sequence[Row]) -> str:
    baselines, metrics = _list_baselines(rows), list(dict.fromkeys(m for row in rows for m in row.metrics))
    headings = ["Case", "Work", "Time, ms", *(f"vs. {name}" for name in baselines), "MiB", "Baseline MiB"]
    cells = [
        [
            row.case,
            row.work,
            _format_milliseconds(row.ours),
            *(format_number(row.compute_speedup(name), "x") for name in baselines),
            *map(_format_mebibytes, (row.ours, row.get_fastest_baseline())),
            *(format_number(row.metrics.get(name)) for name in metrics),
        ]
        for row in rows
    ]
    for work in dict.fromkeys(row.work for row in rows):
        if len(group := [row for row in rows if row.work == work and row.baselines]) > 1:
            means = [format_mean_speedup(group, name) for name in baselines]
            cells.append(["Geometric mean", work, "", *means, "", "", *[""] * len(metrics)])
    return format_table([*headings, *metrics], cells, 2)


def _list_baselines(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.baselines))


def _format_milliseconds(measurement: Measurement) -> str:
    return format_number(1e3 * measurement.seconds)


def _format_mebibytes(measurement: Measurement | None) -> str:
    if measurement is None or measurement.workspace_bytes is None:
        return ""
    return f"{measurement.workspace_bytes / 2**20:,.1f}"
