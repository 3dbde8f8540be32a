"""Real Postgres and a real S3 server on loopback, started as docker-compose.yml describes them."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import psycopg
from obstore.exceptions import BaseError
from obstore.store import S3Store

from support.checkpoints import ROOT, lacking

PATIENCE = 120


def program(name):
    folder = os.environ.get("BLOCKPORT_SERVERS")
    if not (folder and (found := shutil.which(name, path=folder))):
        lacking(f"Set BLOCKPORT_SERVERS to a folder with Postgres, SeaweedFS and docker-compose. `{name}` is missing.")
    return found


def wait_for(condition, explain=lambda: "", seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.02)
    return value


def free_port():
    """From below the range that the system hands out, so that it is still free after a restart."""
    while True:
        port = 10_000 + secrets.randbelow(20_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def compose_config(*options, **variables):
    """Nothing of the developer's own .env or environment is used."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(ROOT / "docker-compose.yml", folder)
        Path(folder, ".env").write_text("".join(f"{name}='{value}'\n" for name, value in variables.items()))
        command = [program("docker-compose"), *options, "config", "--format", "json"]
        return subprocess.run(command, cwd=folder, env={"HOME": folder}, capture_output=True, text=True)


class _Service:
    process = None

    def __init__(self, definition):
        self.definition, self.variables = definition, definition["environment"]
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="blockport-")), free_port()

    def launch(self, command, **options):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, **options)

    def wait(self):
        def started():
            assert self.process.poll() is None, (self.folder / "log").read_text()
            return self.is_ready()

        wait_for(started, (self.folder / "log").read_text)

    def close(self):
        if self.process:
            self.kill()
        shutil.rmtree(self.folder)


class Postgres(_Service):
    # It refuses to run as root.
    user = "nobody" if os.geteuid() == 0 else None

    def start(self):
        data = self.folder / "data"
        if not data.exists():
            if self.user:
                shutil.chown(self.folder, self.user)
            (self.folder / "password").write_text(self.variables["POSTGRES_PASSWORD"])
            options = ["--username", self.variables["POSTGRES_USER"], "--pwfile=password", "--auth=scram-sha-256"]
            self.launch([program("initdb"), "-D", data, "--encoding=UTF8", "--no-sync", *options], user=self.user)
            assert self.process.wait() == 0, (self.folder / "log").read_text()
        name, *arguments = self.definition["command"]
        here = ["-D", data, "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self.launch([program(name), *arguments, *here], user=self.user)

    def is_ready(self):
        _, name, *arguments = self.definition["healthcheck"]["test"]
        return (
            subprocess.run([program(name), *arguments, "--port", str(self.port)], capture_output=True).returncode == 0
        )

    def kill(self):
        """Every process ends at once and without a checkpoint, so the next start is a crash recovery."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def connect(self, database="postgres"):
        user, password = self.variables["POSTGRES_USER"], self.variables["POSTGRES_PASSWORD"]
        return psycopg.connect(
            host="127.0.0.1", port=self.port, user=user, password=password, dbname=database, autocommit=True
        )


class Store(_Service):
    def __init__(self, definition):
        super().__init__(definition)
        names = ("master.port", "volume.port", "filer.port")
        self._ports = {"s3.port": self.port} | {name: free_port() for name in names}
        self._ports |= {f"{name}.grpc": free_port() for name in self._ports}
        self.client = S3Store(
            "blockport",
            endpoint=f"http://127.0.0.1:{self.port}",
            access_key_id=self.variables["AWS_ACCESS_KEY_ID"],
            secret_access_key=self.variables["AWS_SECRET_ACCESS_KEY"],
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def start(self):
        # Of two values for a flag, the later counts.
        here = [f"-dir={self.folder}", "-s3.ip.bind=127.0.0.1", "-volume.minFreeSpace=0"]
        here += [f"-{name}={port}" for name, port in self._ports.items()]
        self.launch(
            [program("weed"), *self.definition["command"], *here], env=self.variables | {"TMPDIR": str(self.folder)}
        )

    def is_ready(self):
        with contextlib.suppress(httpx.HTTPError, BaseError):
            url = self.definition["healthcheck"]["test"][-1].replace(":8333", f":{self.port}")
            httpx.get(url, trust_env=False).raise_for_status()
            return not self.warm or self.client.put("ready", bytes(100_000))
        return False

    def kill(self):
        self.process.kill()
        self.process.wait()
        for port in self._ports.values():
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()

    def objects(self, prefix):
        return [each["path"] for page in self.client.list(prefix) for each in page]


class Backing:
    def __init__(self, *, warm=True):
        """Unless `warm`, the store has only passed its health check, as when compose starts the API."""
        # A password with everything that a URL or a shell would take for its own.
        password, key = f"p@ss/:#%? {secrets.token_hex(8)}", secrets.token_hex(24)
        done = compose_config(BLOCKPORT_DATABASE_PASSWORD=password, BLOCKPORT_S3_SECRET_ACCESS_KEY=key)
        assert done.returncode == 0, done.stderr
        self.services = json.loads(done.stdout)["services"]
        self.postgres, self.store = Postgres(self.services["postgres"]), Store(self.services["store"])
        self.store.warm = warm

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.push(self)
            for service in (self.store, self.postgres):
                service.start()
            for service in (self.postgres, self.store):
                service.wait()
            stack.pop_all()
        return self

    def __exit__(self, *_):
        self.postgres.close()
        self.store.close()

    def new_zoo(self):
        """The variables that the compose file gives the API, for a database and a folder of the bucket of their own."""
        name = f"zoo_{secrets.token_hex(4)}"
        with self.postgres.connect() as connection:
            connection.execute(f"CREATE DATABASE {name}")
        places = {
            f"postgres:5432/{self.postgres.variables['POSTGRES_DB']}": f"127.0.0.1:{self.postgres.port}/{name}",
            "store:8333": f"127.0.0.1:{self.store.port}",
            "s3://blockport": f"s3://blockport/{name}",
        }
        variables = dict(self.services["api"]["environment"])
        for there, here in places.items():
            (variable,) = (variable for variable, value in variables.items() if value.endswith(there))
            variables[variable] = variables[variable].replace(there, here)
        return variables
