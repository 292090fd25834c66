"""Copying between one block of bytes and a list of buffers, on several threads when there is enough to gain."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tensorferry.memory import copy_pool
from tensorferry.memory.buffers import Buffer
from tensorferry.memory.cursor import Cursor

# Below this, the copy finishes before a worker thread wakes.
_PARALLEL_THRESHOLD_BYTES = 1 << 21
# Idle threads take the next task, so a slow thread delays nothing. Each task reacquires the GIL, so there are few.
_MAX_TASKS = 32
_MIN_TASK_BYTES = 1 << 19
# NumPy lets other threads run while it copies, but takes longer to start than a memoryview.
_GIL_RELEASE_THRESHOLD_BYTES = 1 << 17
# On AMD processors glibc's memcpy takes a slower loop for anything larger than the L2 cache.
_CHUNK_BYTES = 1 << 18


def gather(block: memoryview, buffers: Sequence[Buffer]) -> None:
    """Copy `buffers`, one after another, into `block`."""
    _copy_in_parallel(block, buffers, True)


def scatter(block: memoryview, buffers: Sequence[Buffer]) -> None:
    """Copy `block` into `buffers`, one after another."""
    _copy_in_parallel(block, buffers, False)


def _copy_in_parallel(block: memoryview, buffers: Sequence[Buffer], into_block: bool) -> None:
    # Small buffers are copied under the GIL, so threads would not run in parallel.
    if (
        len(block) < _PARALLEL_THRESHOLD_BYTES
        or sum(filter(_GIL_RELEASE_THRESHOLD_BYTES.__le__, map(len, buffers))) < _PARALLEL_THRESHOLD_BYTES
    ):
        return _copy(block, buffers, into_block)
    cursor, size = Cursor(buffers), max(len(block) // _MAX_TASKS + 1, _MIN_TASK_BYTES)
    copy_pool.run_tasks(
        partial(_copy, block[start : start + size], cursor.take(size), into_block)
        for start in range(0, len(block), size)
    )


def _copy(block: memoryview, buffers: Sequence[Buffer], into_block: bool) -> None:
    end = 0
    for buffer in buffers:
        start = end
        end += len(buffer)
        if end - start >= _GIL_RELEASE_THRESHOLD_BYTES:
            _copy_without_gil(*((block[start:end], buffer) if into_block else (buffer, block[start:end])))
        elif into_block:
            block[start:end] = buffer
        else:
            buffer[:] = block[start:end]  # type: ignore[index]


def _copy_without_gil(target: Buffer, source: Buffer) -> None:
    target_array, source_array = np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8)
    if len(source_array) > 4 * _CHUNK_BYTES:
        chunked_size = len(source_array) - len(source_array) % _CHUNK_BYTES
        # NumPy would merge neighbouring rows into one memcpy again.
        for first in (0, 1):
            target_array[:chunked_size].reshape(-1, _CHUNK_BYTES)[first::2] = source_array[:chunked_size].reshape(
                -1, _CHUNK_BYTES
            )[first::2]
        target_array, source_array = target_array[chunked_size:], source_array[chunked_size:]
    target_array[:] = source_array
