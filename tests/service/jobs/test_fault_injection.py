"""Conversions on three workers while everything around them breaks.

BLOCKPORT_FAULT_JOBS and BLOCKPORT_FAULT_SEED set the length and the order. `make test-faults` runs 100.
"""

import contextlib
import hashlib
import io
import os
import random
import signal
import subprocess
import tarfile
import time

import httpx
import psutil
import pytest

import blockport
from blockport.converters.core.report import REPORT_FILE
from support.checkpoints import EXAMPLE
from support.service.backing import Backing, free_port, wait_for
from support.service.processes import Server

JOBS = int(os.environ.get("BLOCKPORT_FAULT_JOBS", 24))
SEED = int(os.environ.get("BLOCKPORT_FAULT_SEED", 0))
JOBS_PER_FAULT = 4
TARGETS = ("fast-llm", "fast-llm-0.3", "blockport")
# No two are equal, so none is answered with the output of another.
RECIPES = [{"to": TARGETS[number % 3], "max_shard_size": 9_000 + 97 * number} for number in range(JOBS)]


@contextlib.contextmanager
def no_room_for_folders(disk):
    """A full tmpfs, unlike a full disk, still has room for folders until it runs out of inodes."""
    usual = os.statvfs(disk)
    subprocess.run(["mount", "-o", f"remount,nr_inodes={usual.f_files - usual.f_ffree}", disk], check=True)
    yield
    subprocess.run(["mount", "-o", f"remount,nr_inodes={usual.f_files}", disk], check=True)


class Fleet:
    """Each fault is a context: broken inside it, and mended after."""

    def __init__(self, backing, folder, disk, stack):
        self.backing, self.disk, self.port, self.accepted = backing, disk, free_port(), []
        self.api = Server(folder, backing, arguments=backing.services["api"]["command"])
        self.workers = [self.api.worker("a", BLOCKPORT_DATA_DIR=str(disk)), self.api.worker("b"), self.api.worker("c")]
        self.workers[0].data_dir = disk
        for process in (self.api, *self.workers):
            stack.enter_context(contextlib.closing(process))
        secret = self.api.command("token", "create", "admin", "--rights", "admin", "--all-owners").stdout.strip()
        for process in [self.api.launch("--port", str(self.port)), *(worker.launch() for worker in self.workers)]:
            process.wait()
        self.api.http.headers["Authorization"] = f"Bearer {secret}"

    def catch(self, rng):
        """Submit jobs, and hold some between two shards. Returns those workers, each with the job's process."""
        for worker in self.workers:
            worker.arm(shards=rng.randint(1, 4))
        self.submit(JOBS_PER_FAULT - 1)
        wait_for(lambda: any(list(each.folder.glob("freeze.*")) for each in self.workers))
        for worker in self.workers:
            (worker.folder / "freeze").unlink(missing_ok=True)
        caught = []
        for worker in self.workers:
            for order in worker.folder.glob("freeze.*"):
                with contextlib.suppress(psutil.NoSuchProcess):  # It had resumed, with fewer shards left than that.
                    caught.append((worker, worker.frozen_child()))
                order.unlink(missing_ok=True)
        return caught

    def submit(self, count):
        def post():
            with contextlib.suppress(httpx.TransportError):
                response = self.api.convert("team/old", f"out/{len(self.accepted)}", **RECIPES[len(self.accepted)])
                assert response.status_code in (202, 503), response.text
                return response.is_success and response.json()["id"]

        for _ in range(min(count, JOBS - len(self.accepted))):
            self.accepted.append(wait_for(post))

    def kill_a_worker(self, worker):
        worker.kill()
        yield
        worker.start()

    def kill_the_api(self, _):
        self.api.kill()
        yield
        self.api.start(self.port)

    def pause_a_worker(self, worker):
        worker.process.send_signal(signal.SIGSTOP)
        yield
        wait_for(lambda: not self.api.sql(f"SELECT id FROM jobs WHERE status = 'running' AND worker = '{worker.name}'"))
        worker.process.send_signal(signal.SIGCONT)

    def _restart(self, service, cause):
        service.kill()
        yield
        assert cause in self.api.http.get("/readyz").json()["detail"]
        time.sleep(8)  # Longer than it takes for a silent worker to count as dead.
        service.start()
        service.wait()

    def restart_postgres(self, _):
        return self._restart(self.backing.postgres, "database")

    def restart_the_store(self, _):
        return self._restart(self.backing.store, "bucket")

    def fill_a_disk(self, _):
        yield
        # These jobs need only an empty folder on the disk, so none may end and give its folder back.
        for job_id in self.accepted:
            self.api.finished(job_id)
        wait_for(lambda: not self.workers[0].scratch)
        seen = self.workers[0].log.count("disk is full")
        with no_room_for_folders(self.disk):
            # The others must not take the job from the worker with that disk.
            for worker in self.workers[1:]:
                worker.process.send_signal(signal.SIGSTOP)
            self.submit(1)
            wait_for(lambda: self.workers[0].log.count("disk is full") > seen)
            for worker in self.workers[1:]:
                worker.process.send_signal(signal.SIGCONT)
            time.sleep(1)


