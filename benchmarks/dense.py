"""Dense layers.

Linear layers of S_n and S_n x S_r, and a training step of `ign`. A case is named for its orders and for
batch x n x channels, or batch x n x r x channels. A ragged batch has the size distribution of MUTAG. Outputs
and gradients are verified against float64.

*Eager* is a hand-written pool, mix and broadcast layer in up to nine variants, and *compiled* is the same
under `torch.compile`. *Stacked* builds a tensor for each basis element, as the published PyTorch layers do.
*Pelican* needs `pip install --no-deps pelican-lite`.

*Roofline* is a lower bound divided by our time. The bound is the longer of two times: the unfactored layer's
matrix products at PyTorch's peak rate, and its minimum memory traffic at the bandwidth of a copy. The Fourier
rewrite and the CPU's caches can exceed 100%. `--random 6` draws shapes that nothing was tuned on.

    python -m benchmarks --passes forward+backward
"""

from __future__ import annotations

import copy
import importlib.util
import math
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

import commutant
from benchmarks import cases
from benchmarks.baselines import handwritten, network, pelican_lite, stacked
from benchmarks.baselines.weights import Baseline, Weights
from benchmarks.cases import NETWORK, SIGNATURES, Case
from benchmarks.compare import FORWARD, Implementation, compare
from benchmarks.records import Row
from benchmarks.roofline import measure_roofline
from benchmarks.suite import Cases, run_suite
from commutant.benchmark.timing import TOLERANCES, Workload

BASELINES = ("compiled", "eager", "stacked", "pelican")
MAX_STACK_BYTES = {"cpu": 2**31, "cuda": 2**33}


@dataclass(frozen=True)
class Problem:
    """Our model with its input and a dense output gradient."""

    model: commutant.Model
    x: Tensor
    sizes: Tensor | None
    grad_output: Tensor

    @staticmethod
    def from_case(case: Case, device: torch.device, dtype: torch.dtype, backend: str) -> Problem:
        torch.manual_seed(0)
        if case.kind == NETWORK:
            model = commutant.compile(NETWORK)
        else:
            in_axes, out_axes = SIGNATURES[case.kind]
            group = "S_n x S_r" if case.r else "S_n"
            model = commutant.Linear(group, list(in_axes), list(out_axes), case.channels, case.channels)
        model.backend = backend
        # Small pooled weights, a zero bias or an input of mean zero would hide errors in the small terms.
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=math.prod(parameter.shape[:-1]) ** -0.5)
        x, grad_output = (
            torch.randn(case.batch, *case.get_lengths(value.axes), value.channels, device=device, dtype=dtype)
            for value in (*model.graph.inputs.values(), *model.graph.outputs.values())
        )
        sizes = torch.tensor(case.draw_sizes(), device=device) if case.ragged else None
        x = (x + 0.5).requires_grad_(case.kind != NETWORK)
        return Problem(model.to(device, dtype), x, sizes, grad_output)

    @property
    def is_layer(self) -> bool:
        return isinstance(self.model, commutant.Linear)

    @property
    def weights(self) -> Weights:
        return network.get_weights(self.model, self.model.graph.nodes[0])

    def to_double(self) -> Problem:
        x = self.x.detach().double().requires_grad_(self.x.requires_grad)
        return Problem(copy.deepcopy(self.model).double(), x, self.sizes, self.grad_output.double())

    def create_variants(self, factory: network.VariantFactory) -> dict[str, Baseline]:
        return network.create_variants(self.model, factory, padded=self.sizes is not None)

    def create_implementation(self, work: str, baseline: Baseline | None = None) -> Implementation:
        """Return our model's implementation, or that of `baseline` on a copy of the weights."""
        model_parameters = list(self.model.parameters())
        if baseline is None:
            parameters = model_parameters
            call = partial(self.model, self.x, sizes=None if self.sizes is None else {"n": self.sizes})
        else:
            parameters = [p.detach().contiguous().clone().requires_grad_() for p in baseline.parameters]
            call = partial(baseline.function, self.x, self.sizes, *parameters)
        leaves = [*[self.x] * self.x.requires_grad, *parameters]
        workload = Workload(lambda: [call()], leaves, [self.grad_output])
        if work == FORWARD:
            return Implementation(workload.forward)

        def get_results() -> list[Tensor]:
            """Return the output, then the gradients in the layout of our parameters."""
            results, gradients = workload.forward_backward(), slice(-len(parameters), None)
            if baseline is not None:
                results[gradients] = torch.autograd.grad(
                    baseline.parameters, model_parameters, results[gradients], retain_graph=True
                )
            # Half precision flips many of a network's ReLUs, so only its output is comparable.
            return results if self.is_layer or self.x.itemsize > 2 else results[:1]

        step = workload.forward_backward if self.is_layer else self._create_step(call, parameters)
        return Implementation(step, get_results)

    def _create_step(
        self, call: Callable[[], Tensor], parameters: list[Tensor]
    ) -> Callable[[], list[Tensor]]:
        # A learning rate of zero costs the same, and keeps all implementations on equal weights.
        optimizer = torch.optim.Adam(parameters, lr=0.0, fused=True)

        def run_step() -> list[Tensor]:
            optimizer.zero_grad()
            logits = call()
            torch.nn.functional.cross_entropy(logits, self.grad_output.argmax(-1)).backward()
            optimizer.step()
            return [logits, *(parameter.grad for parameter in parameters if parameter.grad is not None)]

        return run_step


