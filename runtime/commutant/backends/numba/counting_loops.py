"""The loops of `ranks`. This module is loaded from the kernel cache, which keeps its machine code.

Columns are numbered across the batch. A call takes the columns, or the rows, from `first` to `last`.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic as _intrinsic

from commutant.backends.machine_code import compile_function

Array = np.ndarray
# Numba's stubs describe these as they are outside compiled code.
int64: Any = numba.int64
uint64: Any = numba.uint64
intrinsic: Any = _intrinsic
njit: Any = numba.njit
# Nothing here allocates, so arrays need no reference counts, which would take most of the time.
compiled = partial(compile_function, nogil=True, error_model="numpy", _nrt=False)
inlined = njit(forceinline=True, error_model="numpy", _nrt=False, no_cpython_wrapper=True)

ORDER, BELOW, EQUAL, ABOVE = range(4)
POSITION, START, STOP = range(3)
MAGNITUDE, INFINITY = 2**63 - 1, 0x7FF << 52  # of a float64's bits
PREFETCH_ROWS, CACHE_LINE = 16, 64  # rows to fetch ahead; bytes
ROWS_PER_BLOCK = 128
FAN_BITS = 5
FAN = 1 << FAN_BITS


@intrinsic
def count_set_bits(_: Any, word: Any) -> Any:
    return int64(word), lambda context, builder, signature, values: builder.ctpop(values[0])


@intrinsic
def prefetch_line(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        flag = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(values[0], cgutils.voidptr_t), flag(0), flag(3), flag(1)])

    return numba.void(int64), generate


@intrinsic
def add_after(_: Any, address: Any, child: Any, change: Any) -> Any:
    """Add to those of a node's int32 counts that come after a child's, as one vector."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = ir.VectorType(ir.IntType(32), FAN)
        zero, node = vector([0] * FAN), builder.inttoptr(values[0], vector.as_pointer())
        firsts = (builder.trunc(value, vector.element) for value in values[1:])
        child, change = (
            builder.shuffle_vector(builder.insert_element(zero, first, vector.element(0)), zero, zero)
            for first in firsts
        )
        added = builder.select(builder.icmp_signed(">", vector(list(range(FAN))), child), change, zero)
        builder.store(builder.add(builder.load(node, align=4), added), node, align=4)

    return numba.void(int64, int64, int64), generate


@inlined
def prefetch_array(entries: Array) -> None:
    """Prefetch a small contiguous array."""
    for offset in range(0, entries.nbytes, CACHE_LINE):
        prefetch_line(int64(entries.ctypes.data) + offset)


@inlined
def get_bit_length(number: Any) -> int:
    bits, rest = 0, uint64(number)
    while rest:
        bits, rest = bits + 1, rest >> uint64(1)
    return bits


