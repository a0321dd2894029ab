"""The shape of a blocked kernel: the roles of its axes, its vectors, its register tile and its blocks."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property

from commutant_compiler.ir.algebra import get_factors, mul, substitute
from commutant_compiler.ir.functions import TIE_TESTS
from commutant_compiler.ir.kernels import Kernel, Store
from commutant_compiler.ir.nodes import Call, Const, DimKind, Expr, Index, Load, Mul, Sum
from commutant_compiler.schedule.cpu.registers import Registers

# The packed operands that every row of a block reads. They should stay in the L2 cache.
PANEL_VECTORS = 8192
DEPTH = 64
TILE_SIDES = (6, 4, 2, 1)


@dataclass(frozen=True)
class InnerLoopNode:
    """A node of the innermost loop's computation, above the packed operands."""

    expr: Expr
    arguments: tuple[InnerLoopNode | Expr, ...]


class Blocks:
    """The innermost loop runs along `depth`, for a tile of rows and columns. Other axes are plain loops."""

    def __init__(self, kernel: Kernel, registers: Registers) -> None:
        self.kernel, self._registers = kernel, registers
        self._nodes = [node for store in kernel.stores for node in (store.target, *store.value.walk())]
        indices = {index.dim.kind: index for node in self._nodes for index in node.free}
        self.head, self.lane = indices.get(DimKind.STACK), Index("lane", indices[DimKind.CHANNEL].dim)

        axes, targets = kernel.domain[1:], [store.target for store in kernel.stores]
        self.depth = max(axes, key=lambda axis: sum(axis not in target.free for target in targets))
        others = [axis for axis in axes if axis != self.depth]
        loads = [node for node in self._nodes if isinstance(node, Load)]
        tiled = sorted(others, key=lambda axis: sum(axis not in load.free for load in loads))[-2:]
        self.row, self.column, *_ = *(axis for axis in others if axis in tiled), None
        self.outer = (kernel.domain[0], *(axis for axis in others if axis not in tiled))
        self._inner = frozenset((*tiled, self.depth))

        self.scales = {store.target: self._get_deferred_scale(store) for store in kernel.stores}
        self.steps = [
            (store.target, self._build_node(self._remove_scale(store), exact=store.largest))
            for store in kernel.stores
        ]

    def axes(self, expr: Expr) -> frozenset[Index]:
        return expr.free & self._inner

    def on_lanes(self, expr: Expr) -> Expr:
        """The expression with its channel under the one name that all vectors use."""
        renaming = {index: self.lane if index.dim.kind == DimKind.CHANNEL else index for index in expr.free}
        return substitute(expr, {**{index: index for index in self.kernel.domain}, **renaming})

    def _get_deferred_scale(self, store: Store) -> Expr:
        """The factors of a kernel's only sum that can be deferred until the store."""
        is_single_sum = len(self.kernel.stores) == 1 and not store.largest
        return mul(*(f for f in get_factors(store.value) if is_single_sum and f.free <= store.target.free))

    def _remove_scale(self, store: Store) -> Expr:
        deferred = get_factors(self.scales[store.target])
        return mul(*(factor for factor in get_factors(store.value) if factor not in deferred))

    def _build_node(self, expr: Expr, exact: bool) -> InnerLoopNode | Expr:
        """A subexpression that lacks an axis is an operand. If `exact`, no product is reassociated."""
        if isinstance(expr, Load) or self.axes(expr) != self._inner:
            return self.on_lanes(expr)
        children = list(expr.children)
        if isinstance(expr, Mul) and not exact:
            groups: dict[object, list[Expr]] = {}
            for number, factor in enumerate(children):
                groups.setdefault(
                    number if self.axes(factor) == self._inner else self.axes(factor), []
                ).append(factor)
            children = [mul(*group) for group in groups.values()]
        exact |= isinstance(expr, Call) and expr.function in TIE_TESTS
        return InnerLoopNode(expr, tuple(self._build_node(child, exact) for child in children))

    @cached_property
    def operands(self) -> tuple[Expr, ...]:
        found, queue = [], [step for _, step in self.steps]
        while queue:
            step = queue.pop(0)
            if isinstance(step, InnerLoopNode):
                queue += step.arguments
            elif not isinstance(step, Const):
                found.append(step)
        return tuple(dict.fromkeys(found))

    @cached_property
    def _is_expensive(self) -> bool:
        return any(isinstance(node, Sum) for node in self._nodes) or len(self.kernel.stores) > 1

    @cached_property
    def group(self) -> int:
        """The consecutive channels in a vector."""
        channels = self.lane.dim.extent({})
        return channels if self.head or self._is_expensive else min(channels, self._registers.lanes)

    @cached_property
    def heads(self) -> int:
        """The heads in a vector. A long dependency chain uses two registers, to hide its latency."""
        capacity = max(self._registers.lanes * (1 + self._is_expensive) // self.group, 1)
        total = self.head.dim.extent({}) if self.head else 1
        return max(count for count in range(1, capacity + 1) if total % count == 0)

    @property
    def width(self) -> int:
        return self.group * self.heads

    @property
    def panels(self) -> int:
        if self.head:
            return self.head.dim.extent({}) // self.heads
        return -(-self.lane.dim.extent({}) // self.group)

    @property
    def _registers_per_vector(self) -> int:
        return -(-self.width // self._registers.lanes)

    @cached_property
    def tile(self) -> tuple[int, int]:
        """The most rows and columns that fit the registers. An edge repeats the last, so none is summed."""

        def list_tile_sides(axis: Index | None) -> tuple[int, ...]:
            kept = all(axis in target.free for target in self.scales)
            return TILE_SIDES if kept and len(self.kernel.stores) == 1 else (1,)

        def count_registers(rows: int, columns: int) -> int:
            held = [axes for axes in map(self.axes, (*self.operands, *self.scales)) if self.row in axes]
            loaded = [axes for axes in map(self.axes, self.operands) if self.row not in axes]
            count = sum(
                1 if self.depth in axes else rows * (columns if self.column in axes else 1) for axes in held
            )
            return (count + columns * len(loaded) + 2) * self._registers_per_vector

        tiles = itertools.product(list_tile_sides(self.row), list_tile_sides(self.column))
        fitting = [tile for tile in tiles if count_registers(*tile) <= self._registers.count]
        return max(fitting, key=lambda tile: (tile[0] * tile[1], -sum(tile), tile[0]), default=(1, 1))

    @cached_property
    def block(self) -> tuple[int, int]:
        """The columns and the depth of a block."""
        shared = sum(self.row not in self.axes(expr) for expr in (*self.operands, *self.scales))
        capacity = PANEL_VECTORS // max(shared, 1) // self._registers_per_vector
        return max(capacity // DEPTH // self.tile[1], 1) * self.tile[1] if self.column else 1, DEPTH
