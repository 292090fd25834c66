"""The asyncio backend. It has its own module so that a blocking program does not import asyncio."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

from tensorferry.concurrency.deadlines import NO_DEADLINE
from tensorferry.net import polling
from tensorferry.net.driver import Driver, Waiter

# A transfer that ends this soon is done between iterations of the event loop: the I/O thread would cost more.
_LOOP_SECONDS = 0.002


class AsyncioBackend:
    """Waits without blocking the running event loop."""

    is_async = True

    async def wait(self, driver: Driver[Any], waiter: Waiter, deadline: float) -> None:
        spin_deadline, delegation_time = (
            polling.compute_spin_deadline(),
            min(time.monotonic() + _LOOP_SECONDS, deadline),
        )
        while True:
            await asyncio.sleep(0)
            if waiter.done or driver.poll_io():
                spin_deadline = polling.compute_spin_deadline()
            else:
                polling.yield_core(time.monotonic())
            if waiter.done or driver.connection.error:
                return
            if time.monotonic() > min(spin_deadline, delegation_time):
                break
        loop = asyncio.get_running_loop()
        woken = asyncio.Event()

        def wake_task() -> None:
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(woken.set)

        timer = None if deadline == NO_DEADLINE else loop.call_later(deadline - time.monotonic(), woken.set)
        try:
            driver.delegate(waiter, wake_task)
            await woken.wait()
        finally:
            driver.undelegate(waiter)
            if timer:
                timer.cancel()

    async def offload[T](self, function: Callable[..., T], *arguments: Any) -> T:
        running = asyncio.ensure_future(asyncio.to_thread(function, *arguments))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            # The thread may be reading or writing the caller's arrays, so further cancellations wait for it too.
            while not running.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([running])
            if not running.cancelled():
                running.exception()
            raise

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


ASYNCIO = AsyncioBackend()
