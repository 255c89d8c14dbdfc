"""Turns a fit that reports through a callback into a generator."""

import contextvars
import queue
import threading
from collections.abc import Callable, Generator
from typing import Any

import sklearn


def iterate_callback_values[Value](
    function: Callable[[Callable[[Value], None]], None],
) -> Generator[Value]:
    """Run `function(emit)` in a thread, and yield each value that it passes to `emit`.

    The thread runs only while the caller waits for the next value. Its exceptions are raised in the
    caller. Closing the generator makes the pending `emit` raise `GeneratorExit`.
    """
    events: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
    should_resume: queue.SimpleQueue[bool] = queue.SimpleQueue()
    sklearn_config = sklearn.get_config()

    def emit(value: Value) -> None:
        events.put(("value", value))
        if not should_resume.get():
            raise GeneratorExit

    def run_function() -> None:
        try:
            with sklearn.config_context(**sklearn_config):
                function(emit)
            events.put(("end", None))
        except BaseException as error:
            events.put(("end", error))

    thread = threading.Thread(target=run_function, context=contextvars.copy_context(), daemon=True)
    thread.start()
    try:
        while (event := events.get())[0] == "value":
            yield event[1]
            should_resume.put(True)
    finally:
        should_resume.put(False)
        thread.join()
    if event[1] is not None:
        raise event[1]
