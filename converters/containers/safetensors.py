"""This module reads and writes safetensors headers. The library cannot stream, and orders metadata at random."""

import json
import math
import struct
from collections import Counter
from collections.abc import Mapping
from typing import Any

from blockport.converters.containers.base import Contents, refuse_lfs_pointer
from blockport.converters.io.documents import is_text
from blockport.converters.io.files import COPY_AGAIN, Extent, SourceFile
from blockport.converters.io.source import Source
from blockport.converters.tensors.dtypes import BY_CODE
from blockport.converters.tensors.lazy import LazyTensor
from blockport.errors import CheckpointError

MAX_HEADER_BYTES = 100_000_000
_MAX_VALUES = 4_000_000
"""This is enough for 400,000 tensors in one file."""
_LENGTH = struct.Struct("<Q")


class Safetensors:
    name = "safetensors"

    def detect(self, source: Source) -> bool:
        """Some uploads give safetensors the name of a torch file, so the first bytes count too."""
        return source.name.endswith(".safetensors") or (source.is_file() and source.file().read(8, 2) == b'{"')

    def read(self, source: Source) -> Contents:
        return read_header(source)


class _MalformedError(Exception):
    pass


def read_header(source: Source) -> Contents:
    """Read a header, and prove that its tensors tile the rest of the file exactly."""
    file = source.file()
    try:
        text = _read_text(file)
        if text.count(b",") + text.count(b"[") + text.count(b"{") > _MAX_VALUES:
            raise _MalformedError(f"expected a header of at most {_MAX_VALUES:,} values, found more")
        try:
            # `int` refuses NaN and Infinity, which JSON does not have.
            entries = json.loads(text.decode(), object_pairs_hook=_without_duplicates, parse_constant=int)
        except (ValueError, RecursionError) as error:
            raise _MalformedError(f"expected a JSON header, found damaged text ({error})") from None
        if not isinstance(entries, dict):
            raise _MalformedError("expected a header that lists tensors, found some other JSON")
        metadata = {} if (stated := entries.pop("__metadata__", None)) is None else stated
        if not isinstance(metadata, dict) or not all(map(is_text, [*metadata, *metadata.values()])):
            raise _MalformedError("expected header metadata that maps names to text")
        start = _LENGTH.size + len(text)
        tensors = {name: _tensor(file, start, name, entry) for name, entry in entries.items()}
        _require_tiling(file, start, tensors)
    except _MalformedError as error:
        raise CheckpointError(f"{file}: {error}. {COPY_AGAIN}") from None
    return Contents(tensors, metadata)


def _read_text(file: SourceFile) -> bytes:
    refuse_lfs_pointer(file, prefix := file.read(0, _LENGTH.size))
    if len(prefix) < _LENGTH.size:
        raise _MalformedError(f"expected a safetensors file, found only {file.size} bytes; it is truncated")
    (length,) = _LENGTH.unpack(prefix)
    if length > MAX_HEADER_BYTES:
        raise _MalformedError(
            f"expected a safetensors header of at most {MAX_HEADER_BYTES:,} bytes, found a length of {length:,}"
        )
    if _LENGTH.size + length > file.size:
        raise _MalformedError(f"expected a header of {length:,} bytes, found a file of {file.size:,}; it is truncated")
    return file.read(_LENGTH.size, length)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise _MalformedError(f"expected each name once in the header, found {name!r} again")
    return entries


def _are_counts(values: object) -> bool:
    return isinstance(values, list) and all(type(value) is int and 0 <= value < 2**63 for value in values)


def _tensor(file: SourceFile, start: int, name: str, entry: object) -> LazyTensor:
    match entry:
        case {"dtype": str(code), "shape": shape, "data_offsets": [begin, end] as offsets} if (
            _are_counts(shape) and len(shape) <= 32 and _are_counts(offsets) and name.isprintable()
        ):
            pass
        case _:
            raise _MalformedError(f"expected a type, a shape and two offsets for {name!r}, found {entry!r:.200}")
    if code not in BY_CODE:
        raise CheckpointError(
            f"{file}: expected a known element type for {name}, found {code!r:.40}. "
            "If the model is quantised, convert the one that it was made from."
        )
    size = math.prod(shape) * BY_CODE[code].size
    if end - begin != size:
        raise _MalformedError(f"expected {size:,} bytes for {name} of shape {shape}, found {end - begin:,}")
    return LazyTensor.stored(tuple(shape), BY_CODE[code], Extent(file, start + begin, size, name))


def _require_tiling(file: SourceFile, position: int, tensors: Mapping[str, LazyTensor]) -> None:
    extents = (extent for tensor in tensors.values() for extent in tensor.extents())
    for extent in sorted(extents, key=lambda extent: (extent.offset, extent.length)):
        if extent.offset != position:
            fault = "overlaps the one before" if extent.offset < position else "leaves a gap"
            raise _MalformedError(
                f"expected {extent.tensor} at byte {position:,}, found it at {extent.offset:,}, where it {fault}"
            )
        position += extent.length
    if position != file.size:
        fault = "it is truncated" if file.size < position else "something was appended to it"
        raise _MalformedError(f"expected {position:,} bytes, found {file.size:,}; {fault}")


def in_file_order(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Put wide types first, which keeps every tensor aligned to its element size."""
    return dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.size))


def encode_header(tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str]) -> bytes:
    """Return the bytes that go before the tensors, when these are written in the given order."""
    entries: dict[str, object] = {"__metadata__": dict(sorted(metadata.items()))} if metadata else {}
    position = 0
    for name, tensor in tensors.items():
        offsets = [position, position + tensor.nbytes]
        entries[name] = {"dtype": tensor.dtype.code, "shape": tensor.shape, "data_offsets": offsets}
        position += tensor.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return _LENGTH.pack(len(text)) + text
