"""`blockport.Client` uses a server from Python."""

import datetime
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from blockport.converters.core.options import Progress, ReadOptions, StrPath, dtype_name
from blockport.converters.formats.reading import ConfigArgument, config_document
from blockport.converters.io.documents import read_document
from blockport.converters.io.source import LocalSource
from blockport.service.client import transfer
from blockport.service.client.connection import Connection
from blockport.service.client.jobs import RemoteJob, fetch_state, job_url, start_job
from blockport.service.client.transfer import Transfer
from blockport.service.zoo.names import ModelName
from blockport.service.zoo.schemas import Revision

if TYPE_CHECKING:
    from blockport.model.config import ModelConfig
    from blockport.service.jobs.engine.schemas import JobState, Result
    from blockport.service.jobs.kinds.batch.schemas import BatchResult
    from blockport.service.jobs.kinds.conversion.schemas import ConversionResult
    from blockport.service.jobs.kinds.diff.job import DiffResult
    from blockport.service.jobs.kinds.hub.job import ExportResult, ImportResult
    from blockport.service.jobs.kinds.parity.job import ParityResult

Date = datetime.date | str
Choices = str | Sequence[str] | Mapping[Any, str]

_PAGE = 200


class Client:
    """A client moves models to and from a server, and starts jobs there. Threads may share one.

    `token` defaults to BLOCKPORT_TOKEN. A model is named `owner/name`, and one that is read may end in `@revision`.
    An option of a job that is left as None takes the server's default.
    """

    def __init__(self, url: str, token: str | None = None) -> None:
        self._connection = Connection(url, os.environ.get("BLOCKPORT_TOKEN") if token is None else token)

    def __repr__(self) -> str:
        return f"Client({self._connection.url!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def push(
        self,
        source: StrPath,
        model: str,
        *,
        message: str | None = None,
        code_date: Date | None = None,
        config: ConfigArgument = None,
        parent: str | None = None,
        progress: Progress | None = None,
    ) -> Transfer:
        """Make the checkpoint in a folder the model's newest revision. Call it again to resume.

        `config` describes weights that store no architecture, and becomes the revision's config.json.
        """
        name = ModelName.parse(model)
        options = ReadOptions.parse(code_date=code_date, source_config=config_document(config))
        return transfer.push(
            self._connection, Path(source), name, options=options, message=message, parent=parent, progress=progress
        )

    def pull(
        self, reference: str, destination: StrPath, *, overwrite: bool = False, progress: Progress | None = None
    ) -> Transfer:
        """Put a revision's files into a folder. Call it again to resume."""
        return transfer.pull(self._connection, reference, Path(destination), overwrite=overwrite, progress=progress)

    def revision(self, reference: str) -> Revision:
        """Describe a revision: its files, architecture, lineage and reports."""
        return self._connection.revision(reference)

    def convert(
        self,
        source: str,
        destination: str,
        *,
        to: str,
        verify: bool | None = None,
        full_run: bool | None = None,
        reference: str | None = None,
        device: str | None = None,
        dtype: object = None,
        max_shard_size: int | str | None = None,
        code_date: Date | None = None,
        keep_optimizer: bool | None = None,
        standalone: bool | None = None,
        text_only: bool | None = None,
        tokenizer: str | None = None,
        context_length: int | None = None,
        adapter: str | None = None,
        source_config: ConfigArgument = None,
    ) -> "RemoteJob[ConversionResult]":
        """Start a conversion, whose output becomes a revision of `destination`. A server verifies by default."""
        return self._start("conversions", locals())

    def edit(
        self,
        source: str,
        destination: str,
        *,
        to: str | None = None,
        drop_blocks: str | int | Iterable[int | str] | None = None,
        replace: Choices | None = None,
        select: Choices | None = None,
        vocab_size: int | None = None,
        config: "ModelConfig | Mapping[str, Any] | StrPath | None" = None,
        derive: bool | None = None,
        seed: int | None = None,
        check: bool | None = None,
        device: str | None = None,
        dtype: object = None,
        max_shard_size: int | str | None = None,
        code_date: Date | None = None,
        standalone: bool | None = None,
        tokenizer: str | None = None,
        context_length: int | None = None,
        source_config: ConfigArgument = None,
        text_only: bool | None = None,
    ) -> "RemoteJob[ConversionResult]":
        """Start an edit, as `blockport.edit` makes one. A `config` that is a path is read on this machine."""
        if isinstance(config, str | os.PathLike):
            config = read_document(LocalSource(Path(config)))
        return self._start("edits", locals())

    def verify(
        self,
        source: str,
        other: str | None = None,
        *,
        reference: str | None = None,
        kernels: bool | None = None,
        full_run: bool | None = None,
        device: str | None = None,
        code_date: Date | None = None,
        source_config: ConfigArgument = None,
    ) -> "RemoteJob[ParityResult]":
        """Start comparing a revision's logits with those of another, with recorded ones, or with transformers'."""
        return self._start("parity-checks", locals())

    def diff(
        self,
        first: str,
        second: str,
        *,
        code_date: Date | None = None,
        source_config: ConfigArgument = None,
        text_only: bool | None = None,
    ) -> "RemoteJob[DiffResult]":
        """Start listing what differs between two revisions. The job succeeds whether or not anything does."""
        return self._start("diffs", locals())

    def batch(
        self,
        models: str | Sequence[str] | None = None,
        *,
        destination: str,
        to: str | Sequence[str],
        folder: StrPath | None = None,
        suffix: str | None = None,
        include: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        latest: bool | None = None,
        include_unfinished: bool | None = None,
        reference: str | None = None,
        verify: bool | None = None,
        full_run: bool | None = None,
        device: str | None = None,
        dtype: object = None,
        max_shard_size: int | str | None = None,
        code_date: Date | None = None,
        code_dates: Mapping[str, Date] | None = None,
        keep_optimizer: bool | None = None,
        standalone: bool | None = None,
        text_only: bool | None = None,
        tokenizer: str | None = None,
        context_length: int | None = None,
        source_config: ConfigArgument = None,
    ) -> "RemoteJob[BatchResult]":
        """Start converting `models`, such as `team/*`, or a `folder` of the server. `destination` is an owner."""
        models, include, exclude = ([each] if isinstance(each, str) else each for each in (models, include, exclude))
        return self._start("batches", locals())

    def import_model(
        self, source: str, destination: str, *, code_date: Date | None = None
    ) -> "RemoteJob[ImportResult]":
        """Start fetching a model from the server's Hub."""
        return self._start("imports", locals())

    def export_model(
        self, source: str, destination: str, *, private: bool | None = None, message: str | None = None
    ) -> "RemoteJob[ExportResult]":
        """Start committing a revision's files to a model on the server's Hub."""
        return self._start("exports", locals())

    def job(self, job_id: str) -> "RemoteJob[Result]":
        return RemoteJob(self._connection, fetch_state(self._connection, "GET", job_url(job_id)))

    def jobs(
        self,
        *,
        status: str | None = None,
        owner: str | None = None,
        kind: str | None = None,
        parent: str | None = None,
    ) -> "Iterator[JobState]":
        """Yield the jobs that the token can see, newest first. Their reports lack the lists of tensors."""
        from blockport.service.http.paging import Page
        from blockport.service.jobs.engine.schemas import JobState

        query = {"status": status, "owner": owner, "kind": kind, "parent": parent, "limit": _PAGE, "summary": True}
        while True:
            page = self._connection.call(Page[JobState], "GET", "/v1/jobs", query=query)
            yield from page.items
            if page.next_cursor is None:
                return
            query["cursor"] = page.next_cursor

    def _start(self, route: str, arguments: Mapping[str, Any]) -> RemoteJob[Any]:
        """Start a job whose request has the same fields as the calling method has arguments."""
        fields = {name: value for name, value in arguments.items() if name != "self"}
        if fields.get("dtype") is not None:
            fields["dtype"] = dtype_name(fields["dtype"])
        fields["source_config"] = config_document(fields.get("source_config"))  # A path is read on this machine.
        return start_job(self._connection, route, **fields)
