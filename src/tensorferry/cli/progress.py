"""Progress bars on standard error, when that is a terminal."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator

import click

import tensorferry as ferry
from tensorferry.cli.output import format_size

_REDRAW_SECONDS = 0.1


def show_transfer_progress(
    label: str, client: ferry.Client, length: int | None
) -> contextlib.AbstractContextManager[None]:
    """Show the socket's byte count out of `length`. Shared memory bypasses the socket, so it gets a spinner."""
    if not sys.stderr.isatty() or client.transport == "shm" or not length:
        return show_spinner(label)
    initial_bytes = client.bytes_moved
    return _show_bar(f"{label} {format_size(length)}", length, lambda: client.bytes_moved - initial_bytes)


def show_spinner(label: str) -> contextlib.AbstractContextManager[None]:
    return _show_bar(label, None, lambda: 0) if sys.stderr.isatty() else contextlib.nullcontext()


@contextlib.contextmanager
def _show_bar(label: str, length: int | None, get_position: Callable[[], int]) -> Iterator[None]:
    stopped = threading.Event()

    def redraw_bar() -> None:
        while not stopped.wait(_REDRAW_SECONDS):
            bar.update(max(min(get_position(), length) - bar.pos, 0) if length else 1)

    with click.progressbar(itertools.count(), length or None, label, show_eta=bool(length), file=sys.stderr) as bar:
        thread = threading.Thread(target=redraw_bar, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()
        bar.finish()
        bar.render_progress()
