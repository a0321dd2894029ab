"""Slow float64 references that share no code with the lowering or the emitters.

`linear` follows the definition of a partition, one index tuple at a time. `evaluate` follows the definition
of each IR node, one scalar at a time.
"""

import math

import numpy as np
import scipy.special
import torch

from commutant_compiler.basis.partitions import build_partition_basis
from commutant_compiler.ir import nodes


def linear(group, in_axes, out_axes, x, weight, bias, reduce, sizes=None, extents=None):
    """An equivariant linear layer over symmetric and `within` axes, which autograd can differentiate.

    `x` is [batch, *in_axes, in], `weight` is [basis, in, out], and `bias` is [bias basis, out] or None.
    `sizes` maps each padded axis to its sizes [batch, *outer axes]. Each batch element is a separate run that
    reads no padding. An axis that `x` lacks takes its length from `extents`, or else from its largest size.
    """
    in_axes, out_axes = tuple(in_axes), tuple(out_axes)
    sizes = {axis: np.asarray(torch.as_tensor(table).cpu()) for axis, table in (sizes or {}).items()}
    lengths = {axis: int(table.max(initial=0)) for axis, table in sizes.items()}
    lengths |= {**(extents or {}), **dict(zip(in_axes, x.shape[1:-1], strict=True))}
    out_shape = [lengths[axis] for axis in out_axes]

    terms = [(in_axes, x.double(), weight.double())]
    if bias is not None:
        terms.append(((), torch.ones(len(x), 1).double(), bias.double()[:, None]))

    y = torch.zeros(len(x) * math.prod(out_shape), weight.shape[-1], dtype=torch.float64)
    for axes, values, matrices in terms:
        rows = values.flatten(0, -2)
        for partition, matrix in zip(build_partition_basis(group, axes, out_axes), matrices, strict=True):
            sources, targets, scales = [], [], []
            labels = _get_label_owners(group, partition, axes, out_axes)
            for element in range(len(x)):
                for point, ranges in _enumerate_assignments(labels, element, lengths, sizes):
                    pooled = [ranges[label] for label in labels if label not in partition.outputs]
                    sources.append(
                        _flatten_index(element, [point[i] for i in partition.inputs], values.shape[1:-1])
                    )
                    targets.append(_flatten_index(element, [point[i] for i in partition.outputs], out_shape))
                    scales.append(1 / math.prod(pooled) if reduce == "mean" else 1)
            source_rows = rows[torch.tensor(sources, dtype=torch.int64)]
            scaled = source_rows * torch.tensor(scales, dtype=torch.float64)[:, None]
            targets = torch.tensor(targets, dtype=torch.int64)
            if reduce in ("max", "min"):
                targets, target_indices = targets.unique(return_inverse=True)
                start = source_rows.new_full(
                    (len(targets), source_rows.shape[1]), -math.inf if reduce == "max" else math.inf
                )
                scaled = start.scatter_reduce(
                    0, target_indices[:, None].expand_as(source_rows), source_rows, f"a{reduce}"
                )
            y = y.index_add(0, targets, scaled @ matrix)
    return y.reshape(len(x), *out_shape, weight.shape[-1])


def _get_label_owners(group, partition, in_axes, out_axes):
    """Each label's axis, and the labels of the indices that own it, outermost first."""
    labels = {}
    for axes, side in ((out_axes, partition.outputs), (in_axes, partition.inputs)):
        latest = {}
        for axis, label in zip(axes, side, strict=True):
            outer = getattr(group[axis], "outer", None)
            owners = (*labels[latest[outer]][1], latest[outer]) if outer else ()
            assert labels.setdefault(label, (axis, owners)) == (axis, owners), "a block joins unlike indices"
            latest[axis] = label
    return labels


def _enumerate_assignments(labels, element, lengths, sizes):
    """Return every assignment of unpadded indices to `labels`, with the length of each label's range."""
    assignments = [({}, {})]
    for label, (axis, owners) in labels.items():
        extended = []
        for point, ranges in assignments:
            length = lengths[axis]
            if axis in sizes:
                length = int(sizes[axis][(element, *(point[owner] for owner in owners))])
            extended += [({**point, label: index}, {**ranges, label: length}) for index in range(length)]
        assignments = extended
    return assignments


def _flatten_index(element, indices, shape):
    row = element
    for index, length in zip(indices, shape, strict=True):
        row = row * length + index
    return row


FUNCTIONS = {
    "detach": lambda x: x,
    "if_equal": lambda left, right, a: a if left == right else np.float64(0),
    "if_nonzero": lambda test, a: a if test != 0 else np.float64(0),
    "if_not_less": lambda left, right, a: np.float64(0) if left < right else a,
    "difference": np.subtract,
    "expm1": np.expm1,
    "erf": scipy.special.erf,
    "exp": np.exp,
    "if_positive": lambda test, a, b: a if test > 0 else b,
    "log": np.log,
    "log1p": np.log1p,
    "parity": lambda count: count % 2,
    "reciprocal": np.reciprocal,
    "relu": lambda x: np.maximum(x, 0.0),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": scipy.special.expit,
    "tanh": np.tanh,
}


