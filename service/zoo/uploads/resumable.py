"""This module receives a file in parts, from `blockport push` and from Hub clients alike.

An upload is named by its model and its content, so asking again after any break finds the parts that have arrived.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass

from blockport.converters.core.options import read_options
from blockport.service.access.caller import Caller
from blockport.service.access.gate import Gate
from blockport.service.infra.errors import ConflictError, UploadError
from blockport.service.storage.blobs import Blob
from blockport.service.zoo.catalogue import Zoo
from blockport.service.zoo.commits import commit
from blockport.service.zoo.maintenance import retention
from blockport.service.zoo.maintenance.usage import require_room
from blockport.service.zoo.names import ModelName, clean_path
from blockport.service.zoo.schemas import CommitRequest, Content, MissingFile, MissingPart, Revision

PURPOSE = "upload"
_MAX_PARTS = 10_000


@dataclass(frozen=True)
class Upload:
    """These fields identify an upload, and are signed into its URLs."""

    model: str
    sha256: str
    size: int
    part_size: int

    @property
    def name(self) -> str:
        return hashlib.sha256(f"{self.model} {self.sha256} {self.size} {self.part_size}".encode()).hexdigest()

    @property
    def numbers(self) -> range:
        """An empty file has one empty part."""
        return range(1, max(1, -(-self.size // self.part_size)) + 1)

    def extent(self, number: int) -> tuple[int, int]:
        offset = (number - 1) * self.part_size
        return offset, min(self.part_size, self.size - offset)


def begin(
    zoo: Zoo, gate: Gate, caller: Caller, model: ModelName, files: Sequence[Content], *, every_part: bool = False
) -> list[MissingFile]:
    """List the parts that have yet to be sent, and hold the files that are already here for the coming revision."""
    limits = zoo.limits
    limits.check("max_files", len(files))
    limits.check("max_upload_size", sum(file.size for file in files))
    limits.check("max_unpacked_size", sum(file.size for file in files))
    sizes = {file.sha256: file.size for file in files}
    with zoo.data.database.write() as session:
        require_room(session, limits.quotas, model.owner, files)
        present = retention.within_reach(session, caller, model, sizes)
        retention.hold(session, model, present, limits.upload_seconds)

    missing = []
    for sha256, size in sizes.items():
        if sha256 in present:
            continue
        upload = Upload(model.key, sha256, size, max(limits.part_size, -(-size // _MAX_PARTS)))
        query = f"?grant={gate.sign(caller, PURPOSE, limits.upload_seconds, asdict(upload))}"
        received = set() if every_part else _received(zoo, upload)
        parts = [
            MissingPart(offset=offset, size=length, url=f"/v1/uploads/parts/{number}{query}")
            for number in upload.numbers
            if number not in received
            for offset, length in [upload.extent(number)]
        ]
        missing.append(MissingFile(sha256=sha256, size=size, parts=parts, complete_url=f"/v1/uploads/complete{query}"))
    return missing


def _received(zoo: Zoo, upload: Upload) -> set[int]:
    return {int(name) for name in zoo.data.parts.pieces(upload.name) if name.isdecimal()}


def receive_part(zoo: Zoo, upload: Upload, number: int, blocks: Iterable[bytes]) -> None:
    if number not in upload.numbers:
        raise UploadError(
            f"The upload has parts 1 to {len(upload.numbers)}, and no part {number}. Use the announced URLs."
        )
    offset, size = upload.extent(number)

    def measured() -> Iterator[bytes]:
        count = 0
        for block in blocks:
            if (count := count + len(block)) > size:
                break
            yield block
        if count != size:
            found = "more" if count > size else count
            raise UploadError(f"Part {number} must have {size:,} bytes, but has {found}. Send that part again.")

    zoo.data.parts.write_part(upload.name, number, offset, measured())


def complete(zoo: Zoo, caller: Caller, upload: Upload) -> None:
    model = ModelName.parse(upload.model)
    with zoo.data.database.read() as session:
        done = retention.within_reach(session, caller, model, [upload.sha256])
    if done:  # The answer to an earlier call was lost, or someone else sent the same file.
        zoo.data.parts.discard(upload.name)
        return
    if absent := set(upload.numbers) - _received(zoo, upload):
        raise ConflictError(
            f"The upload still lacks {len(absent)} of its parts, the first being part {min(absent)}. "
            "Announce the file again, and send the parts that the answer lists."
        )
    with zoo.data.staging() as workspace, zoo.data.parts.finish(upload.name, workspace.root) as blob:
        keep(zoo, model, blob, upload.sha256)


def keep(zoo: Zoo, model: ModelName, blob: Blob, announced: str) -> Blob:
    """Store a file that has arrived whole, for a coming revision of `model`."""
    if blob.sha256 != announced:
        raise UploadError(f"The file was announced with sha256 {announced}, but has {blob.sha256}. Send it again.")
    with zoo.data.database.write() as session:
        stored = retention.store(session, zoo.data, [blob])
        retention.hold(session, model, stored, zoo.limits.upload_seconds)
    return stored[announced]


def commit_uploaded(zoo: Zoo, caller: Caller, model: ModelName, request: CommitRequest) -> Revision:
    zoo.limits.check("max_files", len(request.files))
    with zoo.data.database.read() as session:
        present = retention.within_reach(session, caller, model, request.files.values())
    files: dict[str, Blob] = {}
    for name, sha256 in request.files.items():
        if (path := clean_path(name)) is None:
            continue
        if path in files:
            raise UploadError(f"The upload has two files named {path!r}. Rename one, or leave it out.")
        if sha256 not in present:
            raise not_uploaded(path)
        files[path] = present[sha256]
    with zoo.data.workspace() as workspace:
        return commit(
            zoo,
            workspace,
            model,
            lambda *_: files,
            caller=caller,
            message=request.message,
            options=read_options(request),
            replacing=True,
            started_from=request.parent,
        )


def not_uploaded(path: str) -> UploadError:
    return UploadError(f"The content of {path!r} has not been uploaded, or its upload has expired. Upload it again.")
