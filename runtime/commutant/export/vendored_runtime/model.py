"""The base class of an exported package's model, and its checkpoints."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from commutant.checkpoint_format import (
    CheckpointError,
    load_state,
    require_checksum,
    require_format,
    write_checkpoint,
)
from commutant.execution.binding.padding import AuxiliaryInputs, Extents, SizeReader
from commutant.execution.compiled_model import CompiledModel, register_compiled_model
from commutant.execution.dispatch import select_backend
from commutant.execution.execution_plan import ExecutionPlan
from commutant.export.vendored_runtime.operators import Store
from commutant.export.vendored_runtime.tensor_files import decode_tensors, encode_tensors
from commutant.nn.base import CompiledModuleBase, Modules, Values
from commutant.nn.signatures import get_class_with_signature

if TYPE_CHECKING:
    from commutant.backends.segments import SortedTable
    from commutant.execution.sparse.run import SparseRunner


class _FullSizeReader(SizeReader):
    """Programs are stored for no padded axis and for all, so an omitted axis gets its full length."""

    def __call__(self, given: Any, extents: Extents, device: torch.device) -> AuxiliaryInputs:
        if isinstance(given, dict | Mapping) and given:
            omitted = {axis: dims for axis, (dims, _) in self._tables.items() if axis not in given}
            given = dict(given) | {
                axis: torch.full(
                    [extents[dim] for dim in dims], extents[axis], dtype=torch.int64, device="cpu"
                )
                for axis, dims in omitted.items()
            }
        return super().__call__(given, extents, device)


def create_plan(
    execution_plan: ExecutionPlan,
    store: Store,
    sparse: type[SparseRunner] | None = None,
    sorted_tables: Sequence[tuple[SortedTable, ...]] = ((), ()),
) -> CompiledModel:
    """`sorted_tables` has those that the kernels read, first without edge weights and then with them."""
    text = store.read_spec()
    plan = CompiledModel(execution_plan, text, sparse(execution_plan, text) if sparse else None)
    plan.read_sizes = _FullSizeReader(execution_plan)
    if plan.sparse:
        for weighted in (False, True):
            plan.sparse.get_source(weighted).sorted_tables = sorted_tables[weighted]
    return register_compiled_model(text, lambda: plan)


class ExportedModel(CompiledModuleBase):
    _store: ClassVar[Store]
    _stored_plan: ClassVar[CompiledModel]

    def __init__(self, backend: str = "auto", modules: Modules | None = None) -> None:
        super().__init__(self._stored_plan, backend, modules)
        cls: Any = type(self)
        if "_stored_plan" in vars(cls):  # and not in a subclass, which may define `forward`
            self.__class__ = get_class_with_signature(cls, *self._plan.parameter_names)

    @classmethod
    def load(cls, path: str | os.PathLike[str], backend: str = "auto", modules: Modules | None = None) -> Any:
        """Read a checkpoint of this spec, on the CPU, in the dtype and mode that it was saved in."""
        name = os.fspath(path)
        metadata, tensors = read_checkpoint(name)
        if not _is_same_spec(metadata.get("spec", ""), cls._stored_plan.text):
            raise CheckpointError(
                f"{name} was saved from another spec. If its weights are compatible with this model, "
                "use model.load_state_dict(read_state(path))"
            )
        with torch.device("meta"):
            model = cls(backend, modules)
        load_state(model, metadata, tensors, name)
        return model

    def _get_requested_backend(self, first_input: torch.Tensor, values: Values) -> str:
        """Replace "auto" by "torch" if the package has no kernels for a dtype of this call."""
        kernel_dtypes = self._store.kernel_dtypes
        if self._backend != "auto" or not kernel_dtypes:
            return self._backend
        dtype = autocast_dtype = self._get_dtype(values)
        if torch._C._is_any_autocast_enabled() and dtype is not torch.float64 and not first_input.is_meta:
            autocast_dtype = torch.get_autocast_dtype(first_input.device.type)
        lacking = [
            name for name, each in kernel_dtypes.items() if dtype not in each or autocast_dtype not in each
        ]
        return "torch" if lacking and select_backend("auto", first_input) in lacking else "auto"


def _is_same_spec(first: str, second: str) -> bool:
    try:
        return bool(json.loads(first) == json.loads(second))
    except (ValueError, RecursionError):
        return False


def save(
    model: CompiledModuleBase, path: str | os.PathLike[str], notes: Mapping[str, str] | None = None
) -> None:
    """Write a checkpoint that `commutant.load` reads too, with any text in `notes`."""
    model = getattr(model, "_orig_mod", model)  # what torch.compile wraps
    if not isinstance(model, ExportedModel):
        raise TypeError(
            f"save(model, path) takes this package's Model, not a {type(model).__name__}; "
            "for a module that holds one, save its state_dict()"
        )
    write_checkpoint(model, path, notes, encode_tensors)


def read_state(path: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    """The `state_dict` in a checkpoint."""
    return read_checkpoint(os.fspath(path))[1]


def read_checkpoint(name: str) -> tuple[dict[str, str], dict[str, torch.Tensor]]:
    try:
        metadata, tensors = decode_tensors(Path(name).read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{name} is damaged, or is not a safetensors file: {error}") from None
    require_format(metadata, name)
    require_checksum(metadata, tensors, name)
    return metadata, tensors
