"""The function that runs a blocked kernel.

As in a fast matrix product, the operands of a block are packed into scratch memory, where no stride is a
power of two, and a tile of results stays in registers. But a vector runs along the channels, and the
innermost loop may compute anything.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from commutant_compiler.codegen.numba.arguments import ArgumentBuffer
from commutant_compiler.codegen.numba.loop_nest import BODY_SIGNATURE, emit_function
from commutant_compiler.codegen.numba.tile_kernel import KernelSource
from commutant_compiler.codegen.numba.vector_loops import VectorLoopEmitter
from commutant_compiler.codegen.text import Source, join_with_commas
from commutant_compiler.ir.algebra import ONE
from commutant_compiler.ir.kernels import Kernel
from commutant_compiler.ir.nodes import Add, Call, Const, Expr, Index, Load, Sum
from commutant_compiler.schedule.cpu.register_blocks import Blocks, InnerLoopNode
from commutant_compiler.schedule.cpu.registers import Registers

COUNTERS = ("row", "column", "depth")  # within a tile, and within a block
# Sums over the rows are written out after this many tiles of rows.
BLOCK_ROW_TILES = 256
# Each write adds a whole block of terms, so a sum needs compensation only above this many terms.
MAX_UNCOMPENSATED_TERMS = 2048


def emit_blocked_kernel(kernel: Kernel, registers: Registers) -> KernelSource:
    return _Printer(Blocks(kernel, registers)).emit()


@dataclass(frozen=True)
class _Buffer:
    """Scratch space for an operand or for sums, with a vector for each point of its axes in a block."""

    name: str
    axes: frozenset[Index]


class _Printer:
    def __init__(self, blocks: Blocks) -> None:
        self.blocks, self.frame, self.source = blocks, ArgumentBuffer(), Source(1)
        self.emitter = VectorLoopEmitter(blocks.kernel, self.frame, self.source)
        self.scratch = 0
        self.packed = {expr: self._allocate_buffer("packed", expr) for expr in blocks.operands}
        self.sums = {target: self._allocate_buffer("sums", target) for target in blocks.scales}
        self.largest, self.accumulates = blocks.kernel.stores[0].largest, blocks.kernel.stores[0].accumulate

    def _allocate_buffer(self, name: str, expr: Expr) -> _Buffer:
        blocks = self.blocks
        buffer = _Buffer(self.source.name(name), blocks.axes(expr))
        address = f"advance({self.frame.declare_parameter('scratch')}, {self.scratch}, REAL)"
        self.frame.declare(buffer.name, f"({address}, {blocks.width}, {blocks.group})")
        columns = blocks.tile[1] if blocks.row in buffer.axes else blocks.block[0]
        lengths = {blocks.row: blocks.tile[0], blocks.column: columns, blocks.depth: blocks.block[1] + 1}
        elements = blocks.width
        for axis in buffer.axes:
            elements *= lengths[axis]
        self.scratch += -(-elements // 16) * 16
        return buffer

    def _format_address(
        self, buffer: _Buffer, row: object, column: object, depth: object, head: object = 0
    ) -> str:
        """An address in `buffer`, in the order tile, depth, row, column."""
        blocks, (rows, columns) = self.blocks, self.blocks.tile
        position = "tile" if self._get_fill_level(buffer) == 0 and blocks.column in buffer.axes else ""
        digits = (
            (blocks.depth, depth, "(depths + 1)"),
            (blocks.row, row, rows),
            (blocks.column, column, columns),
        )
        for axis, digit, radix in digits:
            if axis in buffer.axes:
                position = f"({position}) * {radix} + {digit}" if position else str(digit)
        return f"{buffer.name}, ({position or 0}, {head})"

    def _get_fill_level(self, buffer: _Buffer) -> int:
        """How often it is filled: 0 for each block, 1 for each row of tiles, 2 for each tile."""
        return (self.blocks.row in buffer.axes) * (1 + (self.blocks.column in buffer.axes))

    def emit(self) -> KernelSource:
        blocks, source = self.blocks, self.source
        source.line("first, last, part, parts = read_run(runs, 0, 4)")
        source.comment("Threads divide the channel panels as far as they split evenly, and then the rows.")
        source.line(f"teams = gcd(parts, {blocks.panels})\nmember, members = part // teams, parts // teams")
        with ExitStack() as loops:
            loops.enter_context(source.block(f"for {blocks.outer[0].name} in range(first, last)"))
            loops.enter_context(self.emitter.loops(blocks.outer[1:]))
            row_end, column_end, depth_end = (
                self.frame.length(axis) if axis else "1" for axis in (blocks.row, blocks.column, blocks.depth)
            )
            source.line(f"row_end, column_end, depth_end = {row_end}, {column_end}, {depth_end}")
            source.line(f"row_tiles = (row_end + {blocks.tile[0] - 1}) // {blocks.tile[0]}")
            for header in (
                f"for panel in range(part % teams, {blocks.panels}, teams)",
                f"for column_start in range(0, column_end, {blocks.block[0]})",
                f"for depth_start in range(0, max(depth_end, 1), {blocks.block[1]})",
            ):
                loops.enter_context(source.block(header))
            source.line(f"columns = min(column_end - column_start, {blocks.block[0]})")
            source.line(f"tiles = (columns + {blocks.tile[1] - 1}) // {blocks.tile[1]}")
            source.line(f"depths = min(depth_end - depth_start, {blocks.block[1]})")
            source.line("first_tile = row_tiles * member // members")
            source.line("last_tile = row_tiles * (member + 1) // members")
            row_tiles = "first_tile, last_tile"
            if any(blocks.row not in buffer.axes for buffer in self.sums.values()):
                loops.enter_context(source.block(f"for row_block in range({row_tiles}, {BLOCK_ROW_TILES})"))
                row_tiles = f"row_block, min(row_block + {BLOCK_ROW_TILES}, last_tile)"
            loops.enter_context(self._emit_fill_level(0))
            loops.enter_context(source.block(f"for row_tile in range({row_tiles})"))
            source.line(f"row_start = row_tile * {blocks.tile[0]}")
            loops.enter_context(self._emit_fill_level(1))
            loops.enter_context(source.block("for tile in range(tiles)"))
            loops.enter_context(self._emit_fill_level(2))
            self._emit_tile()
        text = emit_function(BODY_SIGNATURE, self.frame, source)
        return KernelSource(text, tuple(self.frame.fields), 1, self.scratch)

    @contextmanager
    def _emit_fill_level(self, level: int) -> Iterator[None]:
        """Pack the operands of this level and, after the loops within, write out its sums."""
        for expr, buffer in self.packed.items():
            if self._get_fill_level(buffer) == level:
                for width in self._iter_group_widths(buffer, expr, padded=True):
                    value = self.emitter.vector(expr, self.blocks.lane, width)
                    self.source.line(f"store({self._format_address(buffer, *COUNTERS, 'group')}, {value})")
        along_depth = {t: buffer for t, buffer in self.sums.items() if self.blocks.depth in buffer.axes}
        for target, buffer in along_depth.items():
            if self._get_fill_level(buffer) == level:
                with self._emit_loops(buffer, target, padded=True):
                    self.source.line(
                        f"store({self._format_address(buffer, *COUNTERS)}, {self._format_splat(0.0)})"
                    )
        yield
        for target, buffer in self.sums.items():
            if level == (self._get_fill_level(buffer) if target in along_depth else 2):
                self._emit_store(target, buffer, within_tile=level == 2)

    @contextmanager
    def _emit_loops(
        self, buffer: _Buffer, expr: Expr, padded: bool, within_tile: bool = False
    ) -> Iterator[None]:
        """Over the buffer's points, in the order of the tensor. `padded` fills a tile with its last point."""
        blocks, source = self.blocks, self.source
        order = (s for node in expr.walk() if isinstance(node, Load) for s in node.subscripts)
        with ExitStack() as loops:
            for axis in dict.fromkeys(s for s in order if isinstance(s, Index) and s in buffer.axes):
                if axis == blocks.depth:
                    loops.enter_context(source.block("for depth in range(depths)"))
                    source.line(f"{axis.name} = depth_start + depth")
                    continue
                if axis == blocks.row:
                    counter, start, end, side = "row", "row_start", "row_end", blocks.tile[0]
                else:
                    counter, side = "column", blocks.tile[1]
                    start, end = f"column_start + tile * {side}", "column_end"
                    if self._get_fill_level(buffer) == 0 and not within_tile:
                        loops.enter_context(source.block("for tile in range(tiles)"))
                count = side if padded else f"min({side}, {end} - ({start}))"
                loops.enter_context(source.block(f"for {counter} in range({count})"))
                source.line(f"{axis.name} = min({start} + {counter}, {end} - 1)")
            yield

    def _iter_group_widths(
        self, buffer: _Buffer, expr: Expr, padded: bool, within_tile: bool = False
    ) -> Iterator[int]:
        """Over the points and the groups of each vector. It yields each width that a group can have."""
        blocks, source = self.blocks, self.source
        with (
            self._emit_loops(buffer, expr, padded, within_tile),
            source.block(f"for group in range({blocks.heads})"),
        ):
            if blocks.head:
                source.line(f"{blocks.head.name} = panel * {blocks.heads} + group")
            source.line(f"lane = {'0' if blocks.head else f'panel * {blocks.group}'}")
            if rest := blocks.lane.dim.extent({}) % blocks.group:
                with source.block(f"if panel == {blocks.panels - 1}"):
                    yield rest
                with source.block("else"):
                    yield blocks.group
            else:
                yield blocks.group

    def _emit_store(self, target: Load, buffer: _Buffer, within_tile: bool) -> None:
        source, lane = self.source, self.blocks.lane
        lane_target, scale = self.blocks.on_lanes(target), self.blocks.on_lanes(self.blocks.scales[target])
        assert isinstance(lane_target, Load)
        for group in self._iter_group_widths(buffer, target, padded=False, within_tile=within_tile):
            width, address = (
                group if lane in lane_target.free else 1,
                self.emitter.format_address(lane_target),
            )
            value = source.assign(f"load({self._format_address(buffer, *COUNTERS, 'group')}, {width})")
            if scale != ONE:
                value = source.assign(f"{value} * {self.emitter.vector(scale, lane, width)}")
            if self.accumulates:
                self.emitter.accumulate(lane_target, value, MAX_UNCOMPENSATED_TERMS)
                continue
            with source.block("if depth_start"):
                if self.largest:
                    source.line(f"store({address}, maximum(load({address}, {width}), {value}))")
                else:
                    self.emitter.accumulate(lane_target, value, MAX_UNCOMPENSATED_TERMS)
            with source.block("else"):
                source.line(f"store({address}, {value})")

    def _format_splat(self, number: object) -> str:
        return f"splat({number}, REAL, {self.blocks.width})"

    def _emit_tile(self) -> None:
        blocks, source = self.blocks, self.source
        points = [(row, column) for row in range(blocks.tile[0]) for column in range(blocks.tile[1])]
        variables: dict[str, str] = {}

        def assign_once(code: str) -> str:
            if code not in variables:
                variables[code] = source.assign(code)
            return variables[code]

        def list_addresses(buffers: Iterable[_Buffer]) -> list[str]:
            fixed = [buffer for buffer in buffers if blocks.depth not in buffer.axes]
            return [self._format_address(buffer, *point, 0) for buffer in fixed for point in points]

        def emit_value(step: InnerLoopNode | Expr, point: tuple[int, int]) -> str:
            if isinstance(step, Const):
                return assign_once(self._format_splat(step.value))
            if not isinstance(step, InnerLoopNode):
                return assign_once(
                    f"load({self._format_address(self.packed[step], *point, 'depth')}, {blocks.width})"
                )
            arguments = [emit_value(argument, point) for argument in step.arguments]
            if isinstance(step.expr, Call):
                return assign_once(f"{step.expr.function}({join_with_commas(arguments)})")
            if isinstance(step.expr, Sum):
                return assign_once(f"sum_groups({arguments[0]}, {blocks.group})")
            return assign_once((" + " if isinstance(step.expr, Add) else " * ").join(arguments))

        for address in list_addresses(self.packed.values()):
            assign_once(f"load({address}, {blocks.width})")
        start = self._format_splat("-inf if depths else 0.0" if self.largest else 0.0)
        accumulators = {
            address: source.assign(start, "total") for address in list_addresses(self.sums.values())
        }
        with source.block("for depth in range(depths)"):
            along_depth: dict[str, list[str]] = {}
            for point in points:
                for target, step in blocks.steps:
                    address, term = (
                        self._format_address(self.sums[target], *point, "depth"),
                        emit_value(step, point),
                    )
                    if address not in accumulators:
                        along_depth.setdefault(address, []).append(term)
                    elif self.largest:
                        source.line(f"{accumulators[address]} = maximum({accumulators[address]}, {term})")
                    else:
                        source.line(f"{accumulators[address]} += {term}")
            for address, terms in along_depth.items():
                source.line(f"increase({address}, {' + '.join(terms)})")
        for address, total in accumulators.items():
            source.line(f"store({address}, {total})")
