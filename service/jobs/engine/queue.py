"""This module is the durable queue, and the only one that knows DBOS.

A job's entry in the queue is its ticket, a DBOS workflow. It is written in the same transaction as the job's row.
"""

import logging
import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import get_args

from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions, error
from sqlalchemy import Engine
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from blockport.errors import BlockportError
from blockport.service.infra.database import Database, batches
from blockport.service.infra.presence import Presence
from blockport.service.jobs.engine.schemas import PARENT_QUEUE, Queue
from blockport.service.jobs.engine.tables import JobRow

_APPLICATION = "blockport"
# DBOS runs only the workflows of its own version. The tickets of any other are replaced when a process starts.
_VERSION = "2"
_POLL_SECONDS = 0.1
_PARENTS_PER_LANE = 16
_ENDLESS = 10**9


@lru_cache(maxsize=1)
def _client(engine: Engine) -> DBOSClient:
    serializer = DBOSPortableJSONSerializer()
    return DBOSClient(system_database_engine=engine, application_name=_APPLICATION, serializer=serializer, lazy=True)


def put(session: Session, row: JobRow, delay: float = 0) -> None:
    """Write the ticket for the job's current turn. It joins the queue `delay` seconds after the session commits."""
    options = EnqueueOptions(
        workflow_name="job",
        workflow_id=row.ticket,
        app_version=_VERSION,
        queue_name=row.queue,
        queue_partition_key=row.lane,
        priority=row.round,
    )
    if delay:
        options["delay_seconds"] = delay
    _client(session.connection().engine).enqueue_in_transaction(session, options, row.id, row.ticket)


def wake(queue: Queue) -> None:
    with suppress(error.DBOSException):  # This process does not serve the queue, or is stopping.
        DBOS.wake_queue(queue)


def withdraw(tickets: Collection[str]) -> None:
    """Take void tickets out of the queue. If that fails, as on a full disk, they only cost their turns."""
    with suppress(error.DBOSException, OperationalError):
        for some in batches(tickets):
            DBOS.cancel_workflows(some)


def live_tickets() -> set[str]:
    """Return the tickets that will reach a worker or are with one, and withdraw those that older releases wrote."""
    live = DBOS.list_workflows(status=["ENQUEUED", "DELAYED", "PENDING"], load_input=False, load_output=False)
    withdraw([each.workflow_id for each in live if each.app_version != _VERSION])
    return {each.workflow_id for each in live if each.app_version == _VERSION}


def holders() -> set[str]:
    """Return the processes that have taken tickets and not yet finished with them."""
    pending = DBOS.list_workflows(status="PENDING", load_input=False, load_output=False)
    return {each.executor_id for each in pending if each.executor_id}


def take_back_from(processes: Collection[str]) -> None:
    DBOS.recover_workflows(list(processes))


def close(seconds: float) -> None:
    """Take no more tickets, and wait at most this long for the work on those that were taken."""
    DBOS.destroy(destroy_registry=True, workflow_completion_timeout_sec=math.ceil(seconds))


def _is_news(record: logging.LogRecord) -> bool:
    """Leave out DBOS's traceback for an error that blockport has already logged, and for a cancelled job."""
    expected = BlockportError | error.DBOSAwaitedWorkflowCancelledError
    return not (record.exc_info and isinstance(record.exc_info[1], expected))


@contextmanager
def open_queue(
    database: Database, presence: Presence, slots: Mapping[Queue, int], work: Callable[[str, str], None]
) -> Iterator[None]:
    """Serve the queues in `slots`, each with that many jobs at once. DBOS is global, so a process does this once.

    `work` gets a job's id and ticket. If it raises an exception, as in a database outage, DBOS calls it again.
    """
    # A handler of its own stops DBOS from adding one with another format.
    logging.getLogger("dbos").addHandler(logging.NullHandler())
    logging.getLogger("dbos").addFilter(_is_news)
    DBOS(
        config={
            "name": _APPLICATION,
            "system_database_url": database.engine.url.render_as_string(hide_password=False),
            "application_version": _VERSION,
            "executor_id": presence.id,
            "serializer": DBOSPortableJSONSerializer(),
            "log_level": "WARNING",
            "sys_db_pool_size": 5,
            "sys_db_idle_transaction_timeout_sec": presence.timeout.total_seconds(),
            "use_listen_notify": False,
        }
    )
    closed = threading.Event()

    @DBOS.step(retries_allowed=True, max_attempts=_ENDLESS, backoff_rate=1, should_retry=lambda _: not closed.is_set())
    def step(job_id: str, ticket: str) -> None:
        work(job_id, ticket)

    # The job's row counts its crashes. DBOS would count orderly restarts too.
    @DBOS.workflow(name="job", max_recovery_attempts=None)
    def workflow(job_id: str, ticket: str) -> None:
        step(job_id, ticket)

    try:
        DBOS.listen_queues(list(slots))
        DBOS.launch()
        for queue in get_args(Queue):
            count = slots.get(queue, 1)
            DBOS.register_queue(
                queue,
                worker_concurrency=count,
                # A parent keeps its slot until all its children have ended, so no owner may take every slot.
                partition_worker_concurrency=min(count, _PARENTS_PER_LANE) if queue == PARENT_QUEUE else None,
                polling_interval_sec=_POLL_SECONDS,
                on_conflict="always_update" if queue in slots else "never_update",
            )
        yield
    finally:
        close(0)
        closed.set()