def evaluate(program, arrays, extents, sizes=None):
    """A program's outputs as float64 NumPy arrays, zero in the padding.

    `arrays` (NumPy arrays or tensors) follow `program.inputs`. `extents` maps "batch" and each call-time axis
    to its padded length, and `sizes` maps each ragged axis to its table.
    """
    interpreter = _Interpreter(
        extents, {axis: torch.as_tensor(table).cpu().numpy() for axis, table in (sizes or {}).items()}
    )
    for operand, array in zip(program.inputs, arrays, strict=True):
        assert tuple(array.shape) == operand.shape(extents), f"{operand.name} has the wrong shape"
        flat, start = _to_numpy(array).ravel(), 0
        for part in operand.parts:
            end = start + math.prod(part.shape(extents))
            interpreter.values[part.name] = flat[start:end].reshape(part.shape(extents))
            start = end
    with np.errstate(all="ignore"):
        for statement in program.statements:
            interpreter.run(statement)
    return tuple(
        np.concatenate([interpreter.values[part.name].ravel() for part in out.parts]).reshape(
            out.shape(extents)
        )
        for out in program.outputs
    )


def _to_numpy(array):
    return torch.as_tensor(array).detach().cpu().double().numpy()


def _mix_bits(counter):
    key = counter % 2**32
    key = (key ^ key >> 16) * 0x21F0AAAD % 2**32
    key = (key ^ key >> 15) * 0x735A2D97 % 2**32
    return key ^ key >> 15


class _Interpreter:
    def __init__(self, extents, sizes):
        self.extents, self.sizes, self.values = extents, sizes, dict(sizes)

    def run(self, statement):
        indices = statement.tensor.indices
        result = np.zeros(statement.tensor.shape(self.extents))
        for scope in self.iter_scopes(indices, {}):
            result[tuple(scope[index] for index in indices)] = self.evaluate_expr(statement.value, scope)
        self.values[statement.tensor.name] = result

    def get_length(self, index, scope):
        if index.dim.ragged:
            return int(self.sizes[index.dim.name][tuple(scope[bound] for bound in index.bounded_by)])
        return index.dim.extent(self.extents)

    def iter_scopes(self, indices, scope):
        if not indices:
            yield scope
            return
        for position in range(self.get_length(indices[0], scope)):
            yield from self.iter_scopes(indices[1:], {**scope, indices[0]: position})

    def count_matches(self, condition, scope):
        if isinstance(condition, nodes.IndexEqual):
            return int(
                scope[condition.left] == self.evaluate_subscript(condition.right, condition.left.dim, scope)
            )
        if isinstance(condition, nodes.Bounded):
            return int(condition.start <= scope[condition.index] < condition.stop)
        table = condition.table
        rows = table.data.array if table.data else self.sizes[table.name].T
        return int((rows == [scope[index] for index in condition.indices]).all(axis=1).sum())

    def evaluate_expr(self, expr, scope):
        match expr:
            case nodes.Const(value):
                return np.float64(value)
            case nodes.Load(tensor, subscripts):
                array = tensor.data.array if tensor.data else self.values[tensor.name]
                return np.float64(
                    array[
                        tuple(
                            self.evaluate_subscript(s, d, scope)
                            for s, d in zip(subscripts, tensor.dims, strict=True)
                        )
                    ]
                )
            case nodes.Bernoulli(seed, dims, subscripts, probability):
                *row, column = (
                    self.evaluate_subscript(s, d, scope) for s, d in zip(subscripts, dims, strict=True)
                )
                flat_row = _flatten_index(0, row, [dim.extent(self.extents) for dim in dims[:-1]])
                seed_high, seed_low = divmod(int(self.values[seed.tensor.name]), 2**32)
                hashed = _mix_bits(flat_row + seed_low) * (_mix_bits(column + seed_high) | 1)
                return np.float64((hashed + 2**31) % 2**32 < round(probability * 2**32))
            case nodes.Size(index, inverse):
                length = self.get_length(index, scope)
                return np.float64(1 / max(length, 1) if inverse else length)
            case nodes.Add(terms):
                return np.float64(sum(self.evaluate_expr(term, scope) for term in terms))
            case nodes.Mul(factors):
                return np.float64(math.prod(self.evaluate_expr(factor, scope) for factor in factors))
            case nodes.Call(function, arguments):
                return FUNCTIONS[function](*(self.evaluate_expr(argument, scope) for argument in arguments))
            case nodes.Where(conditions, body):
                match_count = math.prod(self.count_matches(condition, scope) for condition in conditions)
                return match_count * self.evaluate_expr(body, scope) if match_count else np.float64(0)
            case nodes.Max(indices, nodes.Where((nodes.InTable() as rows,), body)):
                scopes = [
                    inner for inner in self.iter_scopes(indices, scope) if self.count_matches(rows, inner)
                ]
                return np.max([self.evaluate_expr(body, inner) for inner in scopes] or [0.0])
            case nodes.Max(indices, body):
                return np.max(
                    [self.evaluate_expr(body, inner) for inner in self.iter_scopes(indices, scope)] or [0.0]
                )
            case nodes.Sum(indices, body):
                return np.float64(
                    sum(self.evaluate_expr(body, inner) for inner in self.iter_scopes(indices, scope))
                )
        raise NotImplementedError(f"the oracle does not evaluate {type(expr).__name__}")

    def evaluate_subscript(self, subscript, dim, scope):
        if isinstance(subscript, nodes.Shifted):
            return scope[subscript.index] + subscript.offset
        if isinstance(subscript, nodes.Load):
            return int(np.clip(self.evaluate_expr(subscript, scope), 0, dim.size - 1))
        return scope[subscript] if isinstance(subscript, nodes.Index) else subscript
