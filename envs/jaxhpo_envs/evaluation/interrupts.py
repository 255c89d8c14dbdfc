"""Ctrl-C as a flag. Raised inside a JAX callback, it would come out as a JAX error."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def defer_interrupts(on_interrupt: Callable[[], None]) -> Iterator[None]:
    """Call `on_interrupt` for the first Ctrl-C, and raise `KeyboardInterrupt` for a second."""
    default_handler = signal.default_int_handler
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = [
        number
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) is default_handler
    ]

    def set_handler(handler: Callable[..., object]) -> None:
        for number in signal_numbers if is_main_thread else ():
            signal.signal(number, handler)

    def defer_interrupt(*_: object) -> None:
        on_interrupt()
        set_handler(default_handler)

    set_handler(defer_interrupt)
    try:
        yield
    finally:
        set_handler(default_handler)
