"""The records that every suite produces, and their JSON files."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Measurement:
    seconds: float
    workspace_bytes: int | None = None
    error: float | None = None  # relative to the expected results
    variant: str = ""  # the fastest form of a baseline


@dataclass(frozen=True)
class Row:
    """One comparison. `run_suite` sets `suite`, `case`, `machine` and `versions`."""

    work: str
    ours: Measurement
    baselines: dict[str, Measurement] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by baseline
    metrics: dict[str, float] = field(default_factory=dict)  # additional columns, by heading
    suite: str = ""
    case: str = ""
    machine: str = ""
    versions: str = ""

    def get_fastest_baseline(self) -> Measurement | None:
        return min(self.baselines.values(), key=lambda baseline: baseline.seconds, default=None)

    def compute_speedup(self, name: str | None = None) -> float | None:
        """Return the time of the baseline `name`, by default the fastest, divided by ours."""
        baseline = self.baselines.get(name) if name else self.get_fastest_baseline()
        return baseline.seconds / self.ours.seconds if baseline else None


@dataclass
class Results:
    """The rows of one suite on one device. `errors` has a message for each case that gave no result."""

    rows: list[Row] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)


def get_results_path(directory: Path, suite: str, device_type: str) -> Path:
    return directory / f"{suite}-{device_type}.json"


def write_results(path: Path, results: Results) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_text(json.dumps(asdict(results), indent=1) + "\n", encoding="utf-8")
    temporary_path.replace(path)


def read_results(path: Path) -> Results:
    data = json.loads(path.read_text(encoding="utf-8"))
    return Results([_parse_row(row) for row in data["rows"]], data["errors"])


def _parse_row(fields: dict[str, Any]) -> Row:
    baselines = {name: Measurement(**baseline) for name, baseline in fields["baselines"].items()}
    return Row(**fields | {"ours": Measurement(**fields["ours"]), "baselines": baselines})
