"""Run suites with the commands of the performance page, each in its own process, and rank the results.

The options that all suites share are passed on to each.
"""

from __future__ import annotations

import argparse
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from string import Template

from benchmarks.descriptions import SUITES, read_description
from benchmarks.records import get_results_path, read_results
from benchmarks.suite import add_common_arguments
from benchmarks.tables import format_ranking


def build_command(suite: str, variables: dict[str, Path]) -> list[str]:
    """Substitute `variables` into the suite's command. Raise KeyError if one is missing."""
    _, *words = shlex.split(read_description(suite).command)
    return [sys.executable, *(Template(word).substitute(variables) for word in words)]


def main(arguments: Sequence[str] | None = None) -> int:
    selection = argparse.ArgumentParser(add_help=False)
    add = selection.add_argument
    add("--suites", nargs="+", choices=SUITES, default=SUITES, metavar="SUITE", help=", ".join(SUITES))
    add("--data", type=Path, metavar="DIR", help="$DATA in the suites' commands")
    add("--checkpoint", type=Path, metavar="FILE", help="$CHECKPOINT in the suites' commands")
    parser = argparse.ArgumentParser("python -m benchmarks.run", description=__doc__, parents=[selection])
    add_common_arguments(parser)
    options = parser.parse_args(arguments)
    _, common_arguments = selection.parse_known_args(arguments)
    paths = {"DATA": options.data, "CHECKPOINT": options.checkpoint}
    variables = {name: path for name, path in paths.items() if path}

    rows, messages, has_failed = [], [], False
    for suite in options.suites:
        try:
            command = build_command(suite, variables)
        except KeyError as error:
            messages.append(f"{suite}: skipped, because it needs --{error.args[0].lower()}")
            continue
        path = get_results_path(options.out, suite, options.device)
        previous_time = path.stat().st_mtime_ns if path.exists() else None
        start = time.perf_counter()
        status = subprocess.run([*command, *common_arguments], check=False).returncode
        messages.append(f"{suite}: exit status {status} after {time.perf_counter() - start:.0f} s")
        has_failed |= status != 0
        if path.exists() and path.stat().st_mtime_ns != previous_time:
            results = read_results(path)
            rows += results.rows
            messages += [f"  {case}: {message}" for case, message in results.errors.items()]
    print(format_ranking(rows), "", *messages, sep="\n")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
