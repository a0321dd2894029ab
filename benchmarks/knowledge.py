"""Knowledge graphs.

The evaluation of a link predictor on a split's validation and test triples: the model and the ranking. Each
evaluation rebuilds the graph's index tables. The first in a process also loads the cached kernels.

    python -m benchmarks.knowledge --checkpoint $CHECKPOINT --data $DATA/grail/fb237_v1_ind
"""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

import commutant
from benchmarks.compare import (
    Implementation,
    compare,
)
from benchmarks.records import Measurement, Row
from benchmarks.suite import Cases, run_suite
from commutant.benchmark.timing import (
    measure_mean_seconds,
)
from commutant.knowledge import KnowledgeGraph, LinkPredictor, rank, read_triples


def run_case(options: Namespace) -> Iterator[Row]:
    predictor = LinkPredictor.load(options.checkpoint, options.backend)
    predictor.model.to(options.device)
    train, valid, test = (read_triples(options.data / f"{part}.txt") for part in ("train", "valid", "test"))
    graph = KnowledgeGraph.of(train, valid + test, predictor.relations)
    queries, rankings = graph.numbered(valid + test), []

    def evaluate_queries() -> list[Tensor]:
        commutant.forget_graphs()
        rankings.append(rank(partial(predictor.scores, graph), graph, queries))
        return []

    yield Row("first evaluation", Measurement(measure_mean_seconds(evaluate_queries, options.device)))
    row = compare(options, "evaluation", Implementation(evaluate_queries), {})
    yield replace(row, metrics={"MRR": rankings[-1].mrr})


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--checkpoint", type=Path, required=True, metavar="FILE")
    add("--data", type=Path, required=True, metavar="DIR", help="has train.txt, valid.txt and test.txt")


def create_cases(options: Namespace) -> Cases:
    return {f"{options.checkpoint.stem} on {options.data.name}": partial(run_case, options)}


if __name__ == "__main__":
    sys.exit(run_suite("knowledge"))
