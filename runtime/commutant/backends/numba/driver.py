"""Runs a program's kernels, phase by phase, in one call that holds no interpreter lock.

It forks through PyTorch's own OpenMP runtime. A second pool of threads, such as Numba's, would compete with
that one's spinning workers. This file is kernel source: `lowering` compiles it, and nothing imports it.
"""

# mypy: ignore-errors
from commutant.backends.numba.language import (
    Pointer,
    call,
    float32,
    float64,
    int32,
    int64,
    pointer,
    query,
    uint8,
)
from commutant.backends.numba.layout import Header, Phase

WORKERS, FRAME_LENGTH, BATCH, PHASE_COUNT, PHASES, STEPS, FIELDS, WORK, TEAM, FORK, THREAD, THREADS = map(
    int, Header
)
FIRST_STEP, LAST_STEP, CHUNK, PARTS, FORKS = map(int, Phase)
PHASE_LENGTH = len(Phase)


def once(frame: Pointer, first: int, last: int, part: int, parts: int) -> None:
    """Call the body of a kernel that has no domain."""
    call(frame[0], (pointer(frame[1], int64), frame, 1, 1))


def clear(frame: Pointer, first: int, last: int, part: int, parts: int) -> None:
    """Zero a thread's private bytes, and its part of the bytes of some batch elements."""
    address, private, shared = frame[0], frame[1], frame[2]
    length = (last - first) * shared
    start, stop = length * part // parts, length * (part + 1) // parts
    zeroed = pointer(address + first * shared + start, uint8)
    for offset in range(stop - start + private):
        zeroed[offset] = 0


def combine(frame: Pointer, first: int, last: int, part: int, parts: int) -> None:
    """Add the other threads' copies and the pending sums to a tensor, in a fixed order."""
    address, length, itemsize, copy_count = frame[0], frame[1], frame[2], frame[3]
    start, stop = length * part // parts, length * (part + 1) // parts
    for number in range(copy_count):
        target, copy = address + start * itemsize, frame[4 + number] + start * itemsize
        if itemsize == 4:
            for offset in range(stop - start):
                pointer(target, float32)[offset] += pointer(copy, float32)[offset]
        else:
            for offset in range(stop - start):
                pointer(target, float64)[offset] += pointer(copy, float64)[offset]


def work(job: Pointer) -> None:
    """One thread's part of a phase. OpenMP may give fewer threads than there are parts."""
    plan, phase, frames = pointer(job[0], int64), pointer(job[1], int64), job[2]
    steps, batch, chunk, parts = pointer(plan[STEPS], int64), plan[BATCH], phase[CHUNK], phase[PARTS]
    thread, threads = (query(plan[THREAD]), query(plan[THREADS])) if phase[FORKS] else (0, 1)
    for worker in range(thread, parts, threads):
        for first in range(worker * chunk, batch if chunk else 1, max(parts * chunk, 1)):
            bounds = (first, min(first + chunk, batch), 0, 1) if chunk else (0, batch, worker, parts)
            for number in range(phase[FIRST_STEP], phase[LAST_STEP]):
                frame = pointer(frames + 8 * (worker * plan[FRAME_LENGTH] + steps[2 * number + 1]), int64)
                call(steps[2 * number], (frame, bounds[0], bounds[1], bounds[2], bounds[3]))


def run(table_address: int, numbers_address: int) -> None:
    """Run the programs of a table: their count, the index in `numbers` of space for `bases`, then for each
    the index of its plan's address, its number of bases, and a row (a, coefficient, b) for each base.

    A base is numbers[a] + coefficient * numbers[b]. The bases are zero, the workspace's address, and the
    program's arguments. Each field of a plan is a base plus an offset.
    """
    table, numbers = pointer(table_address, int64), pointer(numbers_address, int64)
    bases, cursor = pointer(numbers_address + 8 * table[1], int64), 2
    for _ in range(table[0]):
        plan_address, base_count = numbers[table[cursor]], table[cursor + 1]
        cursor += 2
        for base in range(base_count):
            bases[base] = numbers[table[cursor]] + table[cursor + 1] * numbers[table[cursor + 2]]
            cursor += 3
        plan = pointer(plan_address, int64)
        fields, frames = pointer(plan[FIELDS], int64), pointer(bases[1], int64)
        count = plan[WORKERS] * plan[FRAME_LENGTH]
        for field in range(count):
            frames[field] = bases[fields[2 * field]] + fields[2 * field + 1]
        job = pointer(bases[1] + 8 * count, int64)
        for number in range(plan[PHASE_COUNT]):
            job[0], job[1], job[2] = plan_address, plan[PHASES] + 8 * PHASE_LENGTH * number, bases[1]
            phase = pointer(job[1], int64)
            if phase[FORKS]:
                call(plan[FORK], (plan[WORK], job, plan[TEAM], 0))
            else:
                call(plan[WORK], (job,))


def group_rows(rows_address: int, count: int, columns_address: int, offsets_address: int, out: int) -> None:
    """A counting sort of a table [columns, count] by its flattened keys.

    `columns` holds the numbers of segments, keys and values; each key's column and size; the values' columns.
    """
    rows, columns = pointer(rows_address, int64), pointer(columns_address, int64)
    offsets, entries = pointer(offsets_address, int64), pointer(out, int32)
    segments, keys, values = columns[0], columns[1], columns[2]
    for segment in range(segments + 1):
        offsets[segment] = 0
    for row in range(count):
        key = 0
        for index in range(keys):
            key = key * columns[4 + 2 * index] + rows[columns[3 + 2 * index] * count + row]
        offsets[key] += 1
    for segment in range(segments):
        offsets[segment + 1] += offsets[segment]
    # Each offset is now the end of its segment, and moves to the start as the rows are stored in reverse.
    for remaining in range(count):
        row, key = count - 1 - remaining, 0
        for index in range(keys):
            key = key * columns[4 + 2 * index] + rows[columns[3 + 2 * index] * count + row]
        position = offsets[key] - 1
        offsets[key] = position
        for index in range(values):
            entries[position * values + index] = rows[columns[3 + 2 * keys + index] * count + row]
