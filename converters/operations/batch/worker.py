"""A process that converts one checkpoint after another, so that a crash costs the batch only the one in hand.

It reads a task from each line of its input. For each, it writes lines of bytes done, and then the result.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from blockport.converters.core.report import BatchItem
from blockport.converters.operations.batch.task import Task, perform


class Worker:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._process: subprocess.Popen[str] | None = None
        self._closed = False
        self._lock = threading.Lock()

    def run(self, task: Task, advance: Callable[[float], None]) -> BatchItem:
        """`advance` gets the share of the task that is done."""
        with self._lock:
            if self._closed:
                return task.item(status="failed", error="The batch was stopped. Run it again to go on.")
            self._process = process = self._process or subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env={"OMP_NUM_THREADS": str(self._threads), **os.environ},
            )
        assert process.stdin is not None
        assert process.stdout is not None
        with suppress(BrokenPipeError, ValueError):
            print(json.dumps(task.model_dump(mode="python"), default=str), file=process.stdin, flush=True)
            for line in process.stdout:
                if isinstance(message := json.loads(line), dict):
                    return BatchItem.model_validate(message)
                advance(message)
        status = self._stop()
        cause = f"was killed by {signal.Signals(-status).name}, perhaps for lack of memory" if status < 0 else "crashed"
        return task.item(
            status="failed", error=f"The process that converted it {cause}. Run the batch again with --jobs 1."
        )

    def close(self) -> None:
        self._closed = True
        self._stop()

    def _stop(self) -> int:
        with self._lock:
            process, self._process = self._process, None
        if process is None:
            return 0
        with suppress(OSError):
            assert process.stdin is not None
            process.stdin.close()
        status = process.wait()
        assert process.stdout is not None
        process.stdout.close()
        return status


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not get between the answers.
    tasks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    main_thread = threading.get_ident()

    def listen() -> None:
        with os.fdopen(os.dup(0), "rb") as stream:
            for line in stream:
                tasks.put(line)
        # The input ends when the batch does, even by kill -9. Unwinding the stack removes a partial output.
        signal.pthread_kill(main_thread, signal.SIGTERM)

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        sys.exit(0)

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=listen, daemon=True).start()
    reported = 0.0

    def progress(stage: str, done: int, total: int) -> None:
        nonlocal reported
        if stage == "writing" and time.monotonic() - reported > 0.2:
            reported = time.monotonic()
            print(done / max(total, 1), file=answers, flush=True)

    with suppress(BrokenPipeError):
        while True:
            item = perform(Task.model_validate(json.loads(tasks.get())), progress)
            print(json.dumps(item.model_dump(mode="json")), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