@pytest.mark.slow
def test_no_job_is_lost_and_nothing_is_published_twice_or_left_behind(small_disk, tmp_path):
    rng = random.Random(SEED)
    with Backing(warm=False) as backing, contextlib.ExitStack() as stack:
        fleet = Fleet(backing, tmp_path, small_disk, stack)
        api, backing.store.warm = fleet.api, True
        api.upload_folder("team/old")
        faults = [fleet.kill_a_worker, fleet.kill_the_api, fleet.pause_a_worker]
        faults += [fleet.restart_postgres, fleet.restart_the_store, fleet.fill_a_disk]
        schedule = [fault for _ in range(JOBS) for fault in rng.sample(faults, len(faults))][: JOBS // JOBS_PER_FAULT]
        for number, fault in enumerate(schedule, 1):
            caught = fleet.catch(rng)
            with contextlib.contextmanager(fault)(rng.choice([worker for worker, _ in caught] or fleet.workers)):
                for _, child in caught:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.resume()
            fleet.submit(number * JOBS_PER_FAULT - len(fleet.accepted))
        fleet.submit(JOBS)

        jobs = [api.finished(job_id) for job_id in fleet.accepted]
        assert [job["error"] for job in jobs] == [None] * JOBS
        kept = set(api.files("team/old").values())
        for number, (job, recipe) in enumerate(zip(jobs, RECIPES, strict=True)):
            assert api.history(f"out/{number}") == [job["result"]["revision"]]
            blockport.convert(EXAMPLE, local := tmp_path / "undisturbed", overwrite=True, **recipe)
            expected = {path.name: path.read_bytes() for path in local.iterdir() if path.name != REPORT_FILE}
            with tarfile.open(fileobj=io.BytesIO(api.http.get(job["result"]["archive_url"]).content)) as archive:
                assert {member.name: archive.extractfile(member).read() for member in archive} == expected
            kept |= {hashlib.sha256(content).hexdigest() for content in expected.values()}

        processes = (api, *fleet.workers)
        wait_for(lambda: api.blobs == kept and not any(each.scratch for each in processes), lambda: api.blobs ^ kept)
        assert api.uploads == api.sql("SELECT * FROM job_shards") == api.sql("SELECT * FROM pins") == []
        assert api.command("storage", "check").returncode == 0
        assert [each.process.poll() for each in processes] == [None] * 4
        logs = "".join(each.log for each in processes)
        for sign in ("resumes after", "died or stopped answering", "has moved to another worker", "disk is full"):
            assert sign in logs
        assert "The database failed" in logs
        assert "The bucket failed" in logs
        assert [event for each in processes for event in each.events if "exception" in event] == []
