"""Reverse-mode differentiation. The result is another program, so it can be differentiated again."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from commutant_compiler.ir.algebra import (
    ZERO,
    add,
    call,
    is_elementwise,
    mul,
    reduce_sum,
    scatter,
    split_multiplicity,
    split_predicates,
    where,
)
from commutant_compiler.ir.extern import EXTERN_OPERATIONS
from commutant_compiler.ir.functions import FUNCTIONS, TIE_TESTS, isolate_nan
from commutant_compiler.ir.nodes import (
    Add,
    Call,
    Expr,
    ExternCall,
    Index,
    InTable,
    Load,
    Max,
    Mul,
    Operand,
    Program,
    Scan,
    Statement,
    Sum,
    Tensor,
    Where,
)


@dataclass(frozen=True)
class ProgramDerivative:
    """A program split for training.

    `forward` returns the original outputs, then the tensors saved for `backward`, which takes the `saved`
    operands of `forward` (inputs or outputs), then a cotangent for each differentiable original output, then
    a partial gradient for each input that it accumulates, and returns the gradients.
    """

    forward: Program
    saved: tuple[Operand, ...]
    backward: Program


def eliminate_dead_code(program: Program) -> Program:
    """The program without the statements that no output needs."""
    needed = {part for operand in program.outputs for part in operand.parts}
    kept = []
    for statement in reversed(program.statements):
        if statement.tensor in needed:
            needed.update(statement.value.reads)
            kept.append(statement)
    return replace(program, statements=tuple(reversed(kept)))


def build_gradient_program(program: Program, needs_input_grad: tuple[bool, ...]) -> Program:
    """Map the inputs and output cotangents to the gradients of the inputs in `needs_input_grad`."""
    adjoint = _build_adjoint(program, needs_input_grad)
    inputs, statements = program.inputs + adjoint.inputs, program.statements + adjoint.statements
    return eliminate_dead_code(Program(inputs, statements, adjoint.outputs))


def differentiate_program(
    program: Program, needs_input_grad: tuple[bool, ...], accumulates: tuple[bool, ...] = ()
) -> ProgramDerivative:
    """Like `build_gradient_program`, but save the forward sums and recompute only elementwise values."""
    program = _copy_output_maxima(program)
    adjoint = _build_adjoint(program, needs_input_grad, accumulates)
    read = {tensor for statement in adjoint.statements for tensor in statement.value.reads}
    returned = {part for operand in program.outputs for part in operand.parts}
    sums = {statement.tensor for statement in program.statements if not is_elementwise(statement.value)}
    for statement in reversed(program.statements):
        # Saving a function of a sum, instead of that sum, takes no more memory and saves writing both.
        if isinstance(statement.value, Call) and statement.value.arguments in [
            (tensor[statement.tensor.indices],) for tensor in sums - read - returned
        ]:
            continue
        if statement.tensor in read - returned - find_max_operands(program) and is_elementwise(
            statement.value
        ):
            read = read - {statement.tensor} | set(statement.value.reads)
            adjoint = replace(adjoint, statements=(statement, *adjoint.statements))
    kept = (statement.tensor for statement in program.statements if statement.tensor in read - returned)
    forward = replace(
        program, outputs=program.outputs + tuple(Operand.of(t, saved_for_backward=True) for t in kept)
    )
    saved = tuple(
        operand for operand in forward.inputs + forward.outputs if not read.isdisjoint(operand.parts)
    )
    return ProgramDerivative(forward, saved, replace(adjoint, inputs=saved + adjoint.inputs))


def find_max_operands(program: Program) -> set[Tensor]:
    """The tensors that a maximum reads. They must be stored, so that every pass sees the same bits."""
    maxima = (node for node in program.nodes() if isinstance(node, Max))
    ties = (
        node.arguments[0] for node in program.nodes() if isinstance(node, Call) and node.function in TIE_TESTS
    )
    return {tensor for node in (*maxima, *ties) for tensor in node.reads}


def _copy_output_maxima(program: Program) -> Program:
    """Store each output maximum internally too: rounded to half precision, it would equal no candidate."""
    returned = {part for operand in program.outputs for part in operand.parts}
    statements = []
    for statement in program.statements:
        if isinstance(statement.value, Max) and statement.tensor in returned:
            unrounded = Tensor(f"{statement.tensor.name}_exact", statement.tensor.dims)
            statements += [
                replace(statement, tensor=unrounded),
                replace(statement, value=unrounded[unrounded.indices]),
            ]
        else:
            statements.append(statement)
    return replace(program, statements=tuple(statements))


def _build_adjoint(
    program: Program, needs_input_grad: tuple[bool, ...], accumulates: tuple[bool, ...] = ()
) -> Program:
    """The backward statements alone; they read the cotangents and the program's own tensors."""
    targets = [
        operand for operand, needs_grad in zip(program.inputs, needs_input_grad, strict=True) if needs_grad
    ]
    active = {part for operand in targets for part in operand.parts}
    for statement in program.statements:
        if not active.isdisjoint(statement.value.reads):
            active.add(statement.tensor)
    used_names = {
        name for operand in program.inputs for name in (operand.name, *(p.name for p in operand.parts))
    }
    used_names |= {operand.name for operand in program.outputs} | {s.tensor.name for s in program.statements}

    def create_name(prefix: str, name: str) -> str:
        while (name := f"{prefix}_{name}") in used_names:
            pass
        used_names.add(name)
        return name

    def create_companion(prefix: str, operand: Operand) -> Operand:
        parts = tuple(Tensor(create_name(prefix, part.name), part.dims) for part in operand.parts)
        name = create_name(prefix, operand.name) if operand.trailing else parts[0].name
        return Operand(name, parts, operand.trailing)

    outputs = [operand for operand in program.outputs if operand.differentiable]
    accumulated = list(itertools.compress(program.inputs, accumulates))
    cotangents = (
        *(create_companion("seed", o) for o in outputs),
        *(create_companion("partial", o) for o in accumulated),
    )
    terms: dict[Tensor, list[Expr]] = defaultdict(list)
    for operand, cotangent in zip((*outputs, *accumulated), cotangents, strict=True):
        for part, grad_output in zip(operand.parts, cotangent.parts, strict=True):
            terms[part].append(grad_output[grad_output.indices])

    statements: list[Statement] = []

    def sum_terms(tensor: Tensor) -> Expr:
        """An external call is the entire value of its statement, so one among several terms is stored."""
        summands = list(terms[tensor])
        for position, term in enumerate(summands):
            if isinstance(term, ExternCall) and len(summands) > 1:
                statements.append(Statement(Tensor(create_name("term", tensor.name), tensor.dims), term))
                summands[position] = statements[-1].tensor[tensor.indices]
        return add(*summands)

    for statement in reversed(program.statements):
        tensor, value = statement.tensor, sum_terms(statement.tensor)
        if tensor not in active or value == ZERO:
            continue
        if not isinstance(value, Load):
            statements.append(Statement(Tensor(create_name("grad", tensor.name), tensor.dims), value))
            value = statements[-1].tensor[tensor.indices]
        if isinstance(maximum := statement.value, Max):
            ties, tie_gradient = (
                Tensor(create_name(prefix, tensor.name), tensor.dims) for prefix in ("ties", "share")
            )
            count, inner = ties[ties.indices], (*tensor.indices, *maximum.indices)
            conditions, body = split_predicates(maximum.body)
            rows = [condition for condition in conditions if isinstance(condition, InTable)]
            body, result = where([c for c in conditions if c not in rows], body), tensor[tensor.indices]
            body, weight = split_multiplicity(body)
            tie_count = reduce_sum(maximum.indices, where(rows, call("if_not_less", body, result, weight)))
            gradient_per_tie = mul(value, call("reciprocal", call("if_positive", count, count, 1)))
            # As in `torch.amax`, every candidate of a NaN maximum gets a NaN gradient.
            statements += [
                Statement(ties, tie_count),
                Statement(tie_gradient, add(gradient_per_tie, isolate_nan(call("detach", result)))),
            ]
            tied = where(
                rows, call("if_not_less", body, result, mul(weight, tie_gradient[tie_gradient.indices]))
            )
            contributions = _pull_back(body, body, tied, inner, active)
        else:
            contributions = _pull_back(statement.value, tensor[tensor.indices], value, tensor.indices, active)
        for load, term in contributions:
            terms[load].append(term)

    gradients = tuple(create_companion("grad", operand) for operand in targets)
    for operand, output in zip(targets, gradients, strict=True):
        for part, tensor in zip(operand.parts, output.parts, strict=True):
            statements.append(Statement(tensor, sum_terms(part)))
    return Program(cotangents, tuple(statements), gradients)


