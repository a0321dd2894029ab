"""Operators whose code is in the files of an exported package."""

from __future__ import annotations

import gzip
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import torch

from commutant.backends.torch_launcher import build_torch_callable
from commutant.execution.operators import AutogradPrograms, Mask, Operator, ProgramSignature, Role
from commutant.export.vendored_runtime.tensor_files import decode_tensors
from commutant.locking import import_atomically
from commutant_compiler.ir.nodes import ConstantArray

if TYPE_CHECKING:
    from commutant.backends import Run

SPEC_FILE, CONSTANTS_FILE = "spec.json", "constants.safetensors.gz"


@dataclass(eq=False)
class Store:
    """The files of `package`. `kernel_dtypes` maps each kernel backend to the dtypes that it accepts."""

    package: str
    kernel_dtypes: Mapping[str, Sequence[torch.dtype]] = field(default_factory=dict)

    def read_spec(self) -> str:
        return json.dumps(json.loads(files(self.package).joinpath(SPEC_FILE).read_bytes()))

    def get_constant(self, name: str) -> ConstantArray:
        """Its array is a tensor, which the backends accept as they accept NumPy's arrays."""
        return ConstantArray(name, lambda: self._constants[name])

    def read_source(self, module: str) -> str:
        return files(self.package).joinpath(f"{module.replace('.', '/')}.py").read_text("utf-8")

    def import_module(self, module: str) -> Any:
        return import_atomically(f"{self.package}.{module}")

    @cached_property
    def _constants(self) -> dict[str, Any]:
        return decode_tensors(gzip.decompress(files(self.package).joinpath(CONSTANTS_FILE).read_bytes()))[1]


class StoredOperator(Operator):
    """`function` is its torch code, which takes `constants` last. Its kernels are in modules called `name`.

    `get_derivatives` lists those with fewer gradients first.
    """

    def __init__(
        self,
        store: Store,
        name: str,
        key: str,
        role: Role,
        signature: ProgramSignature,
        has_numba_routines: bool = False,
        function: Callable[..., Sequence[torch.Tensor]] | None = None,
        constants: Sequence[ConstantArray] = (),
        stages: Mapping[str, Sequence[Operator]] | None = None,
        get_derivatives: Callable[[], Sequence[AutogradPrograms]] = tuple,
    ) -> None:
        super().__init__(key, role, signature, has_numba_routines)
        self._store, self._name, self._function, self._constants = store, name, function, constants
        self._stages, self._get_derivatives = stages or {}, get_derivatives

    def get_stages(self, backend: str) -> Sequence[Operator]:
        return self._stages.get(backend, ())

    def differentiate(self, needs_input_grad: Mask, accumulates: Mask) -> AutogradPrograms:
        """`needs_input_grad` alone selects the forward program. The executor drops any surplus gradient."""
        derivatives = self._get_derivatives()
        masks = (each.needs_input_grad for each in derivatives)
        mask = next(mask for mask in masks if all(map(bool.__ge__, mask, needs_input_grad)))
        candidates = [each for each in derivatives if each.needs_input_grad == mask]
        return min(candidates, key=lambda each: sum(map(bool.__ne__, each.accumulates, accumulates)))

    def _build(self, backend: str) -> Run:
        if backend != "torch":
            return self._store.import_module(f"kernels.{backend}.{self._name}").build(self.signature)
        assert self._function
        return build_torch_callable(self._function, self._constants, self.signature)


@dataclass(frozen=True)
class StepOperators:
    """A step's operator for each mode. Those for training are None if the mode changes nothing."""

    unpadded: Operator
    padded: Operator
    training: Operator | None = None
    padded_training: Operator | None = None

    def __call__(self, padded: frozenset[str], training: bool) -> Operator:
        if training and self.training and self.padded_training:
            return self.padded_training if padded else self.training
        return self.padded if padded else self.unpadded


def select_kernels[Kernels](backend: str, kernels_by_dtype: Mapping[str, Kernels], dtype: str) -> Kernels:
    if dtype not in kernels_by_dtype:
        raise create_missing_kernels_error(backend, dtype)
    return kernels_by_dtype[dtype]


def create_missing_kernels_error(backend: str, dtype: str) -> TypeError:
    return TypeError(
        f"this package has no {backend} kernels for {dtype}. Use backend='auto', "
        f"or run `commutant compile` again with --dtype {dtype}"
    )
