"""Lowers kernel source, a small subset of Python, to LLVM IR.

While it is lowered, an expression is an LLVM value, a Python constant or a tuple of them. Integers are int64,
and a divisor must not be zero. A call of a function in `language` emits that function's instructions.
"""

from __future__ import annotations

import ast
import operator
from collections import ChainMap, Counter
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from llvmlite import ir

from commutant.backends.numba import language
from commutant.backends.numba.builder import BOOL, INT64, LlvmBuilder, Vector, as_value

_COMPARISONS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
# Python's operator, the integer instruction and the floating-point one.
_ARITHMETIC = {
    ast.Add: (operator.add, "add", "fadd"),
    ast.Sub: (operator.sub, "sub", "fsub"),
    ast.Mult: (operator.mul, "mul", "fmul"),
}


def lower_source(source: str, symbol_prefix: str) -> str:
    """Return LLVM IR with a C function for each function of `source`, whose imports stand for `language`."""
    tree, module, names = ast.parse(source), ir.Module(), dict(vars(language))
    constants: list[ast.stmt] = [node for node in tree.body if isinstance(node, ast.Assign)]
    exec(compile(ast.Module(constants, []), "<kernel>", "exec"), names)
    for node in tree.body:
        if isinstance(node, ast.FunctionDef):
            _FunctionLowering(module, node, symbol_prefix + node.name, names).lower_body(node.body)
    return str(module)


