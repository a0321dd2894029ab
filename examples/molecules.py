"""Train a model on a CSV file of SMILES, or predict with a trained one.

Targets that hold only 0 and 1 are classified, and others are regressed. An empty cell is a missing label.
"""

from __future__ import annotations

import argparse
import hashlib
import importlib.util
import json
import pickle
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from csv_table import write_rows
from data_parallel import is_rank_zero, use_process_group
from molecule_graphs import FEATURIZER_VERSION, Molecule, parse_smiles
from molecule_training import CURVE_FILE, MODEL_FILE, STATE_FILE, Examples, Settings, Task, Training, predict
from option_types import add_backend_and_device, random_seed
from smiles_table import DataError, Table, read_table

import commutant
from commutant.checkpoints import read_notes
from commutant.subgraphs import FindSubgraphs, TooManySubgraphs

# The long schedule is the published one, and is meant for a GPU.
SCHEDULES = {
    "cosine": {"epochs": 100, "batch_size": 128, "learning_rate": 0.01, "weight_decay": 0.05, "width": None},
    "long": {"epochs": 1000, "batch_size": 128, "learning_rate": 1e-3, "weight_decay": 0.0, "width": 128},
}
HELD_OUT_FRACTION = 0.1  # for validation and for testing, where no file is given for either


def create_spec(name: str, outputs: int, width: int | None) -> dict[str, Any]:
    """The spec with this many outputs. The built-in specs take their width from their embeddings."""
    spec = commutant.compile(name).graph.spec
    last = spec["layers"][-1]
    options = (last.get("mlp") or last.get("linear")) if isinstance(last, dict) else None
    if not options or not any(value.get("categories") for value in spec["inputs"].values()):
        raise DataError(f"{name} must take labels as `ptensor` does, and end with `mlp` or `linear`")
    options["channels"] = outputs

    def set_width(layers: list[Any]) -> None:
        for layer in (layer for layer in layers if isinstance(layer, dict)):
            if "embedding" in layer:
                layer["embedding"] = width
            set_width(layer.get("repeat", {}).get("layers", []))

    if width:
        set_width(spec["layers"])
    return spec


def parse_molecules(table: Table, model: commutant.Model, featurizer_version: int) -> dict[int, Molecule]:
    """The molecule on each line, with its subgraphs. The lines that have none are reported."""
    find = FindSubgraphs(model) if model.graph.spec.get("families") else None
    molecules = {}
    for line in table.rows:
        reason = "cannot parse"
        if molecule := parse_smiles(table.smiles(line), featurizer_version):
            try:
                molecules[line] = find(molecule) if find else molecule
                continue
            except TooManySubgraphs as error:
                reason = f"{error}:"
        print(f"{table.path}, line {line}: {reason} {table.smiles(line)!r}; skipped", file=sys.stderr)
    if not molecules:
        raise DataError(f"{table.path} has no SMILES that can be parsed")
    return molecules


def create_examples(
    table: Table, targets: list[str], model: commutant.Model, decimal_comma: bool, featurizer_version: int
) -> Examples:
    columns = [table.numbers(name, decimal_comma) for name in targets]
    molecules = parse_molecules(table, model, featurizer_version)
    labels = torch.tensor([[column[line] for column in columns] for line in molecules], dtype=torch.float64)
    return Examples(list(molecules.values()), labels)


def create_splits(
    options: argparse.Namespace,
    table: Table,
    targets: list[str],
    model: commutant.Model,
    featurizer_version: int,
) -> dict[str, Examples]:
    all_examples = create_examples(table, targets, model, options.decimal_comma, featurizer_version)
    files = {"validation": options.validation, "test": options.test}
    splits = {
        name: create_examples(
            read_table(path, options.smiles_column), targets, model, options.decimal_comma, featurizer_version
        )
        for name, path in files.items()
        if path
    }
    rest = torch.randperm(len(all_examples.molecules), generator=torch.Generator().manual_seed(options.seed))
    count = max(round(HELD_OUT_FRACTION * len(rest)), 1)
    for name in () if options.validation else [name for name in files if name not in splits]:
        splits[name], rest = all_examples.select(rest[:count]), rest[count:]
    splits["training"] = all_examples.select(rest)
    for name, known in zip(targets, (~splits["training"].labels.isnan()).any(0), strict=True):
        if not known:
            raise DataError(f"no molecule is left to train on that has a label for {name!r}")
    return splits


