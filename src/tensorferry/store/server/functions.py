"""Running the owner's functions on stored values, off the server's thread."""

import functools
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorferry import codec
from tensorferry.concurrency.thread_pool import ThreadPool
from tensorferry.errors import Error, Full, FunctionError, InvalidArgument, NotFound
from tensorferry.store.server.contexts import ServerContext
from tensorferry.store.server.storage.memory import MemoryManager, StoredError, StoredValue
from tensorferry.values.composites import DEAD

# Calls that run at once. Further calls are queued.
MAX_RUNNING = 256


@dataclass(slots=True)
class FunctionCall:
    context: ServerContext
    name: str
    inputs: list[StoredValue]
    keywords: list[str]
    outputs: list[StoredValue]
    missing_input_count: int = 0


class FunctionRunner:
    """A thread that finishes a call goes on to one that waited for it, so a chain of calls wakes no other thread."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]], memory: MemoryManager) -> None:
        self.functions = dict(functions)
        self._memory = memory
        self._pool = ThreadPool("tensorferry-function", MAX_RUNNING, idle_timeout=2.0)
        self._lock = threading.Lock()
        # The calls whose last input was completed by the thread that holds `_lock`.
        self._unblocked: list[FunctionCall] = []
        self._closed = False

    def check_function(self, name: str) -> None:
        if name not in self.functions:
            known = ", ".join(map(repr, sorted(self.functions))) or "none"
            raise NotFound(f"the server has no function {name!r}; it has {known}")

    def submit(self, call: FunctionCall) -> None:
        with self._lock:
            pending_inputs = [value.callbacks for value in call.inputs if value.callbacks is not None]
            if not pending_inputs and not self._pool.submit(functools.partial(self._run_chain, [call])):
                raise Full("the system refused the server a thread to run the function on")
            for value in call.outputs:
                value.callbacks = []
            call.context.running[call.outputs[0]] = None
            call.missing_input_count = len(pending_inputs)
            for callbacks in pending_inputs:
                callbacks.append(functools.partial(self._count_input, call))

    def compute_value(self, compute: Callable[[], StoredValue]) -> StoredValue:
        """A value that a thread completes with the result of `compute`, or with its error."""
        value = StoredValue(self._memory)
        value.callbacks = []

        def run() -> None:
            try:
                result = compute()
            except Error as error:
                result = self._memory.store_error(StoredError(error))
            self._run_chain(self._complete_values([value], [result]))

        if not self._pool.submit(run):
            raise Full("the system refused the server a thread")
        return value

    def add_callback(self, value: StoredValue, callback: Callable[[], None]) -> bool:
        """Have some thread call `callback` when `value` is complete. Returns False if it is complete already."""
        with self._lock:
            if value.callbacks is None:
                return False
            value.callbacks.append(callback)
            return True

    def close(self) -> None:
        """Start no more calls. Those that are running are left to finish."""
        self._closed = True

    def _count_input(self, call: FunctionCall) -> None:
        call.missing_input_count -= 1
        if not call.missing_input_count:
            self._unblocked.append(call)

    def _run_chain(self, ready: list[FunctionCall]) -> None:
        """Calls are passed in a list, so that the pool's task holds no values once a call has run."""
        while ready and not self._closed:
            ready += self._run_call(ready.pop())
            while len(ready) > 1:
                self._pool.submit(functools.partial(self._run_chain, [ready.pop()]))

    def _run_call(self, call: FunctionCall) -> list[FunctionCall]:
        """Returns the calls that were waiting only for this one."""
        return self._complete_values(call.outputs, self._compute_results(call), call.context)

    def _complete_values(
        self, values: list[StoredValue], results: list[StoredValue], context: ServerContext | None = None
    ) -> list[FunctionCall]:
        with self._lock:
            for value, result in zip(values, results, strict=True):
                value.set_result(result)
            for value in values:
                callbacks, value.callbacks = value.callbacks, None
                for callback in callbacks or ():
                    callback()
            if context:
                del context.running[values[0]]
            unblocked, self._unblocked = self._unblocked, []
        return unblocked

    def _compute_results(self, call: FunctionCall) -> list[StoredValue]:
        stored_error = next((value.error for value in call.inputs if value.error), None)
        if stored_error is None:
            try:
                encoded = map(codec.encode_value, self._invoke(call))
                return [self._memory.store_copy(value.frames, value.size, value.header_size) for value in encoded]
            except FunctionError as error:
                stored_error = StoredError(error)
            except Error as error:
                stored_error = StoredError(type(error)(f"in the call of {call.name!r}: {error}"))
            except BaseException as error:
                stored_error = StoredError(_wrap_exception(call.name, error))
        call.context.record_error(stored_error)
        return [self._memory.store_error(stored_error) for _ in call.outputs]

    def _invoke(self, call: FunctionCall) -> Sequence[Any]:
        arguments = [codec.decode_received(_get_read_only_bytes(value)) for value in call.inputs]
        output_count = len(call.outputs)
        if any(argument is DEAD for argument in arguments):
            return [DEAD] * output_count
        positional_count = len(arguments) - len(call.keywords)
        options = dict(zip(call.keywords, arguments[positional_count:], strict=True))
        try:
            result = self.functions[call.name](*arguments[:positional_count], **options)
        except BaseException as error:
            raise _wrap_exception(call.name, error) from None
        if output_count == 1:
            return (result,)
        if not isinstance(result, (tuple, list)) or len(result) != output_count:
            found = f"{len(result)} values" if isinstance(result, (tuple, list)) else f"one {type(result).__name__}"
            raise InvalidArgument(f"it returned {found}, but outputs={output_count}")
        return result


def _get_read_only_bytes(value: StoredValue) -> Any:
    """The bytes of `value`, in a form that a function cannot make writable again."""
    return value.data if isinstance(value.data, bytes) else np.frombuffer(value.view.toreadonly(), np.uint8)


def _wrap_exception(name: str, error: BaseException) -> FunctionError:
    summary = "".join(traceback.format_exception_only(error)).strip()
    wrapped = FunctionError(f"{name!r} raised {summary}")
    wrapped.type_name = type(error).__name__
    wrapped.remote_traceback = "".join(traceback.format_exception(error))
    return wrapped