class _FunctionLowering(ast.NodeVisitor):
    """A name that is assigned once is an SSA value in its block. Any other has a stack slot of one type."""

    def __init__(self, module: Any, node: ast.FunctionDef, symbol: str, names: dict[str, Any]) -> None:
        parameters = node.args.args
        types = [INT64.as_pointer() if _is_pointer(parameter) else INT64 for parameter in parameters]
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), types), symbol)
        self._builder, self._values = LlvmBuilder(function), ChainMap({}, names)
        self._slots: dict[str, Any] = {}
        self._loops: list[tuple[Any, Any]] = []  # the targets of `continue` and `break`
        stores = (n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
        self._store_counts = Counter([*stores, *(parameter.arg for parameter in parameters)])
        for parameter, argument in zip(parameters, function.args, strict=True):
            self._assign(ast.Name(parameter.arg), argument)

    def lower_body(self, statements: Sequence[ast.stmt]) -> None:
        self._lower_block(statements)
        self._builder.ret_void()

    def generic_visit(self, node: ast.AST) -> None:
        raise SyntaxError(f"the kernel language does not support: {ast.unparse(node)}")

    def _lower_block(self, statements: Sequence[ast.stmt], successor: Any = None) -> None:
        self._values = self._values.new_child()
        for statement in statements:
            self.visit(statement)
        self._values = self._values.parents
        if successor and not self._builder.block.is_terminated:
            self._builder.branch(successor)

    def _assign(self, target: ast.expr, value: Any) -> None:
        builder = self._builder
        match target:
            case ast.Tuple(targets):
                for element_target, element in zip(targets, value, strict=True):
                    self._assign(element_target, element)
            case ast.Name(name) if self._store_counts[name] == 1:
                self._values[name] = value
            case ast.Name(name):
                if name not in self._slots:
                    self._slots[name] = builder.allocate(as_value(value).type)
                builder.store(as_value(value), self._slots[name])
            case ast.Subscript(base, index):
                pointer = builder.gep(self.visit(base), [as_value(self.visit(index))])
                builder.store(builder.convert(value, pointer.type.pointee), pointer)
            case _:
                self.generic_visit(target)

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        for target in node.targets:
            self._assign(target, value)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self._assign(node.target, self.visit(ast.BinOp(node.target, node.op, node.value)))

    def visit_If(self, node: ast.If) -> None:
        builder = self._builder
        then, otherwise, end = (builder.append_basic_block() for _ in range(3))
        builder.cbranch(self._lower_condition(node.test), then, otherwise)
        for block, statements in ((then, node.body), (otherwise, node.orelse)):
            builder.position_at_end(block)
            self._lower_block(statements, end)
        builder.position_at_end(end)

    def visit_While(self, node: ast.While) -> None:
        with self._builder.loop_while(partial(self._lower_condition, node.test)) as targets:
            self._lower_loop_body(node.body, targets)

    def visit_For(self, node: ast.For) -> None:
        match node.iter:
            case ast.Call(ast.Name("range"), arguments):
                with self._builder.loop_range(*map(self.visit, arguments)) as (index, targets):
                    self._assign(node.target, index)
                    self._lower_loop_body(node.body, targets)
            case _:
                self.generic_visit(node.iter)

    def _lower_loop_body(self, statements: Sequence[ast.stmt], targets: tuple[Any, Any]) -> None:
        self._loops.append(targets)
        self._lower_block(statements)
        self._loops.pop()

    def visit_Continue(self, node: ast.Continue) -> None:
        self._builder.branch(self._loops[-1][0])

    def visit_Break(self, node: ast.Break) -> None:
        self._builder.branch(self._loops[-1][1])

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Name(self, node: ast.Name) -> Any:
        return self._builder.load(self._slots[node.id]) if node.id in self._slots else self._values[node.id]

    def visit_Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(map(self.visit, node.elts))

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        builder, base, index = self._builder, self.visit(node.value), self.visit(node.slice)
        if isinstance(base, tuple):
            return base[index]
        element = builder.load(builder.gep(base, [as_value(index)]))
        return builder.convert(element, INT64) if isinstance(element.type, ir.IntType) else element

    def visit_Call(self, node: ast.Call) -> Any:
        function, arguments = self.visit(node.func), map(self.visit, node.args)
        if isinstance(function, ir.Type):
            return self._builder.convert(next(arguments), function)
        return function(self._builder, *arguments)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return self._builder.not_(self._lower_condition(node.operand))
        return self.visit(ast.BinOp(ast.Constant(-1), ast.Mult(), node.operand))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        builder, operands = self._builder, (self.visit(node.left), self.visit(node.right))
        left, right = map(as_value, operands)
        if isinstance(node.op, ast.FloorDiv | ast.Mod):
            return builder.divmod(left, right)[isinstance(node.op, ast.Mod)]
        if type(node.op) not in _ARITHMETIC:
            return self.generic_visit(node)
        fold, integer_instruction, float_instruction = _ARITHMETIC[type(node.op)]
        if not any(isinstance(operand, ir.Value) for operand in operands):
            return fold(*operands)
        if isinstance(left.type, ir.IntType):
            return getattr(builder, integer_instruction)(left, right, flags=("nsw",))
        # `contract` allows fused multiply-add. No flag assumes that values are finite.
        flags = ("contract",) if isinstance(left.type, Vector) else ()
        return getattr(builder, float_instruction)(left, right, flags=flags)

    def visit_Compare(self, node: ast.Compare) -> Any:
        builder, values = self._builder, [as_value(self.visit(e)) for e in (node.left, *node.comparators)]
        symbols = (_COMPARISONS[type(comparison)] for comparison in node.ops)
        return reduce(builder.and_, map(builder.icmp_signed, symbols, values, values[1:]))

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        first, *others = node.values
        rest = partial(self._lower_condition, ast.BoolOp(node.op, others) if others[1:] else others[0])
        if isinstance(node.op, ast.And):
            return self._lower_choice(first, rest, lambda: False)
        return self._lower_choice(first, lambda: True, rest)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        return self._lower_choice(node.test, partial(self.visit, node.body), partial(self.visit, node.orelse))

    def _lower_condition(self, node: ast.expr) -> Any:
        value = as_value(self.visit(node))
        return value if value.type == BOOL else self._builder.icmp_signed("!=", value, INT64(0))

    def _lower_choice(self, condition: ast.expr, *alternatives: Callable[[], Any]) -> Any:
        builder, results, blocks = self._builder, [], []
        with builder.if_else(self._lower_condition(condition)) as branches:
            for branch, lower_alternative in zip(branches, alternatives, strict=True):
                with branch:
                    results.append(lower_alternative())
                    blocks.append(builder.block)

        def merge(then: Any, otherwise: Any) -> Any:
            if isinstance(then, tuple):
                return tuple(map(merge, then, otherwise))
            phi = builder.phi(as_value(then).type)
            phi.incomings = list(zip(map(as_value, (then, otherwise)), blocks, strict=True))
            return phi

        return merge(*results)


def _is_pointer(parameter: ast.arg) -> bool:
    return isinstance(parameter.annotation, ast.Name) and parameter.annotation.id == "Pointer"
