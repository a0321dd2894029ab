"""The content of a checkpoint and its validation. The caller supplies the safetensors codec."""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from commutant.cache import write_atomically
from commutant.nn.base import CompiledModuleBase
from commutant.nn.parameters import is_distributed
from commutant_compiler.spec.messages import format_names

FORMAT = "commutant"
FORMAT_VERSION = 1
NOTE_PREFIX = "note."


class CheckpointError(ValueError):
    """A file that is not a checkpoint that this version can load, or a model that cannot become one."""


def write_checkpoint(
    model: CompiledModuleBase,
    path: str | os.PathLike[str],
    notes: Mapping[str, str] | None,
    encode: Callable[[dict[str, torch.Tensor], dict[str, str]], bytes],
    kind: str = "Model",
) -> None:
    for name, text in (notes or {}).items():
        if not isinstance(name, str) or not isinstance(text, str):
            raise TypeError(f"notes must map text to text, but has {name!r}: {text!r}; use str or json.dumps")
    state = model.state_dict()
    if mismatch := _describe_mismatch(model._list_state_names(), state):
        raise CheckpointError(f"the model could not be loaded again from its spec: {mismatch}")
    for name, tensor in state.items():
        if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
            raise CheckpointError(f"{name} cannot be saved, since it is not a tensor that holds data")
        if is_distributed(tensor):
            raise CheckpointError(
                f"{name} is split over processes. Gather the weights with PyTorch's get_model_state_dict and "
                "full_state_dict=True, load them into a new model, and save that"
            )
    # Copies, since the format rejects tensors that share memory.
    tensors = {name: t.to("cpu", copy=True).contiguous() for name, t in state.items()}
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "spec": model._plan.text,
        "class": kind,
        "mode": "train" if model.training else "eval",
        **{NOTE_PREFIX + name: text for name, text in (notes or {}).items()},
    }
    metadata["checksum"] = compute_checksum(metadata, tensors)
    target = Path(path).resolve()
    # An atomic rename would replace a read-only or special file.
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise CheckpointError(
            f"{os.fspath(path)} is read-only, or is not a regular file; choose another path"
        )
    try:
        content = encode(tensors, metadata)
    except ValueError as error:
        raise CheckpointError(f"the spec and the notes cannot be saved as safetensors: {error}") from None
    try:
        write_atomically(target, content, durable=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def require_checksum(metadata: dict[str, str], tensors: dict[str, torch.Tensor], name: str) -> None:
    if metadata.get("checksum") != compute_checksum(metadata, tensors):
        raise CheckpointError(
            f"{name} is damaged: it has changed since it was saved. To use its weights all the same, "
            "give safetensors.torch.load_file(path) to a model's load_state_dict"
        )


def compute_checksum(metadata: dict[str, str], tensors: dict[str, torch.Tensor]) -> str:
    """The SHA-256 of the tensors and all other metadata. Notes are included: they may define outputs."""
    entries = sorted(entry for entry in metadata.items() if entry[0] != "checksum")
    digest = hashlib.sha256(json.dumps(entries).encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(json.dumps([key, str(tensor.dtype), list(tensor.shape)]).encode())
        dense = tensor.contiguous()
        digest.update((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
    return digest.hexdigest()


def require_format(metadata: dict[str, str], name: str) -> None:
    if metadata.get("format") != FORMAT:
        raise CheckpointError(
            f"{name} has no spec, so commutant.save did not write it; "
            "compile the spec and give the file's tensors to load_state_dict"
        )
    if (version := metadata.get("format_version")) != str(FORMAT_VERSION):
        raise CheckpointError(
            f"{name} has format version {version}, but this Commutant reads version {FORMAT_VERSION}; "
            "upgrade Commutant to load a newer file"
        )


def load_state(
    model: CompiledModuleBase, metadata: dict[str, str], tensors: dict[str, torch.Tensor], name: str
) -> None:
    state: dict[str, Any] = model.state_dict(keep_vars=True)
    if mismatch := _describe_mismatch(state, tensors):
        raise CheckpointError(f"{name} does not fit its spec and the modules given: {mismatch}")
    for key, tensor in tensors.items():
        current = state[key]
        if not torch.nn.parameter.is_lazy(current) and tensor.shape != current.shape:
            raise CheckpointError(
                f"{key} has shape {list(tensor.shape)} in {name}, but needs {list(current.shape)}"
            )
        if tensor.is_floating_point() != current.is_floating_point():
            raise CheckpointError(
                f"{key} has dtype {tensor.dtype} in {name}, but needs one like {current.dtype}"
            )

    # The user's modules keep their own tensors, which may be tied or known to an optimizer.
    allocated = {key: tensor for key, tensor in tensors.items() if not state[key].is_meta}
    for key, tensor in allocated.items():
        state[key].data = state[key].data.to(tensor.dtype)
    model.load_state_dict(allocated, strict=False)
    model.load_state_dict(
        {key: tensors[key] for key in tensors.keys() - allocated}, strict=False, assign=True
    )
    model.train(metadata.get("mode") != "eval")


def _describe_mismatch(expected: Iterable[str], actual: Iterable[str]) -> str:
    missing, extra = sorted(set(expected) - set(actual)), sorted(set(actual) - set(expected))
    causes = [
        f"it {verb} {format_names(names[:5])}"
        for verb, names in (("lacks", missing), ("also has", extra))
        if names
    ]
    return ", and ".join(causes)
