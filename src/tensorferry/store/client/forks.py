"""Which forked processes may still use the handles and views that this process had when it forked."""

import contextlib
import math
import os
import sys
import threading

from tensorferry.memory.pages import FileMapping

if sys.platform == "linux":
    from tensorferry.memory.shared import MappingGuard


class ForkGuard:
    """A page that only a child and its descendants map. It is unmapped when the last of them exits or calls `exec`."""

    def __init__(self) -> None:
        # The child inherits the objects that were created while `fork_count` was at most this.
        self.fork_count: float = math.inf
        self.mapping: FileMapping | None = None
        self._file: MappingGuard | None = None
        with contextlib.suppress(OSError):
            file = MappingGuard()
            self.mapping = FileMapping(file.fileno(), 1, writable=True)
            self._file = file

    def is_child_alive(self) -> bool:
        """True for ever if the system refused the page, because reusing a block that a child maps would corrupt it."""
        return self._file is None or self._file.is_mapped()


# How many forks this process has completed.
fork_count = 0
# The guards of the children that were alive at the last check.
guards: set[ForkGuard] = set()
_forks_in_progress: dict[int, ForkGuard] = {}
_inherited_mappings: list[FileMapping | None] = []


def find_guards(created_at: float) -> list[ForkGuard]:
    """The guards of the children that inherited an object which was created when `fork_count` was `created_at`."""
    return [guard for guard in guards.copy() if guard.fork_count >= created_at]


def discard_finished_guards() -> None:
    guards.difference_update([guard for guard in guards.copy() if not guard.is_child_alive()])


def _begin_fork() -> None:
    discard_finished_guards()
    guards.add(guard := ForkGuard())
    _forks_in_progress[threading.get_ident()] = guard


def _finish_fork_in_parent() -> None:
    global fork_count
    if guard := _forks_in_progress.pop(threading.get_ident(), None):
        guard.fork_count, guard.mapping = fork_count, None
    fork_count += 1


def _finish_fork_in_child() -> None:
    _inherited_mappings.extend(guard.mapping for guard in _forks_in_progress.values())
    _forks_in_progress.clear()
    guards.clear()


if sys.platform == "linux":
    os.register_at_fork(
        before=_begin_fork, after_in_parent=_finish_fork_in_parent, after_in_child=_finish_fork_in_child
    )
