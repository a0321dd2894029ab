"""A model as one safetensors file: its tensors, its self-contained spec and a format version."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping

import safetensors
import safetensors.torch
import torch

from commutant.checkpoint_format import (
    NOTE_PREFIX,
    CheckpointError,
    load_state,
    require_checksum,
    require_format,
    write_checkpoint,
)
from commutant.nn.base import Modules
from commutant.nn.linear import Linear
from commutant.nn.model import Model
from commutant_compiler.errors import Location, SpecError
from commutant_compiler.frontend.build import build_graph
from commutant_compiler.frontend.model import ModelGraph


def save(model: Model, path: str | os.PathLike[str], notes: Mapping[str, str] | None = None) -> None:
    """Write the model, and any text in `notes`. An existing file is replaced atomically."""
    model = getattr(model, "_orig_mod", model)  # what torch.compile wraps
    if not isinstance(model, Model):
        raise TypeError(
            f"save(model, path) takes a commutant.Model, not a {type(model).__name__}; "
            "of a DDP or Sharded wrapper pass its `module`; "
            "for a module that holds one, save its state_dict()"
        )
    write_checkpoint(
        model, path, notes, encode_safetensors, "Linear" if isinstance(model, Linear) else "Model"
    )


def load(path: str | os.PathLike[str], backend: str = "auto", modules: Modules | None = None) -> Model:
    """Read a model, on the CPU, in the dtype and mode it was saved in. No code from the file runs.

    `modules` are as for `compile`, and get the weights that were saved for them.
    """
    name = os.fspath(path)
    metadata, tensors = read_checkpoint(name)
    graph = _read_graph(metadata, name)
    single_linear = [node.kind for node in graph.nodes] in (["linear"], ["sort", "linear"])
    model = Model.__new__(Linear if metadata.get("class") == "Linear" and single_linear else Model)
    try:
        # On the meta device nothing is allocated, and the random state stays as it is.
        with torch.device("meta"):
            Model.__init__(model, graph, backend, modules)
    except SpecError as error:
        raise SpecError(error.cause, error.remedy, Location(name)) from None
    load_state(model, metadata, tensors, name)
    return model


def read_notes(path: str | os.PathLike[str]) -> dict[str, str]:
    """The `notes` that were saved with a model."""
    metadata, _ = read_checkpoint(os.fspath(path))
    return {key.removeprefix(NOTE_PREFIX): metadata[key] for key in metadata if key.startswith(NOTE_PREFIX)}


def encode_safetensors(tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> bytes:
    try:
        return safetensors.torch.save(tensors, metadata)
    except safetensors.SafetensorError as error:
        raise ValueError(str(error)) from None


def read_checkpoint(name: str) -> tuple[dict[str, str], dict[str, torch.Tensor]]:
    open(name, "rb").close()  # Python's error names the file, and safetensors' does not
    try:
        with safetensors.safe_open(name, "pt") as file:
            metadata = file.metadata() or {}
            require_format(metadata, name)
            # Copies, since the file is mapped into memory and may change later.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{name} is damaged, or is not a safetensors file: {error}") from None
    require_checksum(metadata, tensors, name)
    return metadata, tensors


def _read_graph(metadata: dict[str, str], name: str) -> ModelGraph:
    try:
        spec = json.loads(metadata.get("spec", "null"))
    except (ValueError, RecursionError):
        spec = None
    if not isinstance(spec, dict):
        raise CheckpointError(f"{name} is damaged: its spec is not a JSON object")
    try:
        return build_graph(spec, self_contained=True)
    except SpecError as error:
        raise CheckpointError(f"{name} is damaged, or needs a newer Commutant: {error}") from None