def _pull_back(
    expr: Expr, result: Expr, cotangent: Expr, scope: tuple[Index, ...], active: set[Tensor]
) -> Iterator[tuple[Tensor, Expr]]:
    """Each term that `expr` adds to a tensor's gradient. `result` is the cheapest way to read its value."""
    if cotangent == ZERO or active.isdisjoint(expr.reads):
        return
    match expr:
        case Load(tensor):
            yield tensor, scatter(expr, scope, cotangent)
            return
        case Scan(operand):
            assert isinstance(cotangent, Load), "a scan is differentiated as a stage of its own"
            yield operand.tensor, replace(expr, operand=cotangent, adjoint=not expr.adjoint)
            return
        case ExternCall(operation, operands):
            adjoint = EXTERN_OPERATIONS[operation].adjoint
            assert adjoint and isinstance(cotangent, Load), (
                "an external call is differentiated as a stage of its own"
            )
            for position, operand in enumerate(operands):
                if operand.tensor in active and (term := adjoint(expr, position, cotangent)):
                    yield operand.tensor, term
            return
        case Add(terms):
            operand_cotangents = [cotangent] * len(terms)
        case Mul(factors):
            operand_cotangents = [
                mul(cotangent, *factors[:i], *factors[i + 1 :]) for i in range(len(factors))
            ]
        case Call(function, arguments):
            guards, guarded = split_predicates(cotangent)
            operand_cotangents = [
                where(guards, s) for s in FUNCTIONS[function].pull_back(guarded, result, *arguments)
            ]
        case Where(conditions):
            operand_cotangents = [where(conditions, cotangent)]
        case Sum(indices):
            operand_cotangents, scope = [cotangent], (*scope, *indices)
        case _:
            raise TypeError(f"{type(expr).__name__} has no derivative in the IR")
    for child, child_cotangent in zip(expr.children, operand_cotangents, strict=True):
        yield from _pull_back(child, child, child_cotangent, scope, active)
