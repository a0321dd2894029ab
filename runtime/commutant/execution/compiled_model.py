"""The state that all models of one spec share: the execution plan, argument checks and executors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch

from commutant.environment import get_environment
from commutant.execution.binding.arguments import create_arguments
from commutant.execution.binding.ordinal_inputs import OrdinalInputReader
from commutant.execution.binding.padding import SizeReader
from commutant.execution.execution_plan import ExecutionPlan
from commutant.execution.model_executor import Mode, ModelExecutor
from commutant.locking import lock_builds

if TYPE_CHECKING:
    from commutant.execution.sparse.run import SparseRunner


class CompiledModel:
    """It is copied and pickled as its spec's text alone."""

    def __init__(self, execution_plan: ExecutionPlan, text: str, sparse: SparseRunner | None = None) -> None:
        self.execution_plan, self.text, self.sparse = execution_plan, text, sparse
        self.arguments = create_arguments(execution_plan)
        self.tables = (
            OrdinalInputReader(execution_plan)
            if any(t.values for t in execution_plan.inputs.values())
            else None
        )
        self.read_sizes = SizeReader(execution_plan)
        self.results = execution_plan.results
        self._executors: dict[Mode, ModelExecutor] = {}
        # Attributes, since torch.compile keeps its first view of a dict and would miss later entries.
        self._traced_executors = SimpleNamespace()

    @property
    def parameter_names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The names of the positional parameters of a call, and of the keyword-only ones."""
        positional, keywords = (
            self.sparse.parameter_names if self.sparse else (tuple(self.execution_plan.inputs), ())
        )
        return positional, (*keywords, "sizes")

    def get_executor(self, mode: Mode) -> ModelExecutor:
        if mode.traced:
            from commutant.execution.custom_operators import call_while_tracing  # it loads PyTorch's compiler

            key = " ".join([*map(str, mode._replace(padded=())), *mode.padded])
            call_while_tracing(_create_traced_executor, self.text, key, *mode)
            return getattr(self._traced_executors, key)
        if mode not in self._executors:
            self._executors.setdefault(mode, self._create_executor(mode))
        return self._executors[mode]

    def _create_executor(self, mode: Mode) -> ModelExecutor:
        steps = (
            self.sparse.get_source(mode.weighted).get_remaining_steps()
            if self.sparse
            else self.execution_plan.steps
        )
        return ModelExecutor(self.execution_plan, steps, tuple(self.results.values()), mode)

    def pack_outputs(self, outputs: Sequence[torch.Tensor]) -> Any:
        return outputs[0] if len(outputs) == 1 else dict(zip(self.results, outputs, strict=True))

    def __reduce__(self) -> tuple[Any, ...]:
        return find_compiled_model, (self.text,)


_PLANS: WeakValueDictionary[str, CompiledModel] = WeakValueDictionary()


def register_compiled_model(text: str, create_plan: Callable[[], CompiledModel]) -> CompiledModel:
    """The unique `CompiledModel` of this spec, which copies and traced graphs look up by `text`."""
    plan = _PLANS.get(text) or create_plan()
    with lock_builds():  # WeakValueDictionary.setdefault is not atomic
        return _PLANS.setdefault(text, plan)


def find_compiled_model(text: str) -> CompiledModel:
    """An exported package has no compiler, but registers its plan on import."""
    compile_plan = get_environment().compile_plan
    return _PLANS.get(text) or (compile_plan(text) if compile_plan else _PLANS[text])


def _create_traced_executor(text: str, key: str, *mode: Any) -> None:
    plan = _PLANS[text]
    if not hasattr(plan._traced_executors, key):
        setattr(plan._traced_executors, key, plan._create_executor(Mode(*mode)))