def train(options: argparse.Namespace) -> None:
    state_path = options.run_directory / STATE_FILE
    if state_path.exists() != options.resume:
        reason = (
            "has no run to resume" if options.resume else "has a run; pass --resume or use another directory"
        )
        raise DataError(f"{options.run_directory} {reason}")
    defaults = SCHEDULES[options.schedule] | ({"epochs": None} if options.cpu_minutes else {})
    hyperparameters = defaults | {
        key: value for key in defaults if (value := getattr(options, key)) is not None
    }
    table = read_table(options.data, options.smiles_column)
    targets = options.target or table.infer_targets(options.decimal_comma)
    state = load_state(state_path) if options.resume else None
    featurizer_version = state["identity"].setdefault("featurizer", 1) if state else FEATURIZER_VERSION
    torch.manual_seed(options.seed)
    model = commutant.compile(
        create_spec(options.model, len(targets), hyperparameters.pop("width")), options.backend
    )
    settings = Settings(
        options.schedule, cpu_minutes=options.cpu_minutes, seed=options.seed, **hyperparameters
    )

    splits = create_splits(options, table, targets, model, featurizer_version)
    all_labels = torch.cat([split.labels for split in splits.values()])
    binary = bool(((all_labels == 0) | (all_labels == 1) | all_labels.isnan()).all())
    task = Task.of(targets, binary and not options.regression, splits["training"].labels)
    print(f"Targets ({'classification' if task.classifies else 'regression'}): {', '.join(targets)}")
    print(", ".join(f"{len(split.molecules):,} for {name}" for name, split in splits.items()), end="; ")
    print(f"{sum(parameter.numel() for parameter in model.parameters()):,} parameters")

    training = Training(model.to(options.device), task, settings, options.run_directory, options.device)
    data = hashlib.sha256(repr([table.smiles(line) for line in table.rows]).encode()).hexdigest()
    identity = asdict(settings) | {"model": json.dumps(model.graph.spec), "task": asdict(task), "data": data}
    del identity["epochs"], identity["cpu_minutes"]  # a run may be extended
    identity["featurizer"] = featurizer_version
    if state:
        if changed := [key.replace("_", " ") for key in identity if state["identity"][key] != identity[key]]:
            raise DataError(
                f"the run in {options.run_directory} has another {' and '.join(changed)}; repeat its command"
            )
        training.restore(state)
    if is_rank_zero():
        options.run_directory.mkdir(parents=True, exist_ok=True)
    try:
        training.run(splits["training"], splits["validation"], identity)
    finally:
        if training.history and is_rank_zero():
            training.plot()

    print(
        f"Ended after epoch {len(training.history)} and {training.seconds / 60:.1f} CPU minutes. "
        f"Best validation {task.metric}: {training.best['validation']:.4f}. "
        f"Wrote {MODEL_FILE} and {CURVE_FILE} in {options.run_directory}"
    )
    if (test := splits.get("test")) and is_rank_zero():
        best = commutant.load(options.run_directory / MODEL_FILE, options.backend).to(options.device)
        score = task.score(predict(best, task, test.molecules, options.device), test.labels)
        print(f"Test {task.metric}: {score:.4f}")


def load_state(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, "cpu", weights_only=True)
    except (RuntimeError, EOFError, pickle.UnpicklingError):
        raise DataError(f"{path} is damaged, or is not a state that this script wrote") from None


def write_predictions(options: argparse.Namespace) -> None:
    path = options.run_directory / MODEL_FILE if options.run_directory.is_dir() else options.run_directory
    model = commutant.load(path, options.backend).to(options.device)
    if "task" not in (notes := read_notes(path)):
        raise DataError(f"{path} was not trained by this script")
    task = Task(**json.loads(notes["task"]))
    table = read_table(options.data, options.smiles_column)
    molecules = parse_molecules(table, model, int(notes.get("featurizer", 1)))
    values = predict(model, task, list(molecules.values()), options.device).tolist()
    cells = {line: [f"{value:.6g}" for value in row] for line, row in zip(molecules, values, strict=True)}
    rows = [[*row, *cells.get(line, [""] * len(task.targets))] for line, row in table.rows.items()]
    write_rows(sys.stdout, [[*table.header, *(f"predicted {name}" for name in task.targets)], *rows])


def build_parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    add = common.add_argument
    add("data", type=Path, help="a CSV file, perhaps gzipped, with a column of SMILES")
    add("run_directory", type=Path, help="holds the run's model and state")
    add("--smiles-column", default="smiles", metavar="NAME")
    add_backend_and_device(common)

    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    help_text = "print the table with its predictions; a row that cannot be parsed has none"
    commands.add_parser("predict", parents=[common], help=help_text).set_defaults(run=write_predictions)
    trainer = commands.add_parser("train", parents=[common], help="train, and keep the best model")
    trainer.set_defaults(run=train)
    add = trainer.add_argument
    add("--target", action="append", metavar="NAME", help="a column to learn; repeat it for several")
    add("--regression", action="store_true", help="even if the targets hold only 0 and 1")
    add("--decimal-comma", action="store_true", help="read 1,5 as one and a half")
    add("--validation", type=Path, metavar="CSV", help="default: a tenth of the data, and another to test")
    add("--test", type=Path, metavar="CSV", help="scored once, with the best model")
    add("--model", default="ptensor", help="ptensor, ptensor2, schurnet, gine or a spec file")
    add("--schedule", choices=SCHEDULES, default="cosine", help="it sets the defaults of the next five")
    add("--epochs", type=int)
    add("--batch-size", type=int)
    add("--learning-rate", type=float)
    add("--weight-decay", type=float)
    add("--width", type=int)
    add("--cpu-minutes", type=float, help="a budget that the schedule is fitted to, summed over all threads")
    add("--seed", type=random_seed, default=0)
    add("--resume", action="store_true", help="continue from the last finished epoch of the same command")
    return parser


def main(arguments: list[str] | None = None) -> None:
    parser = build_parser()
    options = parser.parse_args(arguments)
    for name in ("epochs", "batch_size", "learning_rate", "width", "cpu_minutes"):
        if (value := getattr(options, name, None)) is not None and not value > 0:
            parser.error(f"--{name.replace('_', '-')} must be positive")
    if not (getattr(options, "weight_decay", None) or 0) >= 0:
        parser.error("--weight-decay cannot be negative")
    if not importlib.util.find_spec("rdkit"):
        parser.error("reading SMILES needs RDKit: install the extra 'molecules'")
    try:
        with use_process_group(options.device):
            options.run(options)
    except (DataError, commutant.SpecError, commutant.CheckpointError, OSError) as error:
        parser.exit(2, f"{error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Stopped. A run goes on from its last finished epoch with --resume\n")


if __name__ == "__main__":
    main()
