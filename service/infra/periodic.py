"""Housekeeping that runs beside the server."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from blockport.errors import BlockportError

_logger = logging.getLogger(__name__)
_PARTING_SECONDS = 10


@contextmanager
def repeating(work: Callable[[], None], seconds: float, purpose: str) -> Iterator[None]:
    """`purpose` completes "Could not ..." in the log."""
    stop = threading.Event()

    def loop() -> None:
        while not stop.wait(seconds):
            try:
                work()
            except Exception as error:
                unforeseen = not isinstance(error, BlockportError)
                _logger.warning("Could not %s; will try again: %s", purpose, error, exc_info=unforeseen)

    thread = threading.Thread(target=loop, name=purpose, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(_PARTING_SECONDS)  # It may be waiting for a server that is down.
