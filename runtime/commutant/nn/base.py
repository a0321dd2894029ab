"""The base class of the library's models and of exported ones."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch

from commutant.environment import get_environment
from commutant.execution.autocast import upcast_to_float32
from commutant.execution.binding.arguments import bind_arguments
from commutant.execution.binding.ordinal_inputs import DTYPE_REFERENCE
from commutant.execution.binding.padding import AuxiliaryInputs, Extents
from commutant.execution.compiled_model import CompiledModel
from commutant.execution.dispatch import select_backend
from commutant.execution.model_executor import Mode, ModelExecutor, Path, RandomScope, parse_path
from commutant.execution.torch_compat import is_any_autocast_enabled
from commutant.nn.parameters import ParameterContainer
from commutant.nn.symmetries import compute_penalty, compute_symmetry_errors
from commutant.nn.warmup import warm_up_model
from commutant_compiler.errors import SpecError
from commutant_compiler.spec.messages import suggest_name

if TYPE_CHECKING:
    from commutant.execution.sparse.prepared import PreparedGraph

Modules = Mapping[str, Callable[[torch.Tensor], torch.Tensor]]
Values = dict[int, torch.Tensor]


class CompiledModuleBase(ParameterContainer):
    """Holds the parameters of a `CompiledModel`, and runs it."""

    def __init__(self, plan: CompiledModel, backend: str = "auto", modules: Modules | None = None) -> None:
        super().__init__()
        self.backend = backend
        self._plan = plan
        self._register_modules(modules or {})
        self._declare_parameters()
        self.reset_parameters()

    @property
    def backend(self) -> str:
        """Which kernels run: "auto", "torch", "numba" or "triton"."""
        return self._backend

    @backend.setter
    def backend(self, name: str) -> None:
        names = ("auto", *get_environment().backends)
        if name not in names:
            raise ValueError(f"unknown backend {name!r}. {suggest_name(name, names)}")
        self._backend = name

    def forward(self, /, *inputs: Any, sizes: Mapping[str, Any] | None = None, **named: Any) -> Any:
        """Take tensors [batch, *axes, channels], by position or by name. Several outputs give a dict.

        For a padded batch, `sizes` maps an axis to the unpadded size of each batch element.
        A sparse model takes PyG's arguments, such as `(x, edge_index)` or a `Batch`, or a `PreparedGraph`.
        """
        plan = self._plan
        if plan.sparse:
            return plan.pack_outputs(plan.sparse(self, inputs, named, sizes))
        arguments = plan.arguments
        if named or len(inputs) != len(arguments):
            inputs = bind_arguments(arguments, inputs, named)
        if plan.tables:
            given = {argument.name: inputs[index] for index, argument in enumerate(arguments)}
            inputs = tuple(plan.tables.expand_arguments(given, batched=True).values())
        extents: dict[str, int] = {}
        values = {}
        for index, argument in enumerate(arguments):
            values[index] = inputs[index]
            argument.bind_shape(inputs[index], extents, arguments)
        tables = {} if sizes is None else plan.read_sizes(sizes, extents, inputs[0].device)

        executor = plan.get_executor(self._get_mode(inputs[0], values, tuple(tables)))
        return plan.pack_outputs(self._run(executor, values, extents, tables))

    def prepare(self, /, *inputs: Any, sizes: Mapping[str, Any] | None = None, **named: Any) -> PreparedGraph:
        """Validate and sort a graph ahead of the call `model(graph)`. It takes a sparse model's arguments."""
        if not self._plan.sparse:
            raise TypeError("prepare needs a model with an input that has `sparse: true`")
        return self._plan.sparse.prepare_graph(self, inputs, named, sizes)

    def warmup(self, /, *inputs: Any, **named: Any) -> None:
        """Build the forward and backward kernels of this call now, for training and for evaluation.

        The weights, gradients, running statistics, mode and RNG state do not change.
        """
        warm_up_model(self, inputs, named)

    def penalty(self) -> torch.Tensor:
        """A term for the loss that grows as the weights break the spec's candidate symmetries."""
        return compute_penalty(self)

    def symmetry_errors(self) -> dict[str, dict[str, float]]:
        """By axis and candidate, the largest fraction of any layer's map that breaks it, from 0 to 1."""
        return compute_symmetry_errors(self)

    def symmetries(self, tolerance: float = 0.01) -> dict[str, dict[str, bool]]:
        """By axis and candidate, whether every layer keeps it."""
        return {
            axis: {name: error <= tolerance for name, error in errors.items()}
            for axis, errors in self.symmetry_errors().items()
        }

    def _get_mode(
        self, first_input: torch.Tensor, values: Values, padded: tuple[str, ...] = (), **options: bool
    ) -> Mode:
        autocast = is_any_autocast_enabled() and not self._plan.execution_plan.full_precision
        backend = select_backend(self._get_requested_backend(first_input, values), first_input)
        return Mode(backend, self.training, padded, autocast, torch.compiler.is_compiling(), **options)

    def _get_requested_backend(self, first_input: torch.Tensor, values: Values) -> str:
        return self._backend

    def _get_dtype(self, values: Values) -> torch.dtype:
        """The dtype of the numeric inputs, or else of the weights, or else of a floating-point table."""
        types = list(self._plan.execution_plan.inputs.values())
        numeric_inputs = [
            value for index, value in values.items() if index >= len(types) or not types[index].exact
        ]
        for tensors in (numeric_inputs, self.parameters(), values.values()):
            for tensor in tensors:
                if tensor.is_floating_point():
                    return tensor.dtype
        return torch.get_default_dtype()

    def _run(
        self,
        executor: ModelExecutor,
        values: Values,
        extents: Extents,
        tables: AuxiliaryInputs,
        random_scope: RandomScope = nullcontext,
        validated: Collection[int] = (),
    ) -> list[torch.Tensor]:
        if self._plan.tables:
            first = tuple(
                self._get_parameter_path(parameter.name)
                for parameter in self._plan.execution_plan.parameters[:1]
            )
            values[DTYPE_REFERENCE] = self._plan.tables.create_dtype_reference(
                self._get_tensors(first) or self.parameters(), values
            )
        if layer := self._plan.execution_plan.full_precision:
            with torch.autocast(upcast_to_float32(values, layer), enabled=False):
                return executor(self, values, extents, tables, random_scope, validated)
        return executor(self, values, extents, tables, random_scope, validated)

    def _get_parameter_path(self, parameter: str) -> Path:
        return parse_path(parameter)

    def _declare_parameters(self) -> None:
        used = {name for step in self._plan.execution_plan.steps for name in step.parameters}
        for parameter in self._plan.execution_plan.parameters:
            path = self._get_parameter_path(parameter.name)
            self._declare(*path, parameter)
            if parameter.name not in used:
                # DDP would wait for its gradient, and until then average none of the others.
                self._get_tensors((path,))[0].requires_grad_(False)

    def _list_state_names(self) -> list[str]:
        """The keys of the state_dict that the spec and the user's modules account for."""
        paths = (
            self._get_parameter_path(parameter.name) for parameter in self._plan.execution_plan.parameters
        )
        names = [".".join((*modules, name)) for modules, name in paths]
        for attribute in self._plan.execution_plan.modules.values():
            if isinstance(module := getattr(self, attribute), torch.nn.Module):
                names += module.state_dict(prefix=f"{attribute}.")
        return names

    def _get_tensors(self, paths: tuple[Path, ...]) -> list[torch.Tensor]:
        tensors = []
        for modules, name in paths:
            owner: Any = self
            for key in modules:
                owner = owner._modules[key]
            if owner._forward_pre_hooks and name in vars(owner):
                # Pruning and `spectral_norm` compute such a weight in a hook, but a layer is never called.
                for hook in owner._forward_pre_hooks.values():
                    hook(owner, ())
            # This skips Module.__getattr__, which takes as long as a small kernel.
            tensors += [owner._parameters[name] if name in owner._parameters else getattr(owner, name)]
        return tensors

    def _register_modules(self, modules: Modules) -> None:
        attributes = self._plan.execution_plan.modules
        for name in attributes:
            if name not in modules:
                given = suggest_name(name, map(str, modules), "Those given are") if modules else ""
                raise SpecError(
                    f"the module {name!r} is not given",
                    f"Pass it from Python, as modules={{{name!r}: ...}}. {given}".strip(),
                )
        for name, module in modules.items():
            if name not in attributes:
                raise ValueError(f"modules has {name!r}, which no `module` layer of the spec names")
            if not callable(module) or isinstance(module, type):
                raise TypeError(
                    f"modules[{name!r}] must be a torch.nn.Module or a function, but is {module!r}"
                )
        for name, attribute in attributes.items():
            setattr(self, attribute, modules[name])
