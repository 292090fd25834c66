"""Box geometry, the layouts of sharded values, and read plans. Nothing here does I/O."""
