"""Results as tables, JSON and a plot."""

from __future__ import annotations

import json
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.contest import BASELINES, OURS, PASSES, Result, Settings
from benchmarks.latency import Latency
from benchmarks.roofline import Roofline

TRAINING = PASSES[1]  # the pass that the targets are about


@dataclass(frozen=True)
class Target:
    name: str
    value: float
    goal: float
    at_most: bool = False

    @property
    def met(self) -> bool:
        return self.value <= self.goal if self.at_most else self.value >= self.goal


@dataclass
class Report:
    settings: Settings
    roofline: Roofline
    results: list[Result] = field(default_factory=list)
    latencies: list[Latency] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def machine(self) -> str:
        device = self.settings.device
        if device.type == "cuda":
            hardware = torch.cuda.get_device_name(device)
        else:
            hardware = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
        return f"{hardware}, {self.settings.dtype}, torch {torch.__version__}"

    def targets(self) -> list[Target]:
        results = [result for result in self.results if TRAINING in result.passes]
        on_gpu = self.settings.device.type == "cuda"
        targets = []
        if ratios := _speedups(results, TRAINING, "compiled"):
            targets.append(Target("Speed-up over compiled, geometric mean", geometric_mean(ratios), 2))
            targets.append(Target("Speed-up over compiled, worst case", min(ratios), 1))
        if ratios := _speedups([result for result in results if result.kind == "2to2"], TRAINING, "stacked"):
            goal = 10 if on_gpu else 25
            targets.append(
                Target("Speed-up over stacked at 2->2, geometric mean", geometric_mean(ratios), goal)
            )
        if large := [result for result in results if result.large]:
            share = geometric_mean(_roofline_share(result, TRAINING) for result in large)
            targets.append(Target("Share of the roofline, large cases", share, 0.7 if on_gpu else 0.5))
            memory = max(
                result.passes[TRAINING][OURS].workspace_bytes / result.tensor_bytes for result in large
            )
            targets.append(Target("Workspace / larger tensor, worst large case", memory, 0.5, at_most=True))
        for latency in self.latencies:
            targets.append(Target(f"{latency.name}, ms", 1e3 * latency.seconds, 1e3 * latency.target, True))
        return targets

    def show(self, console: Console) -> None:
        rates = ", ".join(f"{rate / 1e9:,.0f} by {way}" for way, rate in self.roofline.product_rates.items())
        console.print(
            f"{self.machine}. Matrix product, GFLOP/s: {rates}. "
            f"Copy: {self.roofline.bytes_per_second / 1e9:,.1f} GB/s read plus written."
        )
        for name in self.settings.passes if self.results else ():
            console.print(self._times(name))
        if self.results:
            console.print(self._workspaces(self.settings.passes[-1]))
        absences: dict[tuple[str, str], list[str]] = {}
        for result in self.results:
            for absence in result.left_out.items():
                absences.setdefault(absence, []).append(result.case)
        for (team, reason), cases in absences.items():
            console.print(f"No {team} for {', '.join(cases)}: {reason}.")
        table = _table("Targets, over the cases that ran", "target", "measured", "goal", "met")
        for target in self.targets():
            goal = f"{'≤' if target.at_most else '≥'} {_number(target.goal)}"
            table.add_row(target.name, _number(target.value), goal, "yes" if target.met else "NO")
        if table.rows:
            console.print(table)
        for failure in self.failures:
            console.print(f"FAILED {failure}", style="red")

    def save(self, folder: Path) -> Path:
        """Write the tables, the data and the plot, and return the path that they share up to the suffix."""
        folder.mkdir(parents=True, exist_ok=True)
        stem = folder / f"{self.settings.device.type}-{str(self.settings.dtype).removeprefix('torch.')}"
        targets = [asdict(target) | {"met": target.met} for target in self.targets()]
        data = {"machine": self.machine, "targets": targets} | asdict(self)
        stem.with_suffix(".json").write_text(json.dumps(data, indent=2, default=str), encoding="utf-8")
        with stem.with_suffix(".txt").open("w", encoding="utf-8") as file:
            self.show(Console(file=file, width=150))
        if self.results:
            self._plot(stem.with_suffix(".png"))
        return stem

    def _teams(self, name: str) -> list[str]:
        return [team for team in BASELINES if _speedups(self.results, name, team)]

    def _times(self, name: str) -> Table:
        teams = self._teams(name)
        table = _table(
            f"{name}: ms (our speed-up); * marks a large case", "case", OURS, *teams, "roofline", "error"
        )
        for result in self.results:
            measured = result.passes[name]
            cells = [
                f"{_number(1e3 * measured[team].seconds)} ({_number(*_speedups([result], name, team))}x)"
                if team in measured
                else "-"
                for team in teams
            ]
            share = f"{_roofline_share(result, name):.0%}" if result.floors else "-"
            ours = _number(1e3 * measured[OURS].seconds)
            table.add_row(
                result.case + "*" * result.large, ours, *cells, share, f"{measured[OURS].error:.0e}"
            )
        means = [f"{_number(geometric_mean(_speedups(self.results, name, team)))}x" for team in teams]
        table.add_row("geometric mean", "", *means, style="bold")
        return table

    def _workspaces(self, name: str) -> Table:
        teams = [OURS, *self._teams(name)]
        title = f"{name}: peak MiB beyond inputs, outputs and their gradients"
        table = _table(title, "case", "larger tensor", *teams)
        for result in self.results:
            measured = result.passes[name]
            cells = [
                _number(measured[team].workspace_bytes / 2**20) if team in measured else "-" for team in teams
            ]
            table.add_row(result.case, _number(result.tensor_bytes / 2**20), *cells)
        return table

    def _plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        passes = self.settings.passes
        figure = Figure(figsize=(2 + 5 * len(passes), 2 + 0.3 * len(self.results)), layout="constrained")
        panels = figure.subplots(1, len(passes), sharex=True, sharey=True, squeeze=False)[0]
        for name, panel in zip(passes, panels, strict=True):
            for team, marker in zip(self._teams(name), "s^oD", strict=False):
                rows = [row for row, result in enumerate(self.results) if team in result.passes[name]]
                panel.scatter(_speedups(self.results, name, team), rows, label=team, marker=marker)
            panel.axvline(1, color="black", linewidth=1)
            panel.set(xscale="log", title=name, xlabel="baseline's time / Commutant's time")
            panel.xaxis.set_major_formatter("{x:g}x")
            panel.grid(alpha=0.3)
        panels[0].set_yticks(range(len(self.results)), [result.case for result in self.results])
        panels[0].invert_yaxis()
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
        figure.suptitle(self.machine)
        figure.savefig(path, dpi=130)


def _speedups(results: Sequence[Result], name: str, team: str) -> list[float]:
    passes = [result.passes[name] for result in results]
    return [measured[team].seconds / measured[OURS].seconds for measured in passes if team in measured]


def _roofline_share(result: Result, name: str) -> float:
    return result.floors[name] / result.passes[name][OURS].seconds


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _table(title: str, first: str, *others: str) -> Table:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD)
    table.add_column(first, no_wrap=True)
    for header in others:
        table.add_column(header, justify="right")
    return table
