"""This module runs the two kinds of process: a server, which may also run jobs, and a worker, which only runs jobs."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

from blockport.converters.io.memory import total_memory
from blockport.converters.io.processes.fork_server import ForkServer
from blockport.errors import UsageError
from blockport.service.access.gate import Gate
from blockport.service.access.loopback import is_loopback
from blockport.service.access.tokens import Tokens
from blockport.service.app import create_app, create_probes
from blockport.service.changes.delivery import delivering
from blockport.service.http.listener import HttpServer, listen, url_of
from blockport.service.infra import logs
from blockport.service.infra.periodic import repeating
from blockport.service.infra.pool import ProcessPool
from blockport.service.infra.settings import Settings
from blockport.service.jobs.engine.engine import Engine, start_engine
from blockport.service.jobs.engine.executor import JobExecutor
from blockport.service.jobs.engine.run import WorkerContext
from blockport.service.jobs.engine.schemas import Queue
from blockport.service.jobs.engine.store import JobStore
from blockport.service.jobs.kinds.registry import KINDS
from blockport.service.jobs.process.devices import has_cuda
from blockport.service.storage.disk.embedded import DATABASE_FILE
from blockport.service.storage.opening import open_database, open_storage
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.curation import sweep

_SWEEP_SECONDS = 600
_WAITING_BATCHES = 64
_MEMORY_SHARE = 0.9
_BLOB_STORES = ("blockport.service.storage.bucket.blobs", "blockport.service.storage.disk.blobs")


@dataclass(frozen=True)
class _Signals:
    """SIGTERM sets `stop`, which lets running jobs finish. Ctrl-C, or any second signal, sets `hurry` as well."""

    stop: threading.Event = field(default_factory=threading.Event)
    hurry: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._handle)

    def _handle(self, number: int, _frame: object) -> None:
        if number != signal.SIGTERM or self.stop.is_set():
            self.hurry.set()
        self.stop.set()


def run_server(settings: Settings, announce: Callable[[str], None], *, with_worker: bool = True) -> None:
    """Serve until SIGINT or SIGTERM. `announce` gets the address once requests are answered."""
    if not (with_worker or settings.is_fleet):
        raise _fleet_only("--no-worker")
    signals = _Signals()
    # A public URL means that a proxy brings others to the loopback address.
    loopback = is_loopback(settings.host) and settings.public_url is None
    if not loopback:
        _require_tokens(settings)
    with (
        listen(settings.host, settings.port, "--port") as listener,
        _running(settings, signals, ["cpu", "gpu"] if with_worker else [], api=True) as (zoo, engine),
    ):
        gate, public_url = Gate(zoo.data.database, loopback=loopback), settings.public_url
        app = create_app(zoo, engine, gate, str(public_url) if public_url else None)
        HttpServer(app, signals.stop, lambda: announce(url_of(listener)), engine.begin_draining).run([listener])


def run_worker(settings: Settings, queues: Collection[Queue], announce: Callable[[str], None]) -> None:
    """Run jobs until SIGINT or SIGTERM. `announce` gets the name by which jobs and logs know this process."""
    if not settings.is_fleet:
        raise _fleet_only("`blockport worker`")
    signals, port = _Signals(), settings.worker_port
    with ExitStack() as stack:
        listener = None if port is None else stack.enter_context(listen(settings.host, port, "BLOCKPORT_WORKER_PORT"))
        zoo, engine = stack.enter_context(_running(settings, signals, queues, api=False))
        if listener is not None:
            HttpServer(
                create_probes(zoo), signals.stop, lambda: announce(zoo.data.presence.id), engine.begin_draining
            ).run([listener])
            return
        announce(zoo.data.presence.id)
        while not signals.stop.is_set():  # Waiting on it would take the lock that the signal's handler needs.
            time.sleep(0.1)


@contextmanager
def _running(
    settings: Settings, signals: _Signals, queues: Collection[Queue], *, api: bool
) -> Iterator[tuple[Zoo, Engine]]:
    logs.configure(settings.log_format, settings.log_level)
    for warning in settings.misspellings():
        logging.getLogger(__name__).warning("%s", warning)
    modules = [*_BLOB_STORES, *(module for kind in KINDS.values() for module in kind.preload)]
    with_torch = [module for kind in KINDS.values() for module in kind.preload_with_torch]
    with (
        closing(ForkServer(*modules)) as fork_server,
        closing(ForkServer(*modules, *with_torch, lazy=True)) as torch_fork_server,
        open_storage(settings) as data,
    ):
        logs.configure(settings.log_format, settings.log_level, data.presence.id)
        memory = settings.max_job_memory or int(_MEMORY_SHARE * total_memory())
        zoo = Zoo(data, settings, ProcessPool(fork_server, total_memory() // 2))
        slots = _slots(settings, queues, fork_server, insist=not api)
        store = JobStore(data.database, KINDS, settings)
        context = WorkerContext(zoo, settings, store, fork_server, torch_fork_server, memory)
        executor = JobExecutor(context)
        with (
            data.presence.announced([*slots, *["api"] * api]),
            start_engine(executor, slots, settings.drain_seconds, signals.hurry) as engine,
            repeating(data.tidy, 2 * data.presence.beat_seconds, "remove what dead processes have left"),
            repeating(lambda: sweep(zoo), min(_SWEEP_SECONDS, settings.upload_seconds), "free unused files"),
            delivering(data.database, settings.retry_seconds),
        ):
            yield zoo, engine


def _slots(settings: Settings, queues: Collection[Queue], fork_server: ForkServer, *, insist: bool) -> dict[Queue, int]:
    slots: dict[Queue, int] = {}
    if "cpu" in queues:
        slots |= {"cpu": settings.concurrent_jobs, "batches": _WAITING_BATCHES}
    if "gpu" in queues and settings.concurrent_gpu_jobs and has_cuda(fork_server):
        slots["gpu"] = settings.concurrent_gpu_jobs
    elif "gpu" in queues and insist:
        cause = "torch finds no CUDA device" if settings.concurrent_gpu_jobs else "BLOCKPORT_CONCURRENT_GPU_JOBS is 0"
        raise UsageError(f"This worker cannot serve the gpu queue: {cause}. Change that, or leave out `--queue gpu`.")
    return slots


def _fleet_only(what: str) -> UsageError:
    return UsageError(
        f"{what} is for a fleet. Set BLOCKPORT_DATABASE_URL and BLOCKPORT_BUCKET, or else run plain "
        "`blockport serve`, which runs the jobs itself."
    )


def _require_tokens(settings: Settings) -> None:
    if settings.is_fleet or (settings.data_dir.expanduser() / DATABASE_FILE).exists():
        with open_database(settings, create=False) as database:
            if Tokens(database).any_made():
                return
    raise UsageError(
        f"Refusing to serve {str(settings.public_url or settings.host)!r} without tokens: only a loopback address "
        f"can do without. Make one first, with the same {'settings' if settings.is_fleet else '--data-dir'}: "
        "`blockport token create NAME --rights admin --all-owners`."
    )
