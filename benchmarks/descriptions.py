"""The suites of the performance page, and the title, method and command in each one's docstring."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from pathlib import Path

SUITES = (
    "dense",
    "groups",
    "molecules",
    "sparse",
    "knowledge",
    "transfer",
    "ptensors",
    "products",
    "ordered",
    "ranks",
    "first_step",
    "latency",
    "scaling",
)


@dataclass(frozen=True)
class Description:
    title: str
    method: str
    command: str


def read_description(suite: str) -> Description:
    source = Path(__file__).with_name(f"{suite}.py").read_text(encoding="utf-8")
    docstring = ast.get_docstring(ast.parse(source)) or ""
    match = re.fullmatch(r"([^\n]+)\.\n\n(.+)\n\n    (python -m benchmarks.+)", docstring, re.DOTALL)
    if not match:
        raise ValueError(f"the docstring of benchmarks/{suite}.py needs a title, a method and a command")
    return Description(match[1], match[2], " ".join(match[3].split()))
