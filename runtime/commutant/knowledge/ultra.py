"""The checkpoints of ULTRA's authors, as models of the spec `ultra`."""

from __future__ import annotations

import os
import pickle

import torch

from commutant.checkpoint_format import CheckpointError
from commutant.nn.model import Model, compile

LAYER_COUNT = 6
QUERY_PREFIX = "model.model."  # UltraQuery wraps the model twice


def import_ultra(path: str | os.PathLike[str], backend: str = "auto") -> tuple[Model, bool]:
    """The model in evaluation mode, and whether it was trained on logical queries. No code from it runs."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError):
        raise CheckpointError(f"{path} is damaged, or holds more than tensors and plain data") from None
    state = content.get("model", content) if isinstance(content, dict) else None
    if not isinstance(state, dict):
        raise CheckpointError(f"{path} is not an ULTRA checkpoint: it has no weights by name")
    ultra_state = {str(key).removeprefix(QUERY_PREFIX): value for key, value in state.items()}

    with torch.random.fork_rng(devices=()):
        model = compile("ultra", backend)
    model_state, names = model.state_dict(), _map_parameter_names()
    if unknown := sorted(ultra_state.keys() - names.values()):
        raise CheckpointError(
            f"{path} is not an ULTRA checkpoint of the published shape: it has {unknown[0]}"
        )
    for name, tensor in model_state.items():
        transposed = tensor.dim() == 2 and "table" not in name
        target, stored = tensor.T if transposed else tensor, ultra_state.get(names[name])
        if not isinstance(stored, torch.Tensor) or stored.shape != target.shape:
            raise CheckpointError(
                f"{path} is not an ULTRA checkpoint of the published shape: "
                f"it lacks {names[name]} of shape {list(target.shape)}"
            )
        target.copy_(stored)
    return model.eval(), ultra_state.keys() != state.keys()


def _map_parameter_names() -> dict[str, str]:
    """Map each parameter name of the spec to its name in an ULTRA checkpoint."""
    modules = {"mlp_0.0": "entity_model.mlp.0", "mlp_0.1": "entity_model.mlp.2"}
    tables = {}
    for layer in range(LAYER_COUNT):
        relations, entities = (f"{stage}_model.layers.{layer}" for stage in ("relation", "entity"))
        for stage, prefix in enumerate((relations, entities)):
            modules[f"repeat_{stage}.{layer}.block_0.mlp_0.0"] = f"{prefix}.linear"
            modules[f"repeat_{stage}.{layer}.block_0.layer_norm_0"] = f"{prefix}.layer_norm"
        modules[f"repeat_1.{layer}.mlp_projected.0"] = f"{entities}.relation_projection.0"
        modules[f"repeat_1.{layer}.mlp_projected.1"] = f"{entities}.relation_projection.2"
        tables[f"repeat_0.{layer}.table_ways.weight"] = f"{relations}.relation.weight"
    pairs = modules.items()
    return tables | {
        f"{name}.{part}": f"{source}.{part}" for name, source in pairs for part in ("weight", "bias")
    }
