"""The training loop of `molecules.py`: losses, scores, schedules, checkpoints and the learning curve."""

from __future__ import annotations

import io
import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import data_parallel
import torch
from molecule_graphs import Molecule, collate
from muon import Muon
from scipy.stats import rankdata
from torch import Tensor
from torch.nn import functional

import commutant
from commutant.cache import write_atomically

MODEL_FILE, STATE_FILE, CURVE_FILE = "model.safetensors", "training.pt", "curve.png"
WARMUP_FRACTION = 0.03  # of a cosine schedule
PLATEAU_PATIENCE, MIN_LEARNING_RATE = 20, 1e-5  # of the long schedule's ReduceLROnPlateau
PREDICTION_BATCH_SIZE = 256


@dataclass(frozen=True)
class Examples:
    molecules: list[Molecule]
    labels: Tensor  # [molecules, targets], with NaN where one is missing

    def select(self, indices: Tensor) -> Examples:
        return Examples([self.molecules[index] for index in indices.tolist()], self.labels[indices])


@dataclass(frozen=True)
class Task:
    """A regression model's outputs are its targets, less `centres` and divided by `scales`."""

    targets: list[str]
    classifies: bool
    centres: list[float]
    scales: list[float]

    @staticmethod
    def of(targets: list[str], classifies: bool, labels: Tensor) -> Task:
        centres = labels.nanmedian(0).values
        scales = (labels - centres).abs().nanmean(0)
        return Task(targets, classifies, centres.tolist(), torch.where(scales > 0, scales, 1).tolist())

    @property
    def metric(self) -> str:
        return "ROC-AUC" if self.classifies else "MAE"

    def convert_outputs(self, outputs: Tensor) -> Tensor:
        if self.classifies:
            return outputs.sigmoid()
        return outputs * outputs.new_tensor(self.scales) + outputs.new_tensor(self.centres)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        known = ~labels.isnan()
        if self.classifies:
            losses = functional.binary_cross_entropy_with_logits(
                outputs, labels.nan_to_num(), reduction="none"
            )
        else:
            losses = (
                outputs
                - (labels.nan_to_num() - labels.new_tensor(self.centres)) / labels.new_tensor(self.scales)
            ).abs()
        return (losses * known).sum() / known.sum().clamp(min=1)

    def score(self, predictions: Tensor, labels: Tensor) -> float:
        """The mean over the targets that can be scored."""
        scores = []
        for predicted, true in zip(predictions.T, labels.T, strict=True):
            predicted, true = predicted[~true.isnan()], true[~true.isnan()]
            scores.append(
                roc_auc(predicted, true) if self.classifies else float((predicted - true).abs().mean())
            )
        return float(torch.tensor(scores).nanmean())


def roc_auc(predicted: Tensor, true: Tensor) -> float:
    positives = int(true.sum())
    pairs = positives * (len(true) - positives)
    ranks = rankdata(predicted.numpy())[true.numpy() == 1]
    return float(ranks.sum() - positives * (positives + 1) / 2) / pairs if pairs else math.nan


@dataclass(frozen=True)
class Settings:
    """A run ends with its `epochs` or its `cpu_minutes`. The long schedule halves its rate on plateaus."""

    schedule: str
    epochs: int | None
    cpu_minutes: float | None
    batch_size: int
    learning_rate: float
    weight_decay: float
    seed: int

    def compute_progress(self, epochs: float, seconds: float) -> float:
        return max(epochs / (self.epochs or math.inf), seconds / 60 / (self.cpu_minutes or math.inf))


@torch.no_grad()
def predict(model: commutant.Model, task: Task, molecules: list[Molecule], device: str) -> Tensor:
    model.eval()
    batches = (
        molecules[start : start + PREDICTION_BATCH_SIZE]
        for start in range(0, len(molecules), PREDICTION_BATCH_SIZE)
    )
    return task.convert_outputs(
        torch.cat([model(collate(batch, device)).cpu().double() for batch in batches])
    )


