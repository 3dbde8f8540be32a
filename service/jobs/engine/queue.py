"""This module is the durable queue, and the only one that knows DBOS.

DBOS decides when and where a job runs. It is given only tickets: what a job is and how it ended are in our own table,
so a ticket that is delivered twice, or late, does no harm.
"""

import contextvars
import logging
import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import get_args

from dbos import DBOS, DBOSPortableJSONSerializer, SetEnqueueOptions, SetWorkflowID

from blockport.service.infra.database import Database
from blockport.service.infra.presence import Presence
from blockport.service.jobs.engine.rows import Ticket
from blockport.service.jobs.engine.schemas import Queue

# DBOS runs only the workflows of its own version, which by default is a hash of the code. This value and the names of
# the workflow and its step are stored, so they stay the same from release to release.
_WORKFLOW_VERSION = "1"
_LAUNCH_SECONDS = 60
_POLL_SECONDS = 0.1
_LIVE = ("ENQUEUED", "DELAYED", "PENDING")

Work = Callable[[str, int, int, Callable[[Ticket, float], None]], None]
"""This function runs a job. It takes the job's id, attempt and turn, and `JobQueue.put`."""


class JobQueue:
    def __init__(self, served: Collection[str], work: Work) -> None:
        self._served = served
        self._launched = threading.Event()

        @DBOS.step(name="run_job")
        def step(job_id: str, attempt: int, turn: int) -> None:
            work(job_id, attempt, turn, self.put)

        # Our own table fails a job that keeps killing its worker. DBOS would count orderly restarts too.
        @DBOS.workflow(name="job", max_recovery_attempts=None)
        def workflow(job_id: str, attempt: int, turn: int = 0) -> None:
            step(job_id, attempt, turn)

        self._workflow = workflow

    def put(self, ticket: Ticket, delay: float = 0) -> None:
        """Queue a ticket. Queueing the same ticket again changes nothing."""
        self._launched.wait(_LAUNCH_SECONDS)
        # DBOS lets no step start a workflow, which it tells by the context.
        contextvars.Context().run(self._put, ticket, delay)

    def _put(self, ticket: Ticket, delay: float) -> None:
        # The lower number goes first, so a single job does not wait for the whole of a large batch.
        options = SetEnqueueOptions(priority=2 if ticket.in_batch else 1, delay_seconds=delay or None)
        with SetWorkflowID(_workflow_id(ticket)), options:
            DBOS.enqueue_workflow(ticket.queue, self._workflow, ticket.job_id, ticket.attempt, ticket.turn)
        if ticket.queue in self._served:
            DBOS.wake_queue(ticket.queue)

    def undelivered(self, tickets: Sequence[Ticket]) -> Iterator[tuple[Ticket, bool]]:
        """Yield each ticket that is not on its way to a worker, with True if it was used and False if never queued."""
        ids = list(map(_workflow_id, tickets))
        found = DBOS.list_workflows(workflow_ids=ids, load_input=False, load_output=False) if ids else []
        statuses = {each.workflow_id: each.status for each in found}
        return (
            (ticket, id_ in statuses)
            for ticket, id_ in zip(tickets, ids, strict=True)
            if statuses.get(id_) not in _LIVE
        )

    def holders(self) -> set[str]:
        """Return the processes that have taken tickets and not yet finished with them."""
        pending = DBOS.list_workflows(status="PENDING", load_input=False, load_output=False)
        return {each.executor_id for each in pending if each.executor_id}

    def take_back_from(self, processes: Collection[str]) -> None:
        DBOS.recover_workflows(list(processes))

    def close(self, seconds: float) -> None:
        """Take no more tickets, and wait at most this long for the work on those that were taken."""
        DBOS.destroy(destroy_registry=True, workflow_completion_timeout_sec=math.ceil(seconds))

    def launch(self, slots: Mapping[Queue, int]) -> None:
        DBOS.listen_queues(list(slots))
        DBOS.launch()
        for queue in get_args(Queue):
            DBOS.register_queue(
                queue,
                worker_concurrency=slots.get(queue, 1),
                polling_interval_sec=_POLL_SECONDS,
                on_conflict="always_update" if queue in slots else "never_update",
            )
        self._launched.set()


def _workflow_id(ticket: Ticket) -> str:
    return f"{ticket.job_id}-{ticket.attempt}" + (f"-{ticket.turn}" if ticket.turn else "")


@contextmanager
def open_queue(database: Database, presence: Presence, slots: Mapping[Queue, int], work: Work) -> Iterator[JobQueue]:
    """Open the queue. DBOS is global to the process, so only one queue can be open at a time.

    This process serves the queues in `slots`, each with that many jobs at once. Other jobs wait for another worker.
    """
    # A handler of its own stops DBOS from adding one with another format.
    logging.getLogger("dbos").addHandler(logging.NullHandler())
    DBOS(
        config={
            "name": "blockport",
            "system_database_url": database.engine.url.render_as_string(hide_password=False),
            "application_version": _WORKFLOW_VERSION,
            "executor_id": presence.id,
            "serializer": DBOSPortableJSONSerializer(),
            "log_level": "WARNING",
            "sys_db_pool_size": 5,
            "sys_db_idle_transaction_timeout_sec": presence.timeout.total_seconds(),
            "use_listen_notify": False,
        }
    )
    queue = JobQueue(slots, work)
    try:
        queue.launch(slots)
        yield queue
    finally:
        queue.close(0)