def run_case(case: Case, dtype: torch.dtype, options: Namespace) -> Iterator[Row]:
    problem = Problem.from_case(case, options.device, dtype, options.backend)
    torch.compiler.reset()
    skipped = {name: reason for name in options.baselines if (reason := get_skip_reason(name, problem))}
    baselines = {
        name: create_baseline(name, problem, options.compile_mode)
        for name in options.baselines
        if name not in skipped and (name != "pelican" or _is_pelican_layer(problem))
    }
    for work in options.passes:
        implementations = {
            name: {variant: problem.create_implementation(work, each) for variant, each in variants.items()}
            for name, variants in baselines.items()
        }
        ours, expected = problem.create_implementation(work), _compute_expected(problem, work)
        row = compare(options, work, ours, implementations, expected, TOLERANCES[dtype])
        metrics = {}
        if problem.is_layer and not options.warmup_only:
            roofline = measure_roofline(options.device, dtype)
            bound = roofline.compute_min_seconds(case, problem.weights.basis, dtype.itemsize, work != FORWARD)
            metrics["Roofline, %"] = 100 * bound / row.ours.seconds
        yield replace(row, skipped=skipped | row.skipped, metrics=metrics)


def _compute_expected(problem: Problem, work: str) -> list[Tensor]:
    double = problem.to_double()
    baseline = next(iter(double.create_variants(handwritten.create_variants).values()))
    reference = double.create_implementation(work, baseline)
    results = list((reference.get_results or reference.call)())
    return results if problem.is_layer or problem.x.itemsize > 2 else results[:1]


def _is_pelican_layer(problem: Problem) -> bool:
    """On ragged sizes, pelican-lite's mean of the diagonal is a different function."""
    return problem.is_layer and problem.weights.basis.in_axes == ("n", "n") and problem.sizes is None


def get_skip_reason(name: str, problem: Problem) -> str | None:
    if name == "pelican" and _is_pelican_layer(problem) and importlib.util.find_spec("pelican") is None:
        return "pelican-lite is not installed"
    if name == "stacked" and problem.is_layer:
        stack_bytes = problem.grad_output.nbytes * problem.weights.basis.size
        if stack_bytes > MAX_STACK_BYTES[problem.x.device.type]:
            return f"its stack needs {stack_bytes / 2**30:.0f} GiB"
    return None


def create_baseline(name: str, problem: Problem, compile_mode: str) -> dict[str, Baseline]:
    if name == "pelican":
        layer = pelican_lite.create_layer(problem.weights, problem.x)
        return {"eager": layer, "compiled": _compile_baseline(layer, compile_mode)}
    variants = problem.create_variants((stacked if name == "stacked" else handwritten).create_variants)
    if name == "compiled":
        return {variant: _compile_baseline(baseline, compile_mode) for variant, baseline in variants.items()}
    return variants


def _compile_baseline(baseline: Baseline, mode: str) -> Baseline:
    def call_baseline(*arguments: Tensor | None) -> Tensor:
        if not torch.compiler.is_compiling():
            raise RuntimeError("torch.compile is disabled, so the compiled baseline would run eagerly")
        return baseline.function(*arguments)

    # Dynamo caches graphs on the code object, up to a limit, and searches them on every call.
    call_baseline.__code__ = call_baseline.__code__.replace()
    return Baseline(
        torch.compile(call_baseline, fullgraph=True, dynamic=False, mode=mode), baseline.parameters
    )


def add_arguments(parser: ArgumentParser) -> None:
    add, dtypes = parser.add_argument, ("float64", "float32", "bfloat16", "float16")
    add("--dtype", nargs="+", choices=dtypes, help="default: float32, and also bfloat16 on CUDA")
    add("--baselines", nargs="*", choices=BASELINES, default=BASELINES, help="default: all")
    add("--compile-mode", default="default", help="torch.compile's mode, such as max-autotune-no-cudagraphs")
    add("--random", type=int, default=0, metavar="N", help="draw N shapes instead of using the grid")
    add("--seed", type=int, default=0, help="for --random")


def create_cases(options: Namespace) -> Cases:
    device_type = options.device.type
    shapes = cases.draw_cases(options.random, options.seed, device_type) or cases.get_grid(device_type)
    return {
        case.name + f"-{dtype}" * (dtype != "float32"): partial(
            run_case, case, getattr(torch, dtype), options
        )
        for dtype in options.dtype or (["float32", "bfloat16"] if device_type == "cuda" else ["float32"])
        for case in shapes
    }


if __name__ == "__main__":
    sys.exit(run_suite("dense"))
