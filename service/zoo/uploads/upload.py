"""This module turns an uploaded form into a published revision."""

from collections.abc import Iterable, Iterator

from blockport.converters.core.options import ReadOptions, RevisionOptions
from blockport.service.access.caller import Caller
from blockport.service.http.bodies import as_file
from blockport.service.infra.errors import UploadError
from blockport.service.infra.limits import Limits
from blockport.service.storage.blobs import StagedBlob
from blockport.service.storage.workspace import Workspace
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.commits import commit
from blockport.service.zoo.names import ModelName, clean_path
from blockport.service.zoo.schemas import Revision
from blockport.service.zoo.uploads.archives import is_archive, may_be_archive, refuse_unread_archive, unpack
from blockport.service.zoo.uploads.form import Part


def receive_upload(
    zoo: Zoo,
    caller: Caller,
    model: ModelName,
    form: Iterable[Part],
    parent: str | None = None,
    message: str | None = None,
) -> Revision:
    with zoo.data.staging() as workspace:
        upload = _Upload(workspace, zoo.limits)
        for part in form:
            upload.take(part)
        files = upload.checkpoint_files()
        return commit(
            zoo,
            workspace,
            model,
            lambda *_: files,
            caller=caller,
            message=message,
            options=upload.options,
            replacing=True,
            started_from=parent,
        )


class _Upload:
    def __init__(self, workspace: Workspace, limits: Limits) -> None:
        self.options = ReadOptions()
        self._workspace = workspace
        self._limits = limits
        self._files: dict[str, StagedBlob] = {}
        self._size = 0
        self._archive: str | None = None

    def take(self, part: Part) -> None:
        if part.field in RevisionOptions.model_fields:
            text = as_file(part.content).read(64).decode(errors="replace")
            self.options = ReadOptions.parse(**dict(self.options) | {part.field: text or None})
        elif part.field != "files":
            known = " and ".join(f"`{name}`" for name in ("files", *RevisionOptions.model_fields))
            raise UploadError(f"The form has an unknown field {part.field!r}. Send only {known}.")
        elif not part.filename:
            raise UploadError("A `files` part has no file name. With curl, put `@` before the path: `-F files=@PATH`.")
        elif self._archive is not None:
            raise UploadError(
                f"{part.filename!r} follows the archive {self._archive!r}. Send one archive, or a checkpoint's files."
            )
        elif self._files or not may_be_archive(part.filename):
            self._add(part.filename, part.content)
        elif is_archive(part.filename, content := as_file(part.content)):
            self._archive = part.filename
            unpack(part.filename, content, self._workspace.root, self._limits, self._add)
        else:
            self._add(part.filename, iter(content.read1, b""))

    def checkpoint_files(self) -> dict[str, StagedBlob]:
        """Return the files by their paths, without the folders that enclose them all."""
        files = self._files
        if not files:
            raise UploadError("The upload holds no files. Send a checkpoint's files, or one archive, as `files`.")
        if len(files) == 1:
            ((name, blob),) = files.items()
            refuse_unread_archive(name, b"".join(self._workspace.blobs.read(blob, 0, min(blob.size, 8))))
        while len({path.partition("/")[:2] for path in files}) == 1 and "/" in next(iter(files)):
            files = {path.partition("/")[2]: blob for path, blob in files.items()}
        return files

    def _add(self, name: str, content: Iterable[bytes | memoryview]) -> None:
        path = clean_path(name)
        if path is None:
            return
        if path in self._files:
            raise UploadError(f"The upload has two files named {path!r}. Rename one, or leave it out.")
        self._limits.check("max_files", len(self._files) + 1)
        self._files[path] = self._workspace.stage(self._counted(content))

    def _counted(self, blocks: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
        for block in blocks:
            self._size += len(block)
            self._limits.check("max_unpacked_size", self._size)
            yield block
