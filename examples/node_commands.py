"""Shared code of the examples that classify the nodes of a graph in CSV files."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

import torch
from csv_table import DataError, write_rows
from data_parallel import is_rank_zero, use_process_group
from graph_layout import Layout
from graph_tables import read_graph
from node_graph import UNLABELLED, Graph
from option_types import add_backend_and_device, random_seed
from rich.console import Console
from rich.progress import track
from table_columns import strip_float_suffix
from torch import Tensor

import commutant
from commutant.checkpoints import read_notes

Options = argparse.Namespace


def require_writable(parser: argparse.ArgumentParser, options: Options, *outputs: str) -> None:
    """Validate the `outputs` paths before training. None may be a file that another option names."""
    paths = {name: path for name, path in vars(options).items() if isinstance(path, Path)}
    for output in paths.keys() & set(outputs):
        path, others = paths[output], [other.resolve() for name, other in paths.items() if name != output]
        if path.is_dir() or not path.parent.is_dir():
            parser.error(f"cannot write {path}: name a file in a directory that exists")
        if path.resolve() in others:
            parser.error(f"cannot write {path}: this command uses that file for something else")


class Commands:
    """Subcommands that each read a graph and say how they read it."""

    def __init__(self, description: str) -> None:
        self._parser = argparse.ArgumentParser(
            description=description, formatter_class=argparse.RawTextHelpFormatter
        )
        self._commands = self._parser.add_subparsers(required=True)

    def add(self, run: Callable[[Graph, Options], None]) -> Callable[..., Any]:
        """Register `run` as a subcommand, and return its `add_argument`."""
        parser = self._commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        parser.set_defaults(run=run)
        add = parser.add_argument
        add("nodes", type=Path, help="a CSV file with a row for each node")
        add("edges", type=Path, help="a CSV file with a row for each edge; their direction is ignored")
        add("--seed", type=random_seed, default=0)
        add_backend_and_device(parser)
        Layout.add_options(parser)
        return add

    def run(self, arguments: list[str] | None) -> None:
        options = self._parser.parse_args(arguments)
        require_writable(self._parser, options, "output")
        try:
            graph = read_graph(options.nodes, options.edges, Layout.of(options))
            with use_process_group(options.device):
                print(graph.describe(), file=sys.stderr)
                torch.manual_seed(options.seed)
                options.run(graph, options)
        except (DataError, ValueError, OSError) as error:
            self._parser.exit(2, f"{error}\n")
        except KeyboardInterrupt:
            self._parser.exit(130, "Stopped.\n")


def track_steps(count: int, description: str) -> Iterable[int]:
    console = Console(stderr=True)
    return track(
        range(1, count + 1), description, console=console, transient=True, disable=not console.is_terminal
    )


def get_split(graph: Graph, seed: int, *required_roles: str) -> dict[str, Tensor]:
    split = graph.split(seed)
    for role in required_roles:
        if not len(split[role]):
            raise DataError(f"{graph.path} has no labelled node in the split {role!r}")
    return split


def compute_accuracy(graph: Graph, scores: Tensor, nodes: Tensor) -> float:
    """In percent. `scores` is [all nodes, classes]."""
    return 100 * (scores.argmax(1).cpu()[nodes] == graph.labels[nodes]).double().mean().item()


def save(model: commutant.Model, path: Path, key: str, metadata: dict[str, Any]) -> None:
    if is_rank_zero():
        commutant.save(model, path, notes={key: json.dumps(metadata)})
    print(f"saved {path}", file=sys.stderr)


def load(options: Options, key: str) -> tuple[commutant.Model, dict[str, Any]]:
    if key not in (notes := read_notes(options.model)):
        raise DataError(f"{options.model} was not trained by this script")
    return commutant.load(options.model, options.backend).to(options.device).eval(), json.loads(notes[key])


def add_node_option(add: Callable[..., Any]) -> None:
    description = "the nodes to classify; default: those without a label, or else all"
    add("--node", nargs="+", action="extend", default=[], metavar="ID", help=description)


def select_nodes(graph: Graph, names: list[str]) -> list[int]:
    index = {strip_float_suffix(name): node for node, name in enumerate(graph.ids)}
    if unknown := [name for name in names if strip_float_suffix(name) not in index]:
        raise DataError(f"{graph.path} has no node {unknown[0]!r}")
    unlabelled = (graph.labels == UNLABELLED).nonzero()[:, 0].tolist()
    return [index[strip_float_suffix(name)] for name in names] or unlabelled or list(range(len(graph.ids)))


def write_predictions(
    graph: Graph,
    nodes: list[int],
    scores: Tensor,
    classes: Sequence[str],
    title: str,
    stream: TextIO | None = None,
) -> None:
    """`scores` is [all nodes, classes]."""
    best, labels = (part.tolist() for part in scores.cpu()[nodes].max(1))
    rows = [
        [graph.ids[node], classes[label], f"{score:.4f}"]
        for node, label, score in zip(nodes, labels, best, strict=True)
    ]
    write_rows(stream or sys.stdout, [["id", "predicted", title], *rows])
