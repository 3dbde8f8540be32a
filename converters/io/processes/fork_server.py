"""The process from which each job's own is forked, so that a job starts in milliseconds and not in a second.

It has imported the converters, and has no threads, database or CUDA context for a fork to inherit. When its parent
goes, however that happens, it kills its children; when it goes itself, they exit. multiprocessing's fork server does
neither, and dies of a SIGTERM that is sent to the whole group.
"""

import contextlib
import gc
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from importlib import import_module
from multiprocessing.connection import Connection

_NUMBER = struct.Struct("q")
_FORK = 0
_PRELOADED = (
    "blockport.converters.io.processes.child",
    "blockport.service.storage.bucket.blobs",
    "blockport.service.storage.disk.blobs",
)


class ForkServer:
    def __init__(self, *modules: str, lazy: bool = False) -> None:
        """The fork server imports `modules`. A lazy one starts only when it is first needed."""
        self._modules = modules
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        if not lazy:
            self._start()

    def fork(self, connection: Connection) -> int:
        """Returns the id of a new process, which takes a function from the connection and calls it with that."""
        with self._lock:
            if self._process is None:
                self._start()
            try:
                return self._ask(_FORK, [connection.fileno()])
            except OSError:  # It has been killed.
                self.close()
                self._start()
                return self._ask(_FORK, [connection.fileno()])

    def end(self, pid: int) -> int:
        """Kill a child unless it has ended, and return its exit code, which is negative for a signal."""
        with self._lock:
            try:
                return self._ask(pid, [])
            except OSError:
                return -signal.SIGKILL

    def close(self) -> None:
        if self._process is not None:
            self._socket.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            # In a group of its own it does not get the terminal's Ctrl-C: the parent decides when jobs end.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *self._modules],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )

    def _ask(self, number: int, descriptors: list[int]) -> int:
        socket.send_fds(self._socket, [_NUMBER.pack(number)], descriptors)
        if not (answer := self._socket.recv(_NUMBER.size, socket.MSG_WAITALL)):
            raise ConnectionResetError
        return int(_NUMBER.unpack(answer)[0])


def _serve(parent: socket.socket) -> None:
    children: set[int] = set()
    lifeline, held = os.pipe()
    try:
        while (request := socket.recv_fds(parent, _NUMBER.size, 1))[0]:
            (number,), descriptors = _NUMBER.unpack(request[0]), request[1]
            if number != _FORK:
                answer = _end(number) if number in children else -signal.SIGKILL
                children.discard(number)
            elif answer := os.fork():
                children.add(answer)
                os.close(descriptors[0])
            else:
                parent.close()
                os.close(held)
                _be_child(Connection(descriptors[0]), lifeline)
            parent.sendall(_NUMBER.pack(answer))
    finally:
        for pid in children:
            _end(pid)


def _end(pid: int) -> int:
    # Until it has been waited for, no other process can have this id.
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _be_child(connection: Connection, lifeline: int) -> None:
    def exit_with_parent() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    try:
        threading.Thread(target=exit_with_parent, daemon=True).start()
        with contextlib.suppress(EOFError, ConnectionError):
            function: Callable[[Connection], None] = connection.recv()
            function(connection)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    # A service manager signals every process at once, and running jobs should then be drained, not fail.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # NumPy's BLAS has idle threads, which it stops by itself around a fork.
    warnings.filterwarnings("ignore", message=".*multi-threaded.*", category=DeprecationWarning)
    gc.disable()
    for module in _PRELOADED:
        import_module(module)
    for module in sys.argv[2:]:
        with contextlib.suppress(Exception):  # A job meets it again, and then says what is wrong.
            import_module(module)
    gc.freeze()
    gc.enable()
    with contextlib.suppress(ConnectionError):
        _serve(socket.socket(fileno=int(sys.argv[1])))
