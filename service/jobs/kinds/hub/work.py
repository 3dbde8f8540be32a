"""This part of an import or export runs in the child process, so it imports no web framework and no database."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from blockport.converters.core.options import ReadOptions
from blockport.converters.formats.hub_files import needed_files, shadowing_files
from blockport.converters.io import hub
from blockport.converters.io.hub_requests import hub_requests
from blockport.converters.io.processes.child import Parent
from blockport.converters.io.source import Source
from blockport.errors import BlockportError, CheckpointError
from blockport.service.infra.limits import Limits
from blockport.service.storage.blobs import Blob
from blockport.service.storage.tensor_lists import Survey
from blockport.service.storage.workspace import Workspace

_TIMEOUTS = ("HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT")


@dataclass(frozen=True)
class Hub:
    """This record reaches the child through a pipe, so the token is in no command line and no stored request."""

    endpoint: str
    token: str | None = field(repr=False)


@dataclass(frozen=True)
class Fetched:
    model: hub.HubModel
    """Its revision is the commit that was fetched."""
    files: dict[str, Blob]
    architecture: Survey | str


@dataclass(frozen=True)
class Sent:
    commit: str
    removed: list[str]


def fetch(
    remote: Hub,
    source: str,
    options: ReadOptions,
    limits: Limits,
    workspace: Workspace,
    parent: Parent,
) -> Fetched:
    """Each file goes to the store as it arrives, so scratch space holds one at a time.

    The parent is asked for the files that earlier runs fetched from the same commit, and then to keep each new one.
    """
    files: dict[str, Blob] = {}
    model, downloads = hub.HubModel.parse(source), workspace.root / "downloads"
    parent.report("downloading", 0, 0)
    with _client(remote, workspace) as token, hub_requests(model, CheckpointError):
        commit = hub.HubCommit(model, remote.endpoint, token)
        names = needed_files(commit, downloads, text_only=True)
        limits.check("max_files", len(names))
        fetched = replace(commit.model, revision=commit.id)
        finished: dict[str, Blob] = parent.ask(str(fetched))
        for name in names:
            if name in finished:
                files[name] = finished[name]
            else:
                blob = workspace.blobs.stage_file(workspace.root, commit.fetch(name, downloads))
                files[name] = parent.ask(str(fetched), (name, blob))
            limits.check("max_unpacked_size", sum(blob.size for blob in files.values()))
            parent.report("downloading", len(files), len(names))
    folder = workspace.assemble(source, files)
    limits.check_documents(folder)
    return Fetched(fetched, files, workspace.describe(folder, options))


def send(
    remote: Hub,
    destination: str,
    private: bool,
    message: str,
    workspace: Workspace,
    folder: Source,
    parent: Parent,
) -> Sent:
    parent.report("uploading", 0, 1)
    with _client(remote, workspace) as token:
        commit, removed = hub.upload(
            folder,
            destination,
            shadowing_files,
            endpoint=remote.endpoint,
            token=token,
            private=private,
            message=message,
            before_commit=parent.ask,
        )
    return Sent(commit, removed)


@contextmanager
def _client(remote: Hub, workspace: Workspace) -> Iterator[hub.Token]:
    """Hide the login and caches of the server's user from the Hub's client, and our token and paths from users."""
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
        said = str(error).replace(f"{workspace.root}/", "")  # The client's own words may name what it was writing.
        error.args = (said.replace(remote.token, "[hidden]") if remote.token else said,)
        raise
