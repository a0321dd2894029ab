"""A process that can import neither Commutant nor the libraries on its command line.

Each line of its input is a file with a job: one of these functions, a package's directory, and arguments. The
result replaces the job.
"""

import copy
import importlib
import os
import pickle
import sys
import traceback
from pathlib import Path
from unittest import mock

if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(["commutant", "commutant_compiler", "commutant_specs", *sys.argv[1:]]))

import torch


def list_tensors(result):
    return list(result.values()) if isinstance(result, dict) else [result]


def run_training_step(model, arguments):
    """One step of training: the outputs, the gradients, and the state afterwards."""
    torch.manual_seed(1)
    model.zero_grad()
    outputs = list_tensors(model(**arguments))
    loss = sum((y * torch.randn(y.shape, dtype=y.dtype)).mean() for y in outputs)
    if loss.requires_grad:
        loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    with torch.no_grad():
        for name, gradient in gradients.items():
            model.get_parameter(name).sub_(gradient, alpha=1e-3)
    return {"outputs": [y.detach() for y in outputs], "gradients": gradients, "state": copy_state(model)}


def copy_state(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def train_and_evaluate(model, calls):
    """What a model does, in training and then in evaluation, for each call's arguments."""
    results = [run_training_step(model.train(), arguments) for arguments in calls]
    with torch.no_grad():
        return results, [model.eval()(**arguments) for arguments in calls]


def create_initial_state(package, modules):
    torch.manual_seed(0)
    return copy_state(package.Model(modules=modules))


def train_checkpoint(package, checkpoint, backend, modules, calls):
    """Overwrites `checkpoint` with the trained model."""
    model = package.load(checkpoint, backend, modules)
    result = train_and_evaluate(model, calls)
    package.save(model, checkpoint, {"by": "the package"})
    return result


def compute_second_derivatives(model, arguments):
    """With the first weight frozen, and gradients for the inputs."""
    weights = list(model.parameters())
    for weight in weights[:1]:
        weight.requires_grad_(False)
    inputs = {
        name: x.clone().requires_grad_() if isinstance(x, torch.Tensor) and x.is_floating_point() else x
        for name, x in arguments.items()
    }
    leaves = [x for x in (*weights, *inputs.values()) if isinstance(x, torch.Tensor) and x.requires_grad]
    results = []
    for create_graph in (False, True):
        loss = sum(y.sin().mean() for y in list_tensors(model.eval()(**inputs)))
        results.append(torch.autograd.grad(loss, leaves, create_graph=create_graph, materialize_grads=True))
    penalty = sum(gradient.square().sum() for gradient in results.pop())
    return results[0], torch.autograd.grad(penalty, leaves, materialize_grads=True)


def differentiate_twice(package, checkpoint, backend, modules, arguments):
    return compute_second_derivatives(package.load(checkpoint, backend, modules), arguments)


def copy_compile_and_export(package, checkpoint, backend, arguments):
    model = package.load(checkpoint, backend).eval()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    exported = torch.export.export(model, (), arguments).module()
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled, exported]
    return [each(**arguments).detach() for each in copies], run_training_step(compiled, arguments)["outputs"]


def load_kernel_files(package):
    """Load each file of kernels. Nothing is compiled until it runs."""
    paths = Path(package.__file__).parent.glob("kernels/*/step*.py")
    return len([getattr(package.operators, path.stem).build(path.parent.name) for path in paths])


def list_kernel_calls(model, arguments):
    """The keys of the programs that a training step launches, forward and backward."""
    node = model(**arguments).grad_fn
    backward, *_ = node.derivative.get_backward(node.derivative.differentiable_outputs)
    return [[call.operator.key for call in each.graph.calls] for each in (node.derivative.forward, backward)]


def list_package_kernel_calls(package, backend, arguments):
    return list_kernel_calls(package.Model(backend), arguments)


def run_prepared(package, checkpoint, backend_variable, arguments):
    """Runs "auto" with COMMUTANT_BACKEND set. Returns the output, and the backends that were imported."""
    with mock.patch.dict(os.environ, COMMUTANT_BACKEND=backend_variable):
        model = package.load(checkpoint).eval()
        output = model(model.prepare(**arguments)).detach()
    return output, [
        name for name in ("numba", "triton") if f"{package.__name__}.kernels.{name}" in sys.modules
    ]


def evaluate_expression(package, expression, names):
    """The value of an expression, or the type and text of its error."""
    try:
        return eval(expression, {"torch": torch, "sys": sys, "package": package, **names})
    except Exception as error:
        return type(error).__name__, str(error)


def serve_jobs():
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        path = Path(line.rstrip("\n"))
        try:
            function, directory, arguments = torch.load(path, weights_only=False)
            sys.path.insert(0, str(directory.parent))
            result = True, globals()[function](importlib.import_module(directory.name), *arguments)
        except Exception:
            result = False, traceback.format_exc()
        torch.save(result, path)
        print(file=replies, flush=True)


if __name__ == "__main__":
    serve_jobs()