class Training:
    """Writes the best model, the state to resume from and the learning curve to `output_directory`."""

    def __init__(
        self, model: commutant.Model, task: Task, settings: Settings, output_directory: Path, device: str
    ) -> None:
        self.model, self.task, self.settings, self.output_directory, self.device = (
            model,
            task,
            settings,
            output_directory,
            device,
        )
        rates = {"lr": settings.learning_rate, "weight_decay": settings.weight_decay}
        # The short schedule gives Muon the square matrices, which are those between hidden layers.
        hidden = {
            name: parameter
            for name, parameter in model.named_parameters()
            if settings.schedule == "cosine" and parameter.shape[-2:-1] == parameter.shape[-1:]
        }
        others = [parameter for name, parameter in model.named_parameters() if name not in hidden]
        self.optimizers: dict[str, torch.optim.Optimizer] = {
            "adam": torch.optim.AdamW(others, fused=True, **rates)
        }
        if hidden:
            self.optimizers["muon"] = Muon(hidden.values(), **rates)
        self.plateaus = torch.optim.lr_scheduler.ReduceLROnPlateau(
            self.optimizers["adam"],
            factor=0.5,
            patience=PLATEAU_PATIENCE,
            min_lr=MIN_LEARNING_RATE,
            threshold=0,
        )
        self.history: list[dict[str, float]] = []

    @property
    def seconds(self) -> float:
        return self.history[-1]["seconds"] if self.history else 0.0

    @property
    def best(self) -> dict[str, float]:
        """The latest of the epochs with the best validation score."""
        return min(reversed(self.history), key=self._get_validation_cost)

    def _get_validation_cost(self, epoch: dict[str, float]) -> float:
        if math.isnan(epoch["validation"]):
            return math.inf
        return -epoch["validation"] if self.task.classifies else epoch["validation"]

    def _get_stateful_objects(self) -> dict[str, Any]:
        return {"model": self.model, "plateaus": self.plateaus, **self.optimizers}

    def restore(self, state: dict[str, Any]) -> None:
        for name, stateful in self._get_stateful_objects().items():
            stateful.load_state_dict(state[name])
        self.history = state["history"]

    def run(self, train: Examples, validation: Examples, identity: dict[str, Any]) -> None:
        start_time, previous_seconds = time.process_time(), self.seconds

        def get_cpu_seconds() -> float:
            """The run's CPU time, on all processes together."""
            return (
                previous_seconds
                + data_parallel.all_reduce_mean(time.process_time() - start_time)
                * data_parallel.get_world_size()
            )

        replica = data_parallel.wrap_in_ddp(self.model)
        while self.settings.compute_progress(len(self.history), self.seconds) < 1:
            loss = self._epoch(replica, train, get_cpu_seconds)
            predictions = predict(self.model, self.task, validation.molecules, self.device)
            # Each process has its own running statistics, and those of rank 0 are saved.
            score, seconds = (
                data_parallel.broadcast_from_rank_zero(self.task.score(predictions, validation.labels)),
                get_cpu_seconds(),
            )
            self.history.append({"loss": loss, "validation": score, "seconds": seconds})
            if self.settings.schedule == "long":
                self.plateaus.step(self._get_validation_cost(self.history[-1]))
            if data_parallel.is_rank_zero():
                self._save(identity)
            print(
                f"epoch {len(self.history)}: loss {loss:.4f}, validation {self.task.metric} {score:.4f}, "
                f"{seconds / 60:.1f} CPU minutes",
                flush=True,
            )

    def _epoch(
        self, replica: torch.nn.Module, train: Examples, get_cpu_seconds: Callable[[], float]
    ) -> float:
        settings, epoch_count = self.settings, len(self.history)
        torch.manual_seed(settings.seed + epoch_count)
        order = torch.randperm(len(train.molecules))
        batches, losses = order.tensor_split(math.ceil(len(order) / settings.batch_size)), []
        self.model.train()
        for batch_index, indices in enumerate(batches):
            progress = settings.compute_progress(
                epoch_count + (batch_index + 0.5) / len(batches), get_cpu_seconds()
            )
            if progress >= 1 and losses:
                break
            if settings.schedule == "cosine":
                lr_factor = min(progress / WARMUP_FRACTION, (1 + math.cos(math.pi * min(progress, 1))) / 2)
                for group in (group for each in self.optimizers.values() for group in each.param_groups):
                    group["lr"] = settings.learning_rate * lr_factor
            shard, weight = data_parallel.get_local_shard(indices)
            batch = train.select(shard)
            outputs = replica(collate(batch.molecules, self.device))
            # The loss is a mean over the known labels, of which the shards have unequal numbers.
            known = int((~batch.labels.isnan()).sum()) if weight else 0
            weight = known / (data_parallel.all_reduce_mean(known) or 1)
            loss = weight * self.task.loss(outputs, batch.labels.to(outputs))
            self.model.zero_grad()
            loss.backward()
            for optimizer in self.optimizers.values():
                optimizer.step()
            losses.append(loss.detach())
        return data_parallel.all_reduce_mean(float(torch.stack(losses).mean()))

    def _save(self, identity: dict[str, Any]) -> None:
        if self.best is self.history[-1]:
            notes = {"task": json.dumps(asdict(self.task)), "featurizer": str(identity["featurizer"])}
            commutant.save(self.model, self.output_directory / MODEL_FILE, notes)
        state = {name: stateful.state_dict() for name, stateful in self._get_stateful_objects().items()}
        content = io.BytesIO()
        torch.save(state | {"history": self.history, "identity": identity}, content)
        write_atomically(self.output_directory / STATE_FILE, content.getvalue())

    def plot(self) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(9, 3.5), layout="constrained")
        titles = {"loss": "Training loss", "validation": f"Validation {self.task.metric}"}
        for panel, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
            panel.plot(range(1, len(self.history) + 1), [epoch[key] for epoch in self.history], marker=".")
            panel.set(title=title, xlabel="epoch", yscale="linear" if self.task.classifies else "log")
            panel.grid(which="both", alpha=0.3)
        figure.savefig(self.output_directory / CURVE_FILE, dpi=120)
