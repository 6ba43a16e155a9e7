"""Keeps Ctrl-C from landing in the middle of work that other threads' requests share."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Ctrl-C takes effect at the end of the block. A second one does not wait."""
    handler = (
        signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    )
    if not callable(handler):
        yield
        return
    received: list[FrameType | None] = []

    def defer(number: int, frame: FrameType | None) -> None:
        if received:
            handler(number, received.pop())
        else:
            received.append(frame)

    try:
        signal.signal(signal.SIGINT, defer)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(signal.SIGINT, received.pop())
