import random

import pytest

from tensorferry.memory.cursor import Cursor


@pytest.mark.parametrize("seed", range(20))
def test_a_cursor_walks_its_buffers_as_one_run_of_bytes(seed):
    rng = random.Random(seed)
    buffers = [rng.randbytes(rng.choice([0, 1, 2, 50])) for _ in range(30)]
    whole, targets = b"".join(buffers), [bytearray(len(buffer)) for buffer in buffers]
    reading, filling = Cursor(buffers), Cursor([*map(memoryview, targets)])
    while (start := reading.position) < len(whole):
        size = rng.choice([0, 1, 3, 70])
        assert whole[start : start + size].startswith(b"".join(reading.peek(size, 2)))
        assert b"".join(reading.take(size)) == whole[start : start + size]
        filling.fill(memoryview(whole[start : start + size]))
    assert targets == buffers
