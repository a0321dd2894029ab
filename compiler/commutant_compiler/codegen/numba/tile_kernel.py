"""The function that computes a kernel's stores on one row tile."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from commutant_compiler.codegen.numba.arguments import ArgumentBuffer, Field, LaunchParameter
from commutant_compiler.codegen.numba.loop_nest import BODY_SIGNATURE, emit_function
from commutant_compiler.codegen.numba.matmuls import Matmul, MatmulMatcher, TableMatmuls
from commutant_compiler.codegen.numba.vector_loops import ROW, VectorLoopEmitter, is_contiguous_along
from commutant_compiler.codegen.text import Source, format_tuple, join_with_commas
from commutant_compiler.ir.algebra import (
    ZERO,
    add,
    create_fresh_indices,
    get_terms,
    map_children,
    rename_subscripts,
    substitute,
)
from commutant_compiler.ir.kernels import Kernel, Store
from commutant_compiler.ir.nodes import Add, DimKind, Expr, Index, Load, Max, Sum, Tensor
from commutant_compiler.schedule.table_loops import match_table_loop

# A row tile's scratch memory should stay in the L1 cache, and hold whole register tiles.
SCRATCH_ELEMENTS = 8192
ROW_MULTIPLE = 24
MAX_ROWS = 480
MAX_SCRATCH_ELEMENTS = 1 << 18
# Up to this many channels a product is memory-bound, unless each short row tile prefetches the next.
STREAMED_CHANNELS = 64
STREAMED_ROWS = 48
# A product that sums over the rows adds to a pending buffer, which is carried after this many row tiles.
BLOCK_TILES = 32
MAX_UNCOMPENSATED_ROWS = BLOCK_TILES * ROW_MULTIPLE


@dataclass(frozen=True)
class KernelSource:
    text: str
    fields: tuple[Field, ...]
    capacity: int  # rows in a row tile
    scratch: int  # elements


def emit_tile_kernel(kernel: Kernel) -> KernelSource:
    return _TileKernelEmitter(kernel).emit()


class _TileKernelEmitter:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.frame, self.source = kernel, ArgumentBuffer(), Source(1)
        self.emitter = VectorLoopEmitter(kernel, self.frame, self.source)
        self.emitter.prefetch_distance = STREAMED_ROWS if _only_mixes_channels(kernel) else 0
        self.domain = frozenset(kernel.domain)
        self.buffers: list[Tensor] = []
        self.row_sums: list[Load] = []  # the targets of products that sum over the rows
        self.packed: ChainMap[tuple[Expr, tuple[Index, ...]], Tensor] = ChainMap()

    def emit(self) -> KernelSource:
        groups: dict[tuple[Index, ...], list[Store]] = {}
        for store in self.kernel.stores:
            keys = {
                key for node in store.value.walk() if (loop := match_table_loop(node)) for key in loop.keys
            }
            key_indices = tuple(
                s for s in store.target.subscripts if isinstance(s, Index) and s in keys - self.domain
            )
            groups.setdefault(key_indices, []).append(store)
        for key_indices, stores in groups.items():
            with self.emitter.loops(key_indices):
                self.packed = ChainMap()
                self._emit_stores(stores, frozenset(key_indices))
        self._carry_row_sums()

        widths = [math.prod(dim.size or 1 for dim in buffer.dims) for buffer in self.buffers]
        capacity = _compute_capacity(sum(widths)) if self.domain else 1
        capacity = min(capacity, self.emitter.prefetch_distance or capacity)
        offset = 0
        for buffer, width in zip(self.buffers, widths, strict=True):
            address = f"advance({self.frame.declare_parameter('scratch')}, {offset}, REAL)"
            self.frame.declare(buffer.name, format_tuple([address, *self._format_strides(buffer)]))
            offset += -(-capacity * width // 16) * 16
        text = emit_function(BODY_SIGNATURE, self.frame, self.source)
        return KernelSource(text, tuple(self.frame.fields), capacity, offset)

    def _carry_row_sums(self) -> None:
        if not self.row_sums:
            return
        tile_count = f"frame[{self.frame.position(LaunchParameter('strip_count'))}]"
        self.source.line(f"{tile_count} += 1")
        with self.source.block(f"if {tile_count} % {BLOCK_TILES} == 0"):
            for tensor, target in {target.tensor: target for target in self.row_sums}.items():
                pending = self.frame.declare_pending_view(target, self.kernel.domain, MAX_UNCOMPENSATED_ROWS)
                view, length = self.frame.view(tensor, written=True), math.prod(tensor.shape({}))
                self.source.line(f"carry_all({view}, {pending}, {length})")

    def _emit_stores(self, stores: Sequence[Store], bound: frozenset[Index]) -> None:
        matmuls: list[tuple[Load, bool, Sequence[Matmul | TableMatmuls]]] = []
        results: dict[Expr, Load] = {}

        def extract_products(expr: Expr, matcher: MatmulMatcher) -> Expr:
            """The expression with its matrix products read from scratch memory."""
            if isinstance(expr, Max):
                return expr
            if not isinstance(expr, Sum | Add):
                return map_children(expr, lambda child: extract_products(child, matcher))
            products = add(
                *(term for term in get_terms(expr) if isinstance(term, Sum) and matcher.products(term))
            )
            rest = [term for term in get_terms(expr) if term not in get_terms(products)]
            if products != ZERO and products not in results:
                results[products] = self._allocate_buffer(
                    "product", _sort_scratch_indices(matcher.indices(products), matcher.column)
                )
                matmuls.append((results[products], False, matcher.products(products)))
            kept = (term if isinstance(term, Sum) else extract_products(term, matcher) for term in rest)
            return add(results.get(products, ZERO), *kept)

        remaining_stores = []
        for store in stores:
            column = (0, *store.target.subscripts)[-1]
            if isinstance(column, Index) and column.dim.kind == DimKind.CHANNEL:
                matcher = MatmulMatcher(self.domain, bound, column, sums_rows=False)
                sums_rows = store.accumulate and store.target.free.isdisjoint(self.domain)
                if sums_rows and (products := replace(matcher, sums_rows=True).products(store.value)):
                    matmuls.append((store.target, True, products))
                    self.row_sums.append(store.target)
                    continue
                store = replace(store, value=extract_products(store.value, matcher))
            remaining_stores.append(store)
        self._emit_products(matmuls, bound)
        self.emitter.emit_stores(remaining_stores, bound)

    def _emit_products(
        self, matmuls: Sequence[tuple[Load, bool, Sequence[Matmul | TableMatmuls]]], bound: frozenset[Index]
    ) -> None:
        """Pack all the operands in one loop, then write each entry's products, or add them, to its result."""
        packs: list[Store] = []
        operands: dict[Matmul, tuple[Load, Load]] = {}
        for result, adds, products in matmuls:
            column = result.subscripts[-1]
            assert isinstance(column, Index)
            if not adds and isinstance(products[0], TableMatmuls):
                packs.append(Store(result, ZERO))
            for matmul in (product for product in products if isinstance(product, Matmul)):
                left = self._pack_operand(matmul.left, None, bound, packs)
                operands[matmul] = left, self._pack_operand(matmul.right, column, bound, packs)
        self.emitter.emit_stores(packs, bound)
        for result, adds, products in matmuls:
            for number, product in enumerate(products):
                if isinstance(product, Matmul):
                    self._emit_matmul(result, product, *operands[product], adds or number > 0, bound)
                    continue
                with self.emitter.table_rows(product.loop):
                    self.packed = self.packed.new_child()
                    self._emit_products([(result, True, product.products)], bound | set(product.loop.values))
                    self.packed = self.packed.parents

    def _pack_operand(
        self, expr: Expr, column: Index | None, bound: frozenset[Index], packs: list[Store]
    ) -> Load:
        """Weights are read in place. Anything else is computed into scratch memory, once."""
        if (
            isinstance(expr, Load)
            and expr.free.isdisjoint(self.domain)
            and (not column or is_contiguous_along(expr, column))
        ):
            return expr
        local_indices = _sort_scratch_indices(expr.free - self.domain - bound, column)
        renaming = create_fresh_indices(local_indices, {index.name for index in self.domain | bound}, {})
        named = tuple(
            index for index in rename_subscripts(local_indices, renaming) if isinstance(index, Index)
        )
        value = substitute(expr, {**{index: index for index in self.domain | bound}, **renaming})
        rows = (ROW,) if self.domain else ()
        if (value, named) not in self.packed:
            packs.append(Store(self._allocate_buffer("packed", (*rows, *named)), value))
            self.packed[value, named] = packs[-1].target.tensor
        return self.packed[value, named][
            (*(rows if expr.free & self.domain else (0,) * len(rows)), *local_indices)
        ]

    def _allocate_buffer(self, name: str, indices: tuple[Index, ...]) -> Load:
        tensor = Tensor(self.source.name(name), tuple(index.dim for index in indices))
        self.buffers.append(tensor)
        self.emitter.scratch.add(tensor)
        return tensor[indices]

    def _format_strides(self, tensor: Tensor) -> list[str]:
        if tensor not in self.buffers:
            return self.frame.strides(tensor)
        return [
            str(math.prod(dim.extent({}) for dim in tensor.dims[position + 1 :]))
            for position in range(len(tensor.dims))
        ]

    def _emit_matmul(
        self, result: Load, product: Matmul, left: Load, right: Load, adds: bool, bound: frozenset[Index]
    ) -> None:
        column = result.subscripts[-1]
        assert isinstance(column, Index)
        sides = (product.height, product.depth, column)

        def format_matrix(load: Load, *along: Index) -> str:
            strides = list(zip(load.subscripts, self._format_strides(load.tensor), strict=True))
            steps = (
                " + ".join(stride for subscript, stride in strides if subscript == index) for index in along
            )
            if load in self.row_sums:
                address = self.emitter.format_pending_address(load, MAX_UNCOMPENSATED_ROWS, sides)
                return join_with_commas([f"at({address})", *steps])
            return join_with_commas([f"at({self.emitter.format_address(load, sides)})", *steps])

        outer = [s for s in result.subscripts if isinstance(s, Index) and s not in bound and s not in sides]
        summed = [index for index in product.summed if index not in sides]
        accumulate = (
            "True" if adds else f"{' + '.join(index.name for index in summed)} > 0" if summed else "False"
        )
        with self.emitter.loops([*outer, *summed]):
            matrices = [
                format_matrix(result, sides[0]),
                format_matrix(left, *sides[:2]),
                format_matrix(right, sides[1]),
            ]
            self.source.line(
                f"matmul({join_with_commas([*matrices, *(i.dim.size or 'rows' for i in sides), accumulate])})"
            )


