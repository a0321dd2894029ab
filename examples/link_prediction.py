"""Link prediction and logical queries on your own files of `head relation tail` lines."""

from __future__ import annotations

import argparse
import functools
import io
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Container
from pathlib import Path

import torch
from csv_table import escape_formula
from data_parallel import all_reduce_mean, get_local_shard, is_rank_zero, use_process_group, wrap_in_ddp
from option_types import add_backend_and_device, positive, random_seed
from rich.console import Console
from rich.progress import Progress

import commutant
from commutant import backends
from commutant.knowledge import (
    Answers,
    KnowledgeError,
    KnowledgeGraph,
    LinkPredictor,
    Triple,
    answer,
    degree_scorer,
    parse_query,
    rank,
    read_triples,
    training_steps,
)

LOSS_REPORT_COUNT = 10


def print_status(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def create_progress_bar() -> Progress:
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


def read_triple_files(paths: list[Path], known_names: Container[str] = ()) -> list[Triple]:
    return [triple for path in paths for triple in read_triples(path, known_names)]


def read_nonempty_triples(paths: list[Path], known_names: Container[str] = ()) -> list[Triple]:
    if not (triples := read_triple_files(paths, known_names)):
        raise KnowledgeError(f"there are no triples in {', '.join(map(str, paths))}")
    return triples


def load_predictor(options: argparse.Namespace) -> LinkPredictor:
    predictor = LinkPredictor.load(options.checkpoint, options.backend)
    predictor.model.to(options.device)
    return predictor


def train(options: argparse.Namespace) -> None:
    facts = read_nonempty_triples([options.graph])
    if options.output.is_dir() or not options.output.parent.is_dir():
        raise KnowledgeError(f"--output must name a file in a directory that exists, but is {options.output}")
    for source in filter(None, (options.graph, options.checkpoint)):
        if options.output.exists() and options.output.samefile(source):
            raise KnowledgeError(f"--output would overwrite {source}, which this run reads")
    torch.manual_seed(options.seed)
    if options.checkpoint:
        predictor = load_predictor(options)
    else:
        predictor = LinkPredictor.untrained(options.model, KnowledgeGraph.of(facts), options.backend)
        predictor.model.to(options.device)
    graph = KnowledgeGraph.of(facts, first_relations=predictor.relations)
    print_status(
        f"{len(graph.facts):,} facts, {len(graph.entities):,} entities, {len(graph.relations):,} relations"
    )

    optimizer = torch.optim.AdamW(predictor.model.parameters(), options.learning_rate, fused=True)
    replica = wrap_in_ddp(predictor.model)
    steps = map(
        all_reduce_mean,
        training_steps(
            predictor, graph, optimizer, options.batch_size, options.negatives, replica, get_local_shard
        ),
    )
    losses, report_interval = [], math.ceil(options.steps / LOSS_REPORT_COUNT)
    try:
        with create_progress_bar() as progress:
            for loss in progress.track(
                itertools.islice(steps, options.steps), options.steps, description="Training"
            ):
                losses.append(loss)
                if not math.isfinite(loss):
                    raise KnowledgeError(f"the loss is {loss} at step {len(losses)}; lower --learning-rate")
                if len(losses) % report_interval == 0:
                    print_status(f"Step {len(losses)}: loss {statistics.mean(losses[-report_interval:]):.4f}")
    except KeyboardInterrupt:
        if not losses:
            raise
        print_status("Interrupted.")
    if is_rank_zero():
        predictor.save(options.output)
    print(f"Saved {options.output} after {len(losses)} steps")


def evaluate(options: argparse.Namespace) -> None:
    facts = read_nonempty_triples([options.graph])
    names = set(itertools.chain.from_iterable(facts))
    queries, filter_triples = (
        read_nonempty_triples(options.queries, names),
        read_triple_files(options.filter, names),
    )
    predictor = load_predictor(options) if options.checkpoint else None
    graph = KnowledgeGraph.of(facts, queries, predictor.relations if predictor else ())
    observed = KnowledgeGraph.of(facts)
    if unseen := [triple for triple in queries if not observed.covers(triple)]:
        print_status(
            f"{len(unseen):,} of the queries, such as {tuple(unseen[0])}, have a name that no fact has."
        )
    if repeated := len(set(queries) & set(facts)):
        print_status(f"{repeated:,} of the queries are facts of the graph, so a model can see their answers.")
    if predictor:
        scorer = functools.partial(predictor.scores, graph)
    else:
        scorer = degree_scorer(graph, by_relation=options.heuristic == "relation-degree")

    known, start = graph.numbered(filter(graph.covers, filter_triples)), time.perf_counter()
    with create_progress_bar() as progress:
        task = progress.add_task("Ranking", total=2 * len(queries))
        ranking = rank(
            scorer, graph, graph.numbered(queries), known, functools.partial(progress.advance, task)
        )
    print(
        f"Ranked both ends of {len(queries):,} triples among {len(graph.entities):,} entities "
        f"in {time.perf_counter() - start:.1f} s"
    )
    print(f"Hits@1 {ranking.hits(1):.4f} Hits@3 {ranking.hits(3):.4f}")
    print(ranking)


def print_best(graph: KnowledgeGraph, order: torch.Tensor, scores: torch.Tensor, count: int) -> None:
    for entity in order[:count].tolist():
        print(f"{scores[entity]:.4f}\t{escape_formula(graph.entities[entity])}")


def predict(options: argparse.Namespace) -> None:
    predictor = load_predictor(options)
    graph = KnowledgeGraph.of(read_nonempty_triples([options.graph]), first_relations=predictor.relations)
    is_inverse = options.head is None
    anchors = torch.tensor([graph.entities.number(options.tail if is_inverse else options.head)])
    relations = torch.tensor([graph.relations.number(options.relation) + is_inverse * len(graph.relations)])
    scores = predictor.scores(graph, anchors, relations)[0].cpu()
    known = Answers(graph, graph.facts).mask(anchors, relations)[0]
    if known.any() and not options.known:
        print_status(f"Left out: {int(known.sum()):,} that the graph already states. --known shows them.")
    order = scores.argsort(descending=True, stable=True)
    print_best(graph, order if options.known else order[~known[order]], scores.sigmoid(), options.top)


def query(options: argparse.Namespace) -> None:
    parsed, predictor = parse_query(options.query), load_predictor(options)
    graph = KnowledgeGraph.of(read_nonempty_triples([options.graph]), first_relations=predictor.relations)
    members = answer(parsed, graph, functools.partial(predictor.project, graph))
    print_best(graph, members.argsort(descending=True, stable=True), members, options.top)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    files = {"type": Path, "nargs": "+", "action": "extend", "metavar": "FILE"}
    checkpoint = {
        "type": Path,
        "metavar": "FILE",
        "help": "one that `train` saved, or one of ULTRA's authors",
    }

    def add_command(run: Callable[[argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(run.__name__, help=summary, description=summary)
        subparser.set_defaults(run=run)
        subparser.add_argument("--graph", required=True, type=Path, metavar="FILE", help="the observed facts")
        add_backend_and_device(subparser)
        return subparser

    subparser = add_command(train, "Train a model on a graph's facts")
    start = subparser.add_mutually_exclusive_group()
    start.add_argument("--model", default="ultra", help="ultra (the default), isdea, nbfnet or a spec file")
    start.add_argument("--checkpoint", **checkpoint)
    subparser.add_argument(
        "--output", type=Path, required=True, metavar="FILE", help="the checkpoint to write"
    )
    subparser.add_argument("--steps", type=positive(int), default=300)
    subparser.add_argument("--batch-size", type=positive(int), default=8)
    subparser.add_argument("--negatives", type=positive(int), default=256)
    subparser.add_argument("--learning-rate", type=positive(float), default=1e-3)
    subparser.add_argument("--seed", type=random_seed, default=0)

    subparser = add_command(evaluate, "Rank the heads and tails of held-out triples")
    ranker = subparser.add_mutually_exclusive_group(required=True)
    ranker.add_argument("--checkpoint", **checkpoint)
    ranker.add_argument("--heuristic", choices=("degree", "relation-degree"), help="a baseline, for no model")
    subparser.add_argument("--queries", required=True, help="the triples to rank", **files)
    subparser.add_argument(
        "--filter", default=[], help="further known facts, which are filtered from the ranking", **files
    )

    predict_parser = add_command(predict, "Print the likeliest tails of a head, or heads of a tail")
    anchor = predict_parser.add_mutually_exclusive_group(required=True)
    anchor.add_argument("--head")
    anchor.add_argument("--tail")
    predict_parser.add_argument("--relation", required=True)
    predict_parser.add_argument(
        "--known", action="store_true", help="also show what the graph already states"
    )

    query_parser = add_command(query, "Print the likeliest answers to a logical query")
    query_parser.add_argument(
        "query", help="""such as 'directed("Agnès Varda") and not inverse genre(Drama)'"""
    )
    for subparser in (predict_parser, query_parser):
        subparser.add_argument("--checkpoint", required=True, **checkpoint)
        subparser.add_argument("--top", type=positive(int), default=10)
    return parser


def main(arguments: list[str] | None = None) -> None:
    parser = build_parser()
    options = parser.parse_args(arguments)
    if options.backend not in ("auto", *backends.list_available_backends(options.device)):
        parser.error(f"the backend {options.backend} cannot run on {options.device}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with use_process_group(options.device):
            options.run(options)
    except (KnowledgeError, commutant.CheckpointError, commutant.SpecError) as error:
        parser.exit(2, f"error: {error}\n")
    except OSError as error:
        parser.exit(2, f"error: {error.filename or 'output'}: {error.strerror}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Interrupted.\n")


if __name__ == "__main__":
    main()
