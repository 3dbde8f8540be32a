"""Real `blockport serve` and `blockport worker` processes, driven over HTTP and by signals."""

import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys

import httpx
import psutil

from blockport.service.access.tokens import Tokens
from blockport.service.infra.settings import Settings
from blockport.service.storage.opening import open_database, open_storage
from support.checkpoints import EXAMPLE, ROOT
from support.service.backing import PATIENCE, wait_for

# So that a dead process of a fleet is missed, and a fault tried again, within seconds.
HASTY = {"BLOCKPORT_WORKER_TIMEOUT_SECONDS": "6", "BLOCKPORT_RETRY_SECONDS": "0.2"}


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Process:
    def __init__(self, folder, arguments, *, program=("-m", "blockport"), **variables):
        folder.mkdir(exist_ok=True)
        # The odd name checks that the path stays a path inside the database's URL.
        self.folder, self.data_dir = folder, folder / "data 100%?"
        self.variables = {"BLOCKPORT_DATA_DIR": str(self.data_dir)} | variables
        self._program, self._arguments = program, arguments
        self._frozen = []
        self.process = self.announcement = None

    @property
    def environment(self):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("BLOCKPORT_", "AWS_"))}
        hooks = {"PYTHONPATH": str(ROOT / "tests" / "support" / "hooks"), "FREEZE_FILE": str(self.folder / "freeze")}
        return inherited | hooks | self.variables

    def launch(self, *arguments):
        with (self.folder / "log").open("a") as log:
            command = [sys.executable, *self._program, *self._arguments, *arguments]
            self.process = subprocess.Popen(
                command, env=self.environment, stdout=subprocess.PIPE, stderr=log, text=True
            )
        return self

    def wait(self):
        with self.process.stdout:
            self.announcement = self.process.stdout.readline()
        assert self.announcement, self.log
        return self

    def start(self):
        return self.launch().wait()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        if self.process:
            self.kill()
            self.process.stdout.close()
        for child in self._frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()

    def command(self, *arguments, **variables):
        """Another command of blockport, with the same settings."""
        command = [sys.executable, "-m", "blockport", *map(str, arguments)]
        return subprocess.run(
            command, env=self.environment | variables, capture_output=True, text=True, timeout=PATIENCE
        )

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def events(self):
        return [json.loads(line) for line in self.log.splitlines(keepends=True) if line.endswith("}\n")]

    @property
    def scratch(self):
        return [path for pattern in ("scratch/**/*", "fleet-scratch/*/**/*") for path in _glob(self.data_dir, pattern)]

    def wait_for(self, condition):
        return wait_for(condition, lambda: self.log[-20_000:])

    def arm(self, shards=0):
        """Have the next job's process stop itself, once it has finished this many shards."""
        (self.folder / "order").write_text(str(shards))
        (self.folder / "order").rename(self.folder / "freeze")

    def frozen_child(self):
        taken, *_ = self.wait_for(lambda: list(self.folder.glob("freeze.*")))
        child = psutil.Process(int(taken.suffix[1:]))
        self._frozen.append(child)
        self.wait_for(lambda: child.status() == psutil.STATUS_STOPPED)
        taken.unlink()
        return child


def _glob(folder, pattern):
    while True:
        with contextlib.suppress(FileNotFoundError):  # A folder went while it was being listed.
            return list(folder.glob(pattern))


class Worker(Process):
    @property
    def name(self):
        return self.announcement.split()[2]


