"""This module reads a folder that torch.distributed.checkpoint wrote.

Its `.metadata` lists each tensor's chunks, and the byte range of each. A range holds one whole `torch.save`.
"""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from blockport.converters.containers.base import refuse_lfs_pointer
from blockport.converters.containers.pytorch.archives import Span
from blockport.converters.containers.pytorch.pickles import PickleError, Record, read_pickle
from blockport.converters.containers.pytorch.saved import SAVE_AGAIN, Saved, are_counts, is_tensor_name
from blockport.converters.io.files import COPY_AGAIN, ONE_SAVE, SourceFile
from blockport.converters.io.source import Source
from blockport.converters.tensors.lazy import LazyTensor
from blockport.converters.tensors.sequence import in_order
from blockport.converters.tensors.shards import Chunk, assemble
from blockport.errors import CheckpointError
from blockport.model.config.initialization import Shape

METADATA_FILE = ".metadata"
_MAX_METADATA_BYTES = 256 << 20
_REMOTE_THREADS = 16


@dataclass(frozen=True, slots=True)
class _Range:
    file: str
    start: int
    size: int


class DistributedSave:
    """Only what is asked for is opened, so a reader that leaves the optimizer behind never touches its chunks."""

    def __init__(self, folder: Source) -> None:
        self._folder, self._path = folder, folder / METADATA_FILE
        self._files: dict[str, SourceFile] = {}
        self._unclaimed: dict[str, int] = {}
        match self._attributes(self._read_metadata()):
            case {"state_dict_metadata": dict(entries), "storage_data": dict(ranges)} if all(
                map(is_tensor_name, entries)
            ):
                self._entries = {name: self._attributes(entry) for name, entry in entries.items()}
                self._ranges = dict(self._range(index, place) for index, place in ranges.items())
            case _:
                raise self._damaged("the list of its contents")

    @property
    def tensor_names(self) -> list[str]:
        return [name for name, entry in self._entries.items() if "chunks" in entry]

    @property
    def object_names(self) -> list[str]:
        """These entries hold any other Python value, such as a step count or a config."""
        return [name for name, entry in self._entries.items() if "chunks" not in entry]

    @property
    def files(self) -> list[str]:
        return [METADATA_FILE, *sorted({place.file for place in self._ranges.values()})]

    def open_object(self, name: str) -> Saved:
        return Saved(Span(*self._claim(name, None)))

    def tensors(self, names: Iterable[str]) -> dict[str, LazyTensor]:
        """Open these tensors, each of them once at most, and check that the chunks of each cover it exactly."""
        boxes = {name: self._boxes(name) for name in names}
        wanted = ((name, *box, self._claim(name, box[0])) for name, (_, each) in boxes.items() for box in each)
        chunks: dict[str, list[Chunk]] = {name: [] for name in boxes}
        opened = map(_chunk, wanted) if self._path.file().path else in_order(_chunk, wanted, _REMOTE_THREADS)
        for name, chunk in opened:
            chunks[name].append(chunk)
        return {name: self._assemble(name, shape, chunks[name]) for name, (shape, _) in boxes.items()}

    def _assemble(self, name: str, shape: Shape, chunks: list[Chunk]) -> LazyTensor:
        if len({chunk.tensor.dtype for chunk in chunks}) > 1:
            raise CheckpointError(f"{self._folder}: expected one element type for {name}, found several. {ONE_SAVE}")
        try:
            return assemble(f"{self._folder}: {name}", shape, chunks)
        except ValueError:
            raise CheckpointError(
                f"{self._folder}: expected {name} in chunks that lie row by row, found other strides. {SAVE_AGAIN}"
            ) from None

    def _read_metadata(self) -> Any:
        file = self._path.file()
        refuse_lfs_pointer(file, file.read(0, 8))
        if file.size > _MAX_METADATA_BYTES:
            raise CheckpointError(f"{file}: expected at most {_MAX_METADATA_BYTES:,} bytes, found more. {SAVE_AGAIN}")
        try:
            return read_pickle(io.BytesIO(file.read(0, file.size)))
        except PickleError as error:
            raise self._damaged(f"a pickle ({ascii(str(error))[1:-1]})") from None

    def _range(self, index: object, place: object) -> tuple[tuple[str, Shape | None], _Range]:
        match self._attributes(index), self._attributes(place):
            case _, {"transform_descriptors": [_, *_]}:
                raise CheckpointError(f"{self._path}: expected plain chunks, found compressed ones. {SAVE_AGAIN}")
            case {"fqn": str(name)} as key, {"relative_path": str(file), "offset": start, "length": size} if are_counts(
                (start, size)
            ) and is_tensor_name(file):
                if "/" in file or file in ("", ".", ".."):
                    raise CheckpointError(
                        f"{self._path}: expected files in its own folder, found {file!r:.200}. {SAVE_AGAIN}"
                    )
                offset = None if key.get("offset") is None else self._shape(key["offset"])
                return (name, offset), _Range(file, start, size)
        raise self._damaged("the place of a chunk")

    def _boxes(self, name: str) -> tuple[Shape, list[tuple[Shape, Shape]]]:
        """Return a tensor's shape, and the offset and shape of each chunk."""
        entry = self._entries[name]
        if not isinstance(entry["chunks"], list) or len(entry["chunks"]) > len(self._ranges):
            raise self._damaged(f"the chunks of {name}")
        chunks = map(self._attributes, entry["chunks"])
        boxes = [(self._shape(chunk.get("offsets")), self._shape(chunk.get("sizes"))) for chunk in chunks]
        # A rank that holds no row of a tensor lists an empty chunk, whose offset another rank may list too.
        return self._shape(entry.get("size")), [box for box in boxes if 0 not in box[1]] or boxes[:1]

    def _claim(self, name: str, offset: Shape | None) -> tuple[SourceFile, int, int]:
        """Find a chunk's bytes. Together the chunks of a file may not claim more than it has."""
        if (place := self._ranges.get((name, offset))) is None:
            raise self._damaged(f"the place of each chunk of {name}")
        if place.file not in self._files:
            self._files[place.file] = (self._folder / place.file).file()
            self._unclaimed[place.file] = self._files[place.file].size
        file = self._files[place.file]
        if place.start + place.size > file.size:
            raise CheckpointError(
                f"{file}: expected {name} to end at byte {place.start + place.size:,}, found a file of {file.size:,}; "
                f"it is truncated. {COPY_AGAIN}"
            )
        self._unclaimed[place.file] -= place.size
        if self._unclaimed[place.file] < 0:
            raise self._damaged("chunks that do not overlap")
        return file, place.start, place.size

    def _shape(self, value: object) -> Shape:
        match value:
            case Record(kind="torch.Size", arguments=(sizes,)) if are_counts(sizes):
                return tuple(sizes)
        raise self._damaged("a shape")

    def _attributes(self, value: object) -> dict[Any, Any]:
        if not isinstance(value, Record) or not isinstance(value.state, dict | None):
            raise self._damaged("the records of torch.distributed.checkpoint")
        return value.state or {}

    def _damaged(self, expected: str) -> CheckpointError:
        return CheckpointError(f"{self._path}: expected {expected}, found damage or something else. {COPY_AGAIN}")


def _chunk(wanted: tuple[str, Shape, Shape, tuple[SourceFile, int, int]]) -> tuple[str, Chunk]:
    name, offset, shape, place = wanted
    saved = Saved(Span(*place))
    tensor = saved.tensor(name, saved.value)
    if tensor.shape != shape:
        raise CheckpointError(
            f"{place[0]}: expected a chunk of {name} of shape {list(shape)}, found {list(tensor.shape)}. {ONE_SAVE}"
        )
    return name, Chunk(offset, tensor)
