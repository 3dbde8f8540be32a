"""This module repeats housekeeping in a background thread."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from blockport.errors import BlockportError

_logger = logging.getLogger(__name__)
_JOIN_SECONDS = 10


@contextmanager
def repeating(work: Callable[[], None], seconds: float, purpose: str) -> Iterator[None]:
    """Call `work` at intervals until the block ends. A failure is logged as "Could not", followed by `purpose`."""
    stop = threading.Event()

    def loop() -> None:
        while not stop.wait(seconds):
            try:
                work()
            except Exception as error:
                unexpected = not isinstance(error, BlockportError)
                _logger.warning("Could not %s; will try again: %s", purpose, error, exc_info=unexpected)

    thread = threading.Thread(target=loop, name=purpose, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(_JOIN_SECONDS)  # The thread may be waiting for a server that is down.