def _only_mixes_channels(kernel: Kernel) -> bool:
    """Whether it is a narrow dense layer at every point of a tensor of two or more axes."""
    nodes = [node for store in kernel.stores for node in (store.target, *store.value.walk())]
    rows = [node for node in nodes if isinstance(node, Load) and not node.free.isdisjoint(kernel.domain)]
    return (
        len(kernel.domain) > 2
        and any(isinstance(node, Load) and len(node.free - set(kernel.domain)) > 1 for node in nodes)
        and all(load.subscripts[:-1] == kernel.domain for load in rows)
        and all((load.tensor.dims[-1].size or math.inf) <= STREAMED_CHANNELS for load in rows)
    )


def _sort_scratch_indices(indices: Iterable[Index], column: Index | None) -> tuple[Index, ...]:
    return tuple(sorted(indices, key=lambda index: (index == column, index.dim.kind.rank, index.name)))


def _compute_capacity(row_width: int) -> int:
    if row_width * ROW_MULTIPLE > MAX_SCRATCH_ELEMENTS:
        return max(1, MAX_SCRATCH_ELEMENTS // row_width)
    fitting = SCRATCH_ELEMENTS // max(row_width, 1) // ROW_MULTIPLE * ROW_MULTIPLE
    return min(max(fitting, ROW_MULTIPLE), MAX_ROWS)
