"""Rewriting a program for one process's shard of an axis.

A statement runs with one index, its `split`, over the shard alone. What it reads decides the collectives:

    the split index is a tensor's second     x[j,i]          all-to-all
    the split index is summed away           sum(j: x[j,i])  all-reduce, and the result is replicated
    a tensor lacks the split index           v[j]            all-gather

Only small tensors are replicated or gathered: those that a tensor of the program exceeds by a factor of the
axis's size.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from commutant_compiler.ir.algebra import (
    ONE,
    add,
    call,
    canonicalize_indices,
    get_factors,
    get_terms,
    is_random,
    map_children,
    reduce_like,
    reduce_sum,
    split_multiplicity,
    split_predicates,
    substitute,
    where,
)
from commutant_compiler.ir.nodes import (
    BATCH,
    BATCH_INDEX,
    Add,
    Bernoulli,
    Call,
    Condition,
    Const,
    Dim,
    Expr,
    ExternCall,
    Index,
    IndexEqual,
    Load,
    Max,
    Mul,
    Operand,
    Program,
    Reduce,
    Scan,
    Size,
    Statement,
    Sum,
    Tensor,
    Where,
    list_indices,
)
from commutant_compiler.ir.ordering import sort_indices
from commutant_compiler.lowering.builder import create_channel_dim
from commutant_compiler.lowering.pointwise import load_elementwise
from commutant_compiler.passes.sharding import collectives as moves
from commutant_compiler.passes.sharding.axis import ShardedAxis
from commutant_compiler.passes.sharding.collectives import ShardedProgram

# The library calls that treat each position of an axis on its own.
POSITIONWISE = ("regroup", "hartley", "fourier", "even_fourier")


class UnshardableError(Exception):
    """A program cannot be sharded. The message is a verb phrase whose subject is the layer."""


def shard_program(program: Program, axis: ShardedAxis) -> ShardedProgram:
    """The outputs after the first are running statistics, which have no gradient."""
    defined = [statement.tensor for statement in program.statements]
    parts = ShardedProgramBuilder(axis, program.inputs, defined, program.exact_inputs)
    for statement in program.statements:
        parts.add_statement(statement)
    return parts.finish([parts.get_shard(operand.parts[0]) for operand in program.outputs])


class ShardedProgramBuilder:
    """Builds a sharded program, by converting statements on global tensors into local ones."""

    def __init__(
        self,
        axis: ShardedAxis,
        inputs: tuple[Operand, ...],
        others: Iterable[Tensor],
        exact_inputs: tuple[Tensor, ...] = (),
    ) -> None:
        self._axis = axis
        input_tensors = [*(part for operand in inputs for part in operand.parts), *exact_inputs]
        tensors = [*input_tensors, *others]
        for tensor in tensors:
            self._check_nesting(tensor)
        self._shapes = [_count_dynamic_dims(tensor.dims) for tensor in tensors]
        self._names = {tensor.name for tensor in tensors} | {operand.name for operand in inputs}
        self._statements: list[Statement] = []
        self._shards = {
            t: self._split_at(t, first) for t in input_tensors if (first := self._find_sharded_index(t))
        }
        self._inputs = tuple(replace(o, parts=tuple(self._shards.get(p, p) for p in o.parts)) for o in inputs)
        self._cache: dict[tuple[tuple[Dim, ...], Expr], Tensor] = {}
        self._diagonal: Tensor | None = None

    def finish(self, outputs: Iterable[Tensor]) -> ShardedProgram:
        program = Program(self._inputs, tuple(self._statements), tuple(map(Operand.of, outputs)))
        return ShardedProgram.of(program, self._diagonal)

    def get_shard(self, tensor: Tensor) -> Tensor:
        return self.read(load_elementwise(tensor), self._find_sharded_index(tensor)).tensor

    def add_statement(self, statement: Statement) -> None:
        tensor, first = statement.tensor, self._find_sharded_index(statement.tensor)
        if isinstance(statement.value, ExternCall | Scan):
            self._add_extern_statement(tensor, statement.value)
            return
        # Processes have different seeds for a random value with the axis, so each must compute its shard.
        replicable = self._is_replicable(tensor.dims) and not (first and is_random(statement.value))
        terms = [self._extract_reductions(term, replicable) for term in get_terms(statement.value)]
        splits = set(map(self._find_split_index, terms)) - {None}
        if not replicable or splits == {first}:
            assert first
            self._shards[tensor] = self._split_at(tensor, first)
            self._define(self._shards[tensor], self._localize(add(*terms), first))
        elif not splits:
            self._define(tensor, self._localize(add(*terms), None))
        elif isinstance(terms[0], Max) and splits.isdisjoint(tensor.indices):
            self._add_maximum(tensor, self._localize(terms[0], *splits))
        else:
            self._add_sum(tensor, terms)

    def read(self, load: Load, split: Index | None) -> Load:
        """The same entry, from a tensor that this process holds."""
        tensor = load.tensor
        subscripts = tuple(self.read(s, split) if isinstance(s, Load) else s for s in load.subscripts)
        local = tuple(self._axis.local(s, split) if isinstance(s, Index) else s for s in subscripts)
        positions = [position for position, subscript in enumerate(subscripts) if subscript == split]
        if tensor not in self._shards:
            dims = tuple(
                s.dim if isinstance(s, Index) else d for s, d in zip(local, tensor.dims, strict=True)
            )
            return (
                self._add_collective(moves.LOCAL_SHARD, dims, tensor, *positions) if positions else tensor
            )[local]

        shard, sharded_position = self._shards[tensor], self._axis.positions(tensor.dims)[0]
        if not positions:
            if not self._is_replicable(tensor.dims):
                axes = ", ".join(dim.name for dim in tensor.dims[1:] if dim.name in self._axis.group.axes)
                raise UnshardableError(f"would need the entire tensor over [{axes}] on each process")
            return self._add_collective(moves.ALL_GATHER, tensor.dims, shard, sharded_position)[local]
        if positions[0] != sharded_position:
            dims = self._split_at(tensor, tensor.indices[positions[0]]).dims
            shard = self._add_collective(moves.ALL_TO_ALL, dims, shard, sharded_position, positions[0])
        if len(positions) == 1:
            return shard[local]
        indices, repeats = shard.indices, positions[1:]
        value: Expr = shard[indices]
        for position in repeats:
            value = self._select_diagonal(indices[positions[0]], indices[position], value)
        kept = [position for position in range(len(indices)) if position not in repeats]
        picked = reduce_sum([indices[position] for position in repeats], value)
        diagonal = self._store_value("diagonal", picked, tuple(indices[position] for position in kept))
        return diagonal[tuple(local[position] for position in kept)]

    def _localize(self, expr: Expr, split: Index | None) -> Expr:
        match expr:
            case Load():
                return self.read(expr, split)
            case Bernoulli():
                local = [self._axis.local(index, split) for index in list_indices(expr.subscripts)]
                return replace(expr, dims=tuple(index.dim for index in local), subscripts=tuple(local))
            case Size(index, inverse):
                return Size(self._axis.local(index, split), inverse) if split in index.owners else expr
            case Where(conditions, body):
                return self._localize_where(conditions, body, split)
            case Sum(indices, body) | Max(indices, body):
                if split in indices and not self._find_split_index(expr):
                    split = None  # another sum, whose index has the same name
                local = [self._axis.local(index, split) for index in indices]
                return reduce_like(expr, local, self._localize(body, split))
            case Const() | Add() | Mul() | Call():
                return map_children(expr, lambda child: self._localize(child, split))
        raise UnshardableError("uses an expression that cannot be evaluated on shards")

    def _localize_where(self, conditions: tuple[Condition, ...], body: Expr, split: Index | None) -> Expr:
        kept: list[Condition] = []
        others: list[Index] = []
        for condition in conditions:
            if split is None or all(split not in (index, *index.owners) for index in condition.free):
                kept.append(condition)
            elif not isinstance(condition, IndexEqual):
                raise UnshardableError("relates the positions of the axis to each other")
            elif split in condition.free:
                others += condition.free - {split}
            else:
                assert isinstance(condition.right, Index)
                kept.append(
                    IndexEqual(*(self._axis.local(i, split) for i in (condition.left, condition.right)))
                )
        if not (split and others):
            return where(kept, self._localize(body, split))
        value = self._localize(substitute(body, dict.fromkeys(others, split)), split)
        for other in others:
            value = self._select_diagonal(self._axis.local(split, split), other, value)
        return where(kept, value)

    def _select_diagonal(self, local_index: Index, other: Index, value: Expr) -> Expr:
        """A shard starts at another index on each process, so its diagonal is data and not a condition."""
        if not self._diagonal:
            self._diagonal = self._create_tensor(
                "same", (BATCH, local_index.dim, other.dim, create_channel_dim(1))
            )
        return call("if_positive", self._diagonal[BATCH_INDEX, local_index, other, 0], value, 0)

    def _find_split_index(self, expr: Expr) -> Index | None:
        """The index over whose shard the largest tensor that it reads can be read in place."""
        loads = [node for node in expr.walk() if isinstance(node, Load) and node.tensor in self._shards]
        if not loads:
            return None
        widest = max(loads, key=lambda load: len(self._axis.positions(load.tensor.dims)))
        split = widest.subscripts[self._axis.positions(widest.tensor.dims)[0]]
        assert isinstance(split, Index)
        return split

    def _extract_reductions(self, term: Expr, replicable: bool) -> Expr:
        """Give each reduction across processes a statement of its own, unless the term is linear in it."""

        def extract_reduction(expr: Expr) -> Expr:
            if self._shards.keys().isdisjoint(expr.reads):
                return expr
            expr = map_children(expr, extract_reduction)
            if not (isinstance(expr, Reduce) and self._find_split_index(expr) in expr.indices):
                return expr
            indices = sort_indices(expr.free)
            pool = self._create_tensor("pool", tuple(index.dim for index in indices))
            self.add_statement(
                Statement(pool, substitute(expr, dict(zip(indices, pool.indices, strict=True))))
            )
            return pool[indices]

        reading = [
            factor for factor in get_factors(split_predicates(term)[1]) if self._find_split_index(factor)
        ]
        pool = reading[0] if len(reading) == 1 else None
        if isinstance(pool, Reduce) and replicable == self._is_replicable(index.dim for index in pool.free):
            return _replace_expr(term, pool, map_children(pool, extract_reduction))
        return extract_reduction(term)

    def _add_sum(self, tensor: Tensor, terms: list[Expr]) -> None:
        """One all-reduce takes the partial sums, and the terms that each process has for its own shard."""
        by_position: dict[int, list[Expr]] = defaultdict(list)
        replicated = []
        for term in terms:
            if split := self._find_split_index(term):
                position = tensor.indices.index(split) if split in tensor.indices else 0
                by_position[position].append(self._localize(term, split))
            else:
                replicated.append(self._localize(term, None))
        parts = []
        for position, local in by_position.items():
            dims = self._split_at(tensor, tensor.indices[position]).dims if position else tensor.dims
            parts.append(
                load_elementwise(self._define(self._create_tensor(f"{tensor.name}_part", dims), add(*local)))
            )
        summed = self._create_tensor(f"{tensor.name}_sum", tensor.dims) if replicated else tensor
        self._define(summed, ExternCall(moves.ALL_REDUCE, tuple(parts), tuple(by_position)))
        if replicated:
            self._define(tensor, add(load_elementwise(summed), *replicated))

    def _add_maximum(self, tensor: Tensor, maximum: Expr) -> None:
        assert isinstance(maximum, Max)

        def define_local(name: str, value: Expr) -> Load:
            return load_elementwise(
                self._define(self._create_tensor(f"{tensor.name}_{name}", tensor.dims), value)
            )

        best, (body, weight) = define_local("part", maximum), split_multiplicity(maximum.body)
        ties = define_local("ties", reduce_sum(maximum.indices, call("if_equal", body, best, weight)))
        # NaN equals nothing, but only a shard with no candidates may drop out.
        min_weight = call("if_positive", reduce_sum(maximum.indices, ONE), 1, 0)
        counted = define_local("weight", call("if_positive", ties, ties, min_weight))
        self._define(tensor, ExternCall(moves.ALL_REDUCE_MAX, (best, counted)))

    def _add_extern_statement(self, tensor: Tensor, value: ExternCall | Scan) -> None:
        """An operation on entire tensors runs on a shard, if it works along other dimensions."""
        if not self._shards.keys().isdisjoint(value.reads):
            first = self._find_sharded_index(tensor)
            if first and isinstance(value, ExternCall) and value.operation in POSITIONWISE:
                value = replace(
                    value, operands=tuple(load_elementwise(self._shards[read]) for read in value.reads)
                )
            elif first and isinstance(value, Scan) and not value.key:
                value = replace(value, operand=load_elementwise(self._shards[value.operand.tensor]))
            else:
                raise UnshardableError("has an operation that reads the entire axis at once")
            self._shards[tensor] = self._split_at(tensor, first)
        self._define(self._shards.get(tensor, tensor), value)

    def _is_replicable(self, dims: Iterable[Dim]) -> bool:
        shape = _count_dynamic_dims(dims)
        larger = shape + Counter([self._axis.name])
        return self._axis.name not in shape or any(larger <= other for other in self._shapes)

    def _check_nesting(self, tensor: Tensor) -> None:
        repeated = [tensor.indices[position] for position in self._axis.positions(tensor.dims)]
        nested = any(index.owner and {index, index.owner} & set(repeated) for index in tensor.indices)
        if len(repeated) > 1 and nested:
            raise UnshardableError("has a tensor in which the axis is both repeated and nested")

    def _find_sharded_index(self, tensor: Tensor) -> Index | None:
        return next((tensor.indices[position] for position in self._axis.positions(tensor.dims)), None)

    def _split_at(self, tensor: Tensor, split: Index) -> Tensor:
        return replace(tensor, dims=tuple(self._axis.local(index, split).dim for index in tensor.indices))

    def _add_collective(
        self, operation: str, dims: tuple[Dim, ...], tensor: Tensor, *positions: int
    ) -> Tensor:
        return self._define_once(
            f"{tensor.name}_{operation}", dims, ExternCall(operation, (load_elementwise(tensor),), positions)
        )

    def _store_value(self, name: str, value: Expr, indices: tuple[Index, ...]) -> Tensor:
        template = Tensor(name, tuple(index.dim for index in indices))
        return self._define_once(
            name, template.dims, substitute(value, dict(zip(indices, template.indices, strict=True)))
        )

    def _define_once(self, name: str, dims: tuple[Dim, ...], value: Expr) -> Tensor:
        if (dims, value) not in self._cache:
            self._cache[dims, value] = self._define(self._create_tensor(name, dims), value)
        return self._cache[dims, value]

    def _create_tensor(self, name: str, dims: tuple[Dim, ...]) -> Tensor:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return Tensor(name, dims)

    def _define(self, tensor: Tensor, value: Expr) -> Tensor:
        canonical = (
            value if isinstance(value, ExternCall | Scan) else canonicalize_indices(value, tensor.indices)
        )
        self._statements.append(Statement(tensor, canonical))
        return tensor


def _count_dynamic_dims(dims: Iterable[Dim]) -> Counter[str]:
    return Counter(dim.name for dim in dims if dim.size is None and dim != BATCH)


def _replace_expr(expr: Expr, old: Expr, new: Expr) -> Expr:
    return new if expr == old else map_children(expr, lambda child: _replace_expr(child, old, new))
