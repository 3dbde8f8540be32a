"""These limits bound how much a request may ask for."""

from typing import Annotated, Literal

from pydantic import BaseModel, ByteSize, Field, field_validator
from pydantic_settings import NoDecode

from blockport.converters.containers.folder import INDEX_FILE
from blockport.converters.containers.safetensors import MAX_HEADER_BYTES
from blockport.converters.core.options import PositiveSize, Size
from blockport.converters.formats import registry
from blockport.converters.io.documents import MAX_DEPTH, MAX_DOCUMENT_BYTES, read_document
from blockport.converters.io.source import Source
from blockport.errors import ConfigError
from blockport.service.infra.errors import QueueFullError, TooLargeError
from blockport.service.infra.names import NAME

Limit = Literal[
    "max_upload_size",
    "max_unpacked_size",
    "max_files",
    "max_header_size",
    "max_config_size",
    "max_nesting",
    "max_request_size",
    "max_queued_jobs",
]
_UNITS_AND_ADVICE: dict[Limit, tuple[str, str]] = {
    "max_upload_size": ("bytes in an upload", "Leave out files that the model does not need"),
    "max_unpacked_size": ("bytes in a revision's files", "Leave out files that the model does not need"),
    "max_files": ("files in an upload", "Send only the checkpoint's own files"),
    "max_header_size": ("bytes in a safetensors header", "Split the tensors over more files"),
    "max_config_size": ("bytes in a config", "Shorten the config"),
    "max_nesting": ("levels of nesting", "Use fewer levels"),
    "max_request_size": ("bytes in a request that carries no files", "Send a shorter request"),
    "max_queued_jobs": ("queued jobs of one owner", "Wait for some to end"),
}
_CEILINGS = {"max_header_size": MAX_HEADER_BYTES, "max_config_size": MAX_DOCUMENT_BYTES, "max_nesting": MAX_DEPTH}


class Limits(BaseModel):
    max_upload_size: PositiveSize = ByteSize(4 * 10**12)
    max_unpacked_size: PositiveSize = ByteSize(4 * 10**12)
    max_files: int = Field(default=100_000, gt=0)
    max_request_size: PositiveSize = ByteSize(32 * 10**6)
    max_queued_jobs: int = Field(default=10_000, gt=0)
    # The readers go no further than these three defaults, so they can only be lowered.
    max_header_size: PositiveSize = Field(default=ByteSize(MAX_HEADER_BYTES), le=MAX_HEADER_BYTES)
    max_config_size: PositiveSize = Field(default=ByteSize(MAX_DOCUMENT_BYTES), le=MAX_DOCUMENT_BYTES)
    max_nesting: int = Field(default=MAX_DEPTH, gt=0, le=MAX_DEPTH)

    part_size: PositiveSize = Field(default=ByteSize(64 * 2**20), ge=1024)
    upload_seconds: int = Field(default=24 * 3600, gt=0, le=365 * 24 * 3600)

    quotas: Annotated[dict[str, Size], NoDecode] = {}

    @field_validator("quotas", mode="before")
    @classmethod
    def _sizes_by_owner(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        pairs = [entry.partition("=") for entry in value.split(",") if entry.strip()]
        quotas = {owner.strip().lower(): size.strip() for owner, _, size in pairs}
        if len(quotas) < len(pairs) or not all(
            size and (each == "*" or NAME.fullmatch(each)) for each, size in quotas.items()
        ):
            raise ValueError("Name each owner once, with its size, as in team=2TB,*=500GB")
        return quotas

    def check(self, limit: Limit, amount: int, where: str = "") -> None:
        """Refuse an amount above the limit. `where` names the file that has it."""
        if amount <= (most := getattr(self, limit)):
            return
        units, advice = _UNITS_AND_ADVICE[limit]
        if most != _CEILINGS.get(limit):
            advice += ", or ask the server's operator to raise the limit"
        raise (QueueFullError if limit == "max_queued_jobs" else TooLargeError)(
            f"{where}{': ' if where else ''}This server takes at most {most:,} {units} (BLOCKPORT_{limit.upper()}). "
            f"{advice}."
        )

    def check_documents(self, folder: Source) -> None:
        """Refuse a checkpoint whose headers or configs are past a limit, before any reader loads them."""
        for path in (folder / name for name in folder.names() if name.endswith(".safetensors")):
            if not path.is_file():
                continue
            file = path.file()
            length = int.from_bytes(file.read(0, 8), "little")
            # A length past the end of the file is damage, which the reader describes better.
            if length < file.size:
                self.check("max_header_size", length, path.name)
        for path in (folder / name for name in (*registry.config_files(), INDEX_FILE) if (folder / name).is_file()):
            self.check("max_config_size", path.file().size, path.name)
            if self.max_nesting < MAX_DEPTH:
                self.check("max_nesting", _depth(path), path.name)


def _depth(config: Source) -> int:
    try:
        level: list[object] = [read_document(config)]
    except ConfigError:  # The reader will refuse it too.
        return 0
    depth = 0
    while nests := [
        each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
    ]:
        level, depth = [item for nest in nests for item in nest], depth + 1
    return depth
