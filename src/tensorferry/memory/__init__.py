"""Host and shared memory: buffers, the arena, the pool and parallel copies."""
