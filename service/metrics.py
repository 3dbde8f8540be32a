"""This module serves `/metrics`. Figures about jobs and the zoo come from the database, so all processes agree."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from typing import get_args

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from blockport.service.access.guard import TheCaller
from blockport.service.http.traffic import REGISTRY
from blockport.service.infra.database import Database, now
from blockport.service.infra.presence import ProcessRow, alive
from blockport.service.jobs.engine.schemas import UNFINISHED, Queue
from blockport.service.jobs.engine.tables import JobRow
from blockport.service.jobs.engine.tallies import SECONDS_BOUNDS, TallyRow
from blockport.service.jobs.kinds.registry import KINDS
from blockport.service.storage.tables import BlobRow
from blockport.service.zoo.dependencies import TheZoo

router = APIRouter(tags=["health"])

_WITHHELD = b"# The other figures span all owners. To read them, use a token made with --all-owners.\n"
_COUNTERS: dict[str, tuple[str, Sequence[str]]] = {
    "jobs_ended": ("Jobs that have ended.", ["kind", "status"]),
    "job_setbacks": ("Runs that met a passing fault, or whose process died.", ["cause"]),
    **{name: counter for kind in KINDS.values() for name, counter in kind.counters.items()},
    "parity_checks": ("The checks in the reports of jobs.", ["check", "status"]),
}


@router.get(
    "/metrics", response_class=Response, responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}}
)
def get_metrics(zoo: TheZoo, caller: TheCaller) -> Response:
    """Report metrics for Prometheus. A token that is limited to some owners gets only the count of processes."""
    if caller.owners is None:
        text = generate_latest(_DatabaseCollector(zoo.data.database, (_queues, _processes, _blobs, _tallies)))
        text += generate_latest(REGISTRY)
    else:
        text = _WITHHELD + generate_latest(_DatabaseCollector(zoo.data.database, (_processes,)))
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@dataclass(frozen=True)
class _DatabaseCollector:
    database: Database
    readers: Sequence[Callable[[Session], Iterator[Metric]]]

    def collect(self) -> list[Metric]:
        with self.database.read() as session:
            return [metric for read in self.readers for metric in read(session)]


def _queues(session: Session) -> Iterator[Metric]:
    query = select(JobRow.queue, JobRow.status, func.count(), func.min(JobRow.created_at))
    rows = session.execute(query.where(JobRow.status.in_(UNFINISHED)).group_by(JobRow.queue, JobRow.status))
    found = {(queue, status): (count, oldest) for queue, status, count, oldest in rows}
    depth = GaugeMetricFamily("blockport_queue_depth", "Unfinished jobs.", labels=["queue", "status"])
    age = GaugeMetricFamily(
        "blockport_queue_oldest_seconds", "The age of the oldest of them.", labels=["queue", "status"]
    )
    moment = now()
    for labels in product(get_args(Queue), UNFINISHED):
        count, oldest = found.get(labels, (0, moment))
        depth.add_metric(labels, count)
        age.add_metric(labels, max((moment - oldest).total_seconds(), 0))
    yield from (depth, age)


def _processes(session: Session) -> Iterator[Metric]:
    query = alive(session).with_only_columns(ProcessRow.role, func.count()).group_by(ProcessRow.role)
    counts = {role: count for role, count in session.execute(query)}  # noqa: C416 - a result looks like a mapping
    processes = GaugeMetricFamily(
        "blockport_processes", "Live processes that serve the API or a queue.", labels=["role"]
    )
    for role in ("api", *get_args(Queue)):
        processes.add_metric([role], counts.get(role, 0))
    yield processes


def _blobs(session: Session) -> Iterator[Metric]:
    size = session.scalar(select(func.sum(BlobRow.size)))
    yield GaugeMetricFamily("blockport_stored_bytes", "The size of all blobs.", float(size or 0))


def _tallies(session: Session) -> Iterator[Metric]:
    totals: dict[str, dict[tuple[str, ...], float]] = defaultdict(dict)
    for row in session.scalars(select(TallyRow)):
        totals[row.name][tuple(json.loads(row.labels))] = row.value
    for name, (description, label_names) in _COUNTERS.items():
        counter = CounterMetricFamily(f"blockport_{name}", description, labels=label_names)
        for labels, value in sorted(totals[name].items()):
            counter.add_metric(labels, value)
        yield counter
    times = totals["job_seconds"]
    histogram = HistogramMetricFamily("blockport_job_seconds", "The time of each job's last run.", labels=["kind"])
    for kind in sorted({kind for kind, _ in times}):
        counts = accumulate(times.get((kind, str(bound)), 0) for bound in SECONDS_BOUNDS)
        histogram.add_metric(
            [kind], list(zip(map(floatToGoString, SECONDS_BOUNDS), counts, strict=True)), times[kind, "sum"]
        )
    yield histogram
