"""The clients. Each operation is written once, as a coroutine, and runs blocking or awaited."""
