"""A fork server imports modules once, and then forks each child process in milliseconds.

It has no threads, database or CUDA context for a fork to inherit. When its parent goes, however that happens, it stops
its children. When it goes itself, they stop too.

multiprocessing cannot take its place, nor can pebble, which is built on it. Its children run the user's script again,
so they fail if the script has no `__main__` guard. They also outlive a parent that is killed.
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
from collections.abc import Callable, Mapping
from importlib import import_module
from multiprocessing.connection import Connection

_NUMBER = struct.Struct("q")
_FORK = 0
_UNWIND = signal.SIGUSR1
"""This signal raises SystemExit in a child, which can then remove its partial output."""


class ForkServer:
    def __init__(
        self, *modules: str, lazy: bool = False, foreground: bool = False, variables: Mapping[str, str] | None = None
    ) -> None:
        """Start a server that imports `modules`, or wait until it is first needed if it is `lazy`.

        A `foreground` server works for a command: Ctrl-Z suspends it with the command, and its children clean up when
        they are stopped. The children of any other are killed. `variables` are defaults for the environment.
        """
        self._modules = modules
        self._foreground = foreground
        self._variables = variables or {}
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        if not lazy:
            self._start()

    def fork(self, connection: Connection) -> int:
        """Return the id of a new process, which calls each function that it receives with the connection."""
        with self._lock:
            if self._process is None:
                self._start()
            try:
                return self._ask(_FORK, [connection.fileno()])
            except OSError:  # The server has been killed.
                self.close()
                self._start()
                return self._ask(_FORK, [connection.fileno()])

    def end(self, pid: int) -> int:
        """Stop a child unless it has ended, and return its exit code, which is negative for a signal."""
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
            stop_signal = _UNWIND if self._foreground else signal.SIGKILL
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), stop_signal.name, *self._modules],
                stdin=subprocess.DEVNULL,
                stdout=2,  # What a library prints must not get into the parent's output, which may be JSON.
                env={**self._variables, **os.environ},
                pass_fds=[theirs.fileno()],
                process_group=None if self._foreground else 0,
            )

    def _ask(self, number: int, descriptors: list[int]) -> int:
        socket.send_fds(self._socket, [_NUMBER.pack(number)], descriptors)
        if not (answer := self._socket.recv(_NUMBER.size, socket.MSG_WAITALL)):
            raise ConnectionResetError
        return int(_NUMBER.unpack(answer)[0])


def _serve(parent: socket.socket, stop_signal: int) -> None:
    children: set[int] = set()
    lifeline, held = os.pipe()
    try:
        while (request := socket.recv_fds(parent, _NUMBER.size, 1))[0]:
            (number,), descriptors = _NUMBER.unpack(request[0]), request[1]
            if number != _FORK:
                answer = _end(number, stop_signal) if number in children else -signal.SIGKILL
                children.discard(number)
            elif answer := os.fork():
                children.add(answer)
                os.close(descriptors[0])
            else:
                parent.close()
                os.close(held)
                _be_child(Connection(descriptors[0]), lifeline, stop_signal)
            parent.sendall(_NUMBER.pack(answer))
    finally:
        for pid in children:
            _end(pid, stop_signal)


def _end(pid: int, stop_signal: int) -> int:
    # Until the child has been waited for, no other process can have its id.
    os.kill(pid, stop_signal)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _unwind(*_: object) -> None:
    signal.signal(_UNWIND, signal.SIG_IGN)
    sys.exit(1)


def _be_child(connection: Connection, lifeline: int, stop_signal: int) -> None:
    def stop_with_server() -> None:
        os.read(lifeline, 1)  # Nothing is ever written, so this returns when the server has gone.
        os.kill(os.getpid(), stop_signal)

    try:
        threading.Thread(target=stop_with_server, daemon=True).start()
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                function: Callable[[Connection], None] = connection.recv()
                function(connection)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    # A terminal or a service manager signals every process at once, but the parent decides when its children stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(_UNWIND, _unwind)
    # NumPy's BLAS has idle threads, which it stops by itself around a fork.
    warnings.filterwarnings("ignore", message=".*multi-threaded.*", category=DeprecationWarning)
    gc.disable()
    for module in ("blockport.converters.io.processes.child", *sys.argv[3:]):
        with contextlib.suppress(Exception):  # The child that needs the module meets the error again, and reports it.
            import_module(module)
    gc.freeze()
    gc.enable()
    with contextlib.suppress(ConnectionError):
        _serve(socket.socket(fileno=int(sys.argv[1])), signal.Signals[sys.argv[2]])
