"""Whether a client or its process is ending cleanly, which acknowledges the queue items that it holds.

Exit hooks are not given the exit status, and `multiprocessing` catches a child's exception itself. So `sys.monitoring`
reports the exception, if any, that ends the outermost function of the main thread.
"""

import logging
import os
import sys
import threading
from types import CodeType

# The IDs that are not reserved for a debugger, a coverage tool or a profiler.
_TOOL_IDS = (4, 3, 5)
_TOOL_NAME = "tensorferry"

_log = logging.getLogger("tensorferry.client")
_main_code: CodeType | None = None
# Process IDs and not flags, which a forked child would inherit.
_watched_process_id = _failed_process_id = 0


def is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None and not isinstance(error, GeneratorExit)


def has_process_failed() -> bool:
    """Whether an uncaught exception or a non-zero exit status ended the main thread after `watch_main_thread`."""
    return _failed_process_id == os.getpid()


def watch_main_thread() -> None:
    """Only the first call in each process has an effect."""
    global _main_code, _watched_process_id
    if _watched_process_id == (process_id := os.getpid()):
        return
    _watched_process_id = process_id
    # `frame` must not end as this function's own frame: that cycle would keep the caller's queue items.
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame and frame.f_code.co_qualname != "BaseProcess._bootstrap":
        _main_code, frame = frame.f_code, frame.f_back
    tool_id = next((index for index in _TOOL_IDS if sys.monitoring.get_tool(index) in (None, _TOOL_NAME)), None)
    if tool_id is None:
        _log.warning("sys.monitoring has no free tool ID, so a failed exit acknowledges queue items: use `reserve`")
    elif sys.monitoring.get_tool(tool_id) is None:
        sys.monitoring.use_tool_id(tool_id, _TOOL_NAME)
        sys.monitoring.register_callback(tool_id, sys.monitoring.events.PY_UNWIND, _record_unwind)
        sys.monitoring.set_events(tool_id, sys.monitoring.events.PY_UNWIND)


def _record_unwind(code: CodeType, instruction_offset: int, error: BaseException) -> None:
    global _failed_process_id
    # An interactive interpreter continues after any other exception.
    if code is _main_code and is_failure(error) and (isinstance(error, SystemExit) or not hasattr(sys, "ps1")):
        _failed_process_id = os.getpid()
