"""A batch converts its checkpoints in child processes, so that a crash costs it only the checkpoint in hand."""

import logging
import queue
import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from blockport.converters.core.report import BatchItem
from blockport.converters.io.processes.child import Child, ChildDiedError, Parent, Supervisor
from blockport.converters.io.processes.fork_server import ForkServer
from blockport.converters.operations.batch.task import Converter, Task, TaskProgress, perform

_PROGRESS_SECONDS = 0.2


@contextmanager
def local_converter(processes: int, threads: int) -> Iterator[Converter]:
    """Yield a converter that `processes` threads may call at once. A process is reused, so it imports torch once."""
    idle = queue.LifoQueue[Child]()

    def convert(task: Task, progress: TaskProgress) -> BatchItem:
        def report(stage: str, done: int, total: int) -> None:
            if stage == "writing":
                progress.advance(done / max(total, 1))

        child = idle.get()
        try:
            return child.call(partial(_perform, task), Supervisor(lambda _: progress.check(), report))
        except ChildDiedError as error:
            status = error.status or 0
        except (OSError, RuntimeError) as error:
            logging.getLogger(__name__).error("The conversion of %s crashed: %s", task.path, error)
            status = 0
        finally:
            idle.put(child)
        cause = f"was killed by {signal.Signals(-status).name}, perhaps for lack of memory" if status < 0 else "crashed"
        problem = f"The process that converted it {cause}. Run the batch again with --jobs 1."
        return task.item(status="failed", error=problem, error_type="worker-lost")

    with ExitStack() as stack:
        server = ForkServer(__name__, lazy=True, foreground=True, variables={"OMP_NUM_THREADS": str(threads)})
        stack.callback(server.close)
        for _ in range(processes):
            idle.put(stack.enter_context(closing(Child(server, _PROGRESS_SECONDS))))
        yield convert


def _perform(task: Task, parent: Parent) -> BatchItem:
    return perform(task, parent.report)