@compiled
def pack_keys(
    values: Array,
    present: Array,
    sets: Array,
    block_shift: int,
    is_float: bool,
    keys: Array,
    is_truncated: Array,
) -> None:
    """Keys that sort by set, absence, value and row. `is_truncated` flags the columns that lost low bits.

    Bit `block_shift` of a key is set for a missing value, and the bits above it hold the set.
    `values` are integers or, with `is_float`, float bits, and become integers in the same order.
    """
    rows = values.shape[1]
    row_bits = get_bit_length(rows)
    for column in range(len(values)):
        local, is_present = values[column], present[column]
        if is_float:
            for row in range(rows):
                magnitude = local[row] & MAGNITUDE
                is_present[row] &= magnitude <= INFINITY
                local[row] = -magnitude if local[row] < 0 else magnitude
        minimum, maximum, used = MAGNITUDE, -MAGNITUDE - 1, 0
        for row in range(rows):
            minimum = min(minimum, local[row] if is_present[row] else MAGNITUDE)
            maximum = max(maximum, local[row] if is_present[row] else -MAGNITUDE - 1)
            used |= local[row] if is_present[row] else 0
        zeros = max(get_bit_length(used & -used) - 1, 0)
        shift = max(get_bit_length(uint64(maximum) - uint64(minimum)) - (block_shift - row_bits), zeros)
        is_truncated[column] = shift > zeros
        for row in range(rows):
            # Two shifts, as one by all 64 bits is undefined.
            code = (uint64(local[row]) - uint64(minimum)) >> uint64(shift // 2) >> uint64(shift - shift // 2)
            key = code << uint64(row_bits) if is_present[row] else uint64(1) << uint64(block_shift)
            keys[column, row] = key | uint64(row)
        for row in range(len(sets)):
            keys[column, row] |= uint64(sets[row]) << uint64(block_shift) << uint64(1)


@inlined
def sift_down(keys: Array, values: Array, mask: Any, index: int, length: int) -> None:
    while 2 * index + 1 < length:
        child = 2 * index + 1
        if child + 1 < length and precedes(keys[child], keys[child + 1], values, mask):
            child += 1
        if not precedes(keys[index], keys[child], values, mask):
            break
        keys[index], keys[child] = keys[child], keys[index]
        index = child


@inlined
def precedes(left: Any, right: Any, values: Array, mask: Any) -> bool:
    a, b = values[left & mask], values[right & mask]
    return a < b or (a == b and left < right)


@compiled
def sort_run(keys: Array, values: Array, mask: Any) -> None:
    """Heapsort keys that agree in all the bits of their values that they hold."""
    for index in range(1, len(keys)):
        if precedes(keys[index], keys[index - 1], values, mask):
            break
    else:
        return
    for step in range(len(keys) + len(keys) // 2 - 1, 0, -1):
        if step < len(keys):
            keys[0], keys[step] = keys[step], keys[0]
        sift_down(keys, values, mask, max(step - len(keys), 0), min(step, len(keys)))


@compiled
def unpack_keys(
    keys: Array, values: Array, block_shift: int, is_truncated: Array, first: int, codes: Array
) -> None:
    """Write the codes of the columns from `first` on, from their sorted keys."""
    rows, columns = codes.shape[1], codes.shape[2]
    row_bits = uint64(get_bit_length(rows))
    mask, blocks = (uint64(1) << row_bits) - uint64(1), uint64(block_shift)
    for number in range(len(keys)):
        local, full_values = keys[number], values[number]
        element, column = divmod(first + number, columns)
        start = block_start = block_stop = run_stop = 0
        while start < rows:
            if start == block_stop:
                block_start = start
                while block_stop < rows and (local[block_stop] ^ local[start]) >> blocks == 0:
                    block_stop += 1
            counted = 1 - int64(local[start] >> blocks) % 2
            if start == run_stop:
                while run_stop < rows and (local[run_stop] ^ local[start]) >> row_bits == 0:
                    run_stop += 1
                if is_truncated[number] and counted and run_stop > start + 1:
                    sort_run(local[start:run_stop], full_values, mask)
            stop = run_stop
            if is_truncated[number] and counted:
                stop = start + 1
                while stop < run_stop and full_values[local[stop] & mask] == full_values[local[start] & mask]:
                    stop += 1
            for position in range(start, stop):
                prefetch_array(codes[element, local[min(position + PREFETCH_ROWS, rows - 1)] & mask, column])
                row = local[position] & mask
                codes[element, position, column, ORDER] = row
                codes[element, row, column, BELOW] = counted * (start - block_start)
                codes[element, row, column, EQUAL] = counted * (stop - start)
                codes[element, row, column, ABOVE] = counted * (block_stop - stop)
            start = stop


@compiled
def compute_fractions(
    codes: Array, categorical: Array, spans: Array, first: int, last: int, y: Array
) -> None:
    """It takes a range of rows, in blocks that stay in the cache while each span is written."""
    for element in range(len(codes)):
        for block in range(first, last, ROWS_PER_BLOCK):
            local, output = codes[element, block : min(block + ROWS_PER_BLOCK, last)], y[element, block:]
            for column in range(uint64(codes.shape[2])):
                ordered = not categorical[element, column]
                for index in range(uint64(len(spans))):
                    start, stop = spans[index, 0], spans[index, 1]
                    low, tied, high = (
                        ordered and start <= BELOW,
                        start <= EQUAL < stop,
                        ordered and stop > ABOVE,
                    )
                    for row in range(uint64(len(local))):
                        below, equal, above = (
                            local[row, column, BELOW],
                            local[row, column, EQUAL],
                            local[row, column, ABOVE],
                        )
                        count = low * below + tied * equal + high * above
                        output[row, column, index] = count / max(below + equal + above, 1)


@compiled
def compute_events(
    codes: Array, categorical: Array, offsets: Array, first: int, last: int, events: Array
) -> None:
    """Each entry's position in its set's order, and the positions of its event, for a range of rows."""
    for element in range(len(codes)):
        for row in range(first, last):
            for column in range(codes.shape[2]):
                below, equal = codes[element, row, column, BELOW], codes[element, row, column, EQUAL]
                events[element, row, column, START] = below if categorical[element, column] else 0
                events[element, row, column, STOP] = below + equal
                events[element, codes[element, row, column, ORDER], column, POSITION] = row - offsets[row]


# A bitset holds positions: a bit for each, and a tree whose nodes count the bits before each child.


@inlined
def update_bitset(words: Array, tree: Array, levels: Array, column: int, position: int, change: int) -> None:
    node = position >> 6
    words[column, uint64(node)] ^= uint64(1) << uint64(position & 63)
    for level in range(len(levels)):
        child, node = node & (FAN - 1), node >> FAN_BITS
        add_after(int64(tree[uint64(column), uint64(levels[level] + node)].ctypes.data), child, change)


@inlined
def count_before(words: Array, tree: Array, levels: Array, column: int, position: int) -> int:
    node = position >> 6
    count = count_set_bits(words[column, uint64(node)] & ((uint64(1) << uint64(position & 63)) - uint64(1)))
    for level in range(len(levels)):
        count += tree[column, uint64(levels[level] + (node >> FAN_BITS)), uint64(node & (FAN - 1))]
        node >>= FAN_BITS
    return count


@compiled
def update_bitsets(rows: Array, events: Array, words: Array, tree: Array, levels: Array, change: int) -> None:
    for index, row in enumerate(rows):
        prefetch_array(events[rows[min(index + PREFETCH_ROWS // 4, len(rows) - 1)]])
        for column in range(events.shape[1]):
            if events[row, column, STOP]:
                update_bitset(words, tree, levels, column, events[row, column, POSITION], change)


@compiled
def count_pairs(
    codes: Array,
    categorical: Array,
    events: Array,
    levels: Array,
    conditional: Array,
    buffers: tuple[Array, Array, Array, Array],
    first: int,
    last: int,
    y: Array,
) -> None:
    """Traverse a column in order, and record the positions in every other column of the rows in its event.

    `levels` has where each level of a tree starts. `buffers` holds two empty bitsets for each column.
    """
    rows, columns = codes.shape[1], codes.shape[2]
    words, tree, order, totals = buffers
    # The second half is a bitset of the rows in which the key column is missing.
    missing_words, missing_tree = words[columns:], tree[columns:]
    for number in range(first, last):
        element, key_column = divmod(number, columns)
        local = events[element]
        for position in range(rows):
            order[position] = codes[element, position, key_column, ORDER]
        set_start = 0
        while set_start < rows:
            set_stop = set_start + 1
            while set_stop < rows and local[order[set_stop], key_column, POSITION]:
                set_stop += 1
            gap = set_stop
            while gap > set_start and not local[order[gap - 1], key_column, STOP]:
                gap -= 1
                for column in range(columns):
                    for index in range(len(conditional)):
                        y[element, order[gap], key_column, column, index] = 0
            update_bitsets(order[gap:set_stop], local, missing_words, missing_tree, levels, 1)
            for column in range(columns):
                row = codes[element, set_start, column, ORDER]
                present = codes[element, row, column, EQUAL] + codes[element, row, column, ABOVE]
                totals[column] = present - count_before(missing_words, missing_tree, levels, column, present)

            start = set_start
            while start < gap:
                stop = set_start + local[order[start], key_column, STOP]
                update_bitsets(order[start:stop], local, words, tree, levels, 1)
                for position in range(start, stop):
                    row, later = order[position], order[min(position + PREFETCH_ROWS // 4, rows - 1)]
                    prefetch_array(local[later])
                    prefetch_array(y[element, later, key_column])
                    for column in range(columns):
                        low, high = local[row, column, START], local[row, column, STOP]
                        both, given = count_before(words, tree, levels, column, high), int64(high - low)
                        if categorical[element, column]:
                            both -= count_before(words, tree, levels, column, low)
                        if gap < set_stop:
                            given -= count_before(missing_words, missing_tree, levels, column, high)
                            given += count_before(missing_words, missing_tree, levels, column, low)
                        for index in range(len(conditional)):
                            total = given if conditional[index] else totals[column]
                            y[element, row, key_column, column, index] = both / max(total, 1)
                if categorical[element, key_column]:
                    update_bitsets(order[start:stop], local, words, tree, levels, -1)
                start = stop

            if set_stop - set_start == rows:
                words.fill(0)
                tree.fill(0)
            else:
                if not categorical[element, key_column]:
                    update_bitsets(order[set_start:gap], local, words, tree, levels, -1)
                update_bitsets(order[gap:set_stop], local, missing_words, missing_tree, levels, -1)
            set_start = set_stop
