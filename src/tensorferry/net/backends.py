"""Blocking and asyncio. Each operation is written once, as a coroutine that waits only through an `IOBackend`.

Under `BLOCKING` such a coroutine never suspends, so `run_blocking` completes it with a single `send`.
"""

import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, Protocol

from tensorferry.net.driver import Driver, Waiter


class IOBackend(Protocol):
    # Whether a wait suspends the coroutine.
    is_async: bool

    async def wait(self, driver: Driver[Any], waiter: Waiter, deadline: float) -> None:
        """Return when `waiter` is done, the connection has failed or `deadline` has passed."""

    async def offload[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function that blocks or computes for a long time."""

    async def sleep(self, seconds: float) -> None: ...


class BlockingBackend:
    is_async = False

    async def wait(self, driver: Driver[Any], waiter: Waiter, deadline: float) -> None:
        driver.wait(waiter, deadline)

    async def offload[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


BLOCKING: IOBackend = BlockingBackend()


def run_blocking[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that waits only through `BLOCKING`."""
    # No call or loop follows the coroutine's end, so `KeyboardInterrupt` cannot drop an item that left its queue.
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking operation suspended")


def make_blocking_method[**P, T](
    operation: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """The blocking method for a coroutine method of the object that its class keeps in `_core`."""

    @functools.wraps(operation)
    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(operation(self._core, *args, **kwargs))

    return method


def make_blocking_context[**P, T](
    operation: Callable[Concatenate[Any, P], contextlib.AbstractAsyncContextManager[T]],
) -> Callable[Concatenate[Any, P], contextlib.AbstractContextManager[T]]:
    """As `make_blocking_method`, for a method that returns an asynchronous context manager."""

    @contextlib.contextmanager
    @functools.wraps(operation)
    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        manager = operation(self._core, *args, **kwargs)
        with contextlib.ExitStack() as stack:
            value = run_blocking(manager.__aenter__())
            stack.push(lambda *details: run_blocking(manager.__aexit__(*details)))
            yield value

    return method


def make_blocking_iterator[**P, T](
    operation: Callable[Concatenate[Any, P], AsyncIterator[T]],
) -> Callable[Concatenate[Any, P], Iterator[T]]:
    """As `make_blocking_method`, for an asynchronous generator."""

    @functools.wraps(operation)
    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        return iterate_blocking(operation(self._core, *args, **kwargs))

    return method


def iterate_blocking[T](items: AsyncIterator[T]) -> Iterator[T]:
    """The items of an asynchronous iterator that waits only through `BLOCKING`."""

    async def get_next_item() -> T:
        return await anext(items)

    with contextlib.suppress(StopAsyncIteration):
        while True:
            yield run_blocking(get_next_item())