class Server(Process):
    """With `backing` it is the first process of a new fleet."""

    def __init__(self, folder, backing=None, *, arguments=("serve",), **options):
        super().__init__(folder, arguments, **(backing.new_zoo() | HASTY if backing else {}) | options)
        self.backing, self.http = backing, None

    def start(self, port=0):
        return self.launch("--port", str(port)).wait()

    def wait(self):
        address = re.search(r"http://\S+", super().wait().announcement)[0]
        headers = self.http.headers if self.http else None
        self.http = httpx.Client(base_url=address, headers=headers, timeout=PATIENCE, trust_env=False)
        return self

    def close(self):
        super().close()
        if self.http:
            self.http.close()

    def worker(self, name, **variables):
        """Of the same fleet, with a disk of its own. It has yet to be started."""
        shared = {key: value for key, value in self.variables.items() if key != "BLOCKPORT_DATA_DIR"}
        return Worker(self.folder / name, self.backing.services["worker"]["command"], **shared | variables)

    @property
    def settings(self):
        return Settings(
            **{
                name.removeprefix("BLOCKPORT_").lower(): value
                for name, value in self.variables.items()
                if name.startswith("BLOCKPORT_")
            }
        )

    def database(self):
        return open_database(self.settings, create=True)

    def storage(self):
        """A data directory's server must have been stopped."""
        return open_storage(self.settings)

    def token(self, rights, *owners):
        """Its record and its secret. With no owners it reaches all."""
        with self.database() as database:
            return Tokens(database).create("tester", rights, owners or None)

    def revoke(self, token):
        with self.database() as database:
            Tokens(database).revoke(token.id)

    @contextlib.contextmanager
    def acting_as(self, secret):
        usual = self.http.headers.copy()
        self.http.headers.pop("authorization", None)
        self.http.headers.update({"Authorization": f"Bearer {secret}"} if secret else {})
        try:
            yield self.http
        finally:
            self.http.headers = usual

    @property
    def url(self):
        return str(self.http.base_url).rstrip("/")

    @property
    def zoo_name(self):
        return self.variables["BLOCKPORT_BUCKET"].rpartition("/")[2]

    def objects(self, folder):
        paths = self.backing.store.objects(f"{self.zoo_name}/{folder}")
        return [path.removeprefix(f"{self.zoo_name}/") for path in paths]

    def sql(self, query):
        with self.backing.postgres.connect(self.zoo_name) as connection:
            cursor = connection.execute(query)
            return cursor.fetchall() if cursor.description else None

    @property
    def uploads(self):
        if self.backing:
            return list({path.split("/")[1] for path in self.objects("uploads")})
        return list((self.data_dir / "uploads").iterdir())

    @property
    def blobs(self):
        """The hashes of what is really stored. What a bucket has and the catalogue does not goes by its key."""
        if not self.backing:
            return {path.name for path in self.data_dir.glob("blobs/*/*")}
        keys = {path.rpartition("/")[0] for path in self.objects("blobs")}
        keys |= {key for (key,) in self.sql("SELECT key FROM blobs WHERE size = 0")}  # It takes no object.
        hashes = dict(self.sql("SELECT key, sha256 FROM blobs"))
        return {hashes.get(key, key) for key in keys}

    def has_stored(self, secret):
        if not self.backing:
            return any(secret.encode() in path.read_bytes() for path in self.data_dir.glob("blockport.db*"))
        tables = self.sql("SELECT schemaname || '.' || tablename FROM pg_tables WHERE schemaname IN ('public', 'dbos')")
        return any(secret in repr(self.sql(f"SELECT * FROM {table}")) for (table,) in tables)

    def upload(self, model, files, **form):
        """`files` is a list of (name, content)."""
        return self.http.post(f"/v1/models/{model}/revisions", files=[("files", file) for file in files], data=form)

    def upload_folder(self, model, folder=EXAMPLE, **form):
        response = self.upload(model, [(path.name, path.read_bytes()) for path in folder.iterdir()], **form)
        assert response.status_code == 201, response.text
        return response.json()

    def announce(self, model, *contents):
        """The files that the server lacks."""
        files = [{"sha256": hashlib.sha256(content).hexdigest(), "size": len(content)} for content in contents]
        return self.http.post(f"/v1/models/{model}/uploads", json={"files": files}).json()["missing"]

    def send_parts(self, parts, content):
        for part in parts:
            assert self.http.put(part["url"], content=content[part["offset"] :][: part["size"]]).status_code == 204

    def commit(self, model, files):
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files}
        return self.http.post(f"/v1/models/{model}/commits", json={"files": hashes})

    def convert(self, source, destination, **options):
        body = {"source": source, "destination": destination, "to": "fast-llm", "verify": False} | options
        return self.http.post(
            "/v1/conversions", json={name: value for name, value in body.items() if value is not None}
        )

    def job(self, job_id):
        return self.http.get(f"/v1/jobs/{job_id}").json()

    def finished(self, job_id):
        self.wait_for(lambda: self.job(job_id)["finished_at"])
        return self.job(job_id)

    def history(self, model):
        return [item["revision"] for item in self.http.get(f"/v1/models/{model}/revisions").json().get("items", [])]

    def files(self, model):
        """The hash of each file of the newest revision."""
        return {
            file["path"]: file["sha256"] for file in self.http.get(f"/v1/models/{model}/revisions/main").json()["files"]
        }

    def start_frozen(self, source, destination, *, on=None, shards=0, **options):
        """Start a conversion and hold it at `running` by stopping its process. Returns the id and the process."""
        (on or self).arm(shards)
        job_id = self.convert(source, destination, **options).json()["id"]
        return job_id, (on or self).frozen_child()
