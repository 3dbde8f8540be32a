"""This part of an import or export runs in the child process, so it imports no web framework and no database."""

import datetime
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from blockport.converters.core.report import Inspection
from blockport.converters.io import hub
from blockport.converters.io.processes.child import Parent
from blockport.errors import BlockportError
from blockport.service.infra.limits import Limits
from blockport.service.storage.blobs import StagedBlob
from blockport.service.storage.workspace import Workspace

_TIMEOUTS = ("HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT")


@dataclass(frozen=True)
class Hub:
    """This record reaches the child through a pipe, so the token is in no command line and no stored request."""

    endpoint: str
    token: str | None = field(repr=False)


@dataclass(frozen=True)
class Fetched:
    commit: str
    files: dict[str, StagedBlob]
    architecture: Inspection | str


@dataclass(frozen=True)
class Sent:
    commit: str
    removed: list[str]


def fetch(
    remote: Hub,
    source: str,
    code_date: datetime.date | None,
    limits: Limits,
    workspace: Workspace,
    folder: Path,
    parent: Parent,
) -> Fetched:
    """Each file goes to the store as it arrives, so scratch space holds one at a time."""
    files: dict[str, StagedBlob] = {}

    def store(name: str, total: int) -> None:
        limits.check("max_files", total)
        files[name] = workspace.blobs.stage_file(workspace.root, folder / name)
        limits.check("max_unpacked_size", sum(blob.size for blob in files.values()))
        parent.report("downloading", len(files), total)

    parent.report("downloading", 0, 0)
    with _client(remote, workspace) as token:
        commit = hub.download(source, folder, endpoint=remote.endpoint, token=token, arrived=store).commit
    shutil.rmtree(folder / ".cache", ignore_errors=True)
    workspace.place(folder, files)
    limits.check_documents(folder)
    return Fetched(commit, files, workspace.describe(folder, code_date))


def send(
    remote: Hub,
    destination: str,
    private: bool,
    message: str,
    workspace: Workspace,
    folder: Path,
    parent: Parent,
) -> Sent:
    removed: list[str] = []
    parent.report("uploading", 0, 1)
    with _client(remote, workspace) as token:
        commit = hub.upload(
            folder,
            destination,
            endpoint=remote.endpoint,
            token=token,
            private=private,
            message=message,
            before_commit=parent.ask,
            removed=removed.extend,
        )
    return Sent(commit, removed)


@contextmanager
def _client(remote: Hub, workspace: Workspace) -> Iterator[hub.Token]:
    """Hide the login and caches of the server's user from the Hub's client, and keep the token out of its errors."""
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGINGFACE_", "HUGGING_FACE_"))]:
        if name not in _TIMEOUTS:
            del os.environ[name]
    os.environ.update(
        HF_ENDPOINT=remote.endpoint,
        HF_HOME=str(workspace.root / "hub-client"),
        HF_HUB_DISABLE_PROGRESS_BARS="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_VERBOSITY="critical",
    )
    try:
        yield remote.token or False
    except BlockportError as error:
        if remote.token:
            error.args = (str(error).replace(remote.token, "[hidden]"),)
        raise
