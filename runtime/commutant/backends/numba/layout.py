"""The integer tables that the planner writes and the driver reads."""

import enum


class Header(enum.IntEnum):
    WORKERS = 0
    FRAME_LENGTH = 1
    BATCH = 2
    PHASE_COUNT = 3
    PHASES = 4  # the address of rows of `Phase`
    STEPS = 5  # the address of (function, position of its frame) pairs
    FIELDS = 6  # the address of (base, offset) pairs, for each worker's frames
    WORK = 7
    TEAM = 8  # PyTorch's thread count: OpenMP ends and starts threads when a team's size changes
    FORK = 9
    THREAD = 10
    THREADS = 11


class Phase(enum.IntEnum):
    """Threads take chunks of the batch through all the steps or, if CHUNK is 0, share each step."""

    FIRST_STEP = 0
    LAST_STEP = 1
    CHUNK = 2
    PARTS = 3
    FORKS = 4  # if not, the calling thread does every part
