"""The built-in specs."""

from __future__ import annotations

from pathlib import Path

import commutant_specs


def list_builtin_specs() -> dict[str, Path]:
    """Return the path of each built-in spec, by name."""
    return {path.stem: path for path in sorted(Path(commutant_specs.__file__).parent.glob("*.yaml"))}


def read_spec_summary(path: Path) -> str:
    """Return the comment on the first line of a spec file."""
    return path.read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")
