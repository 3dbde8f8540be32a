"""This module reads torch files through PyTorch's weights-only loader, which runs no code that a file brings."""

import pickle
import struct
import warnings
import zipfile
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from blockport.converters.containers.base import refuse_lfs_pointer
from blockport.converters.core.checkpoint import Weights
from blockport.converters.core.options import dtype_name
from blockport.converters.io.files import COPY_AGAIN, Extent, SourceFile, unreadable
from blockport.converters.io.source import Source
from blockport.converters.tensors.dtypes import BY_CODE, DType
from blockport.converters.tensors.lazy import LazyTensor, matrix_shape
from blockport.converters.tensors.nodes import Held
from blockport.errors import BlockportError, CheckpointError

_TYPES = {dtype.name: dtype for dtype in BY_CODE.values()}
_LOCAL_HEADER = struct.Struct("<26xHH")

_SAVE_AGAIN = "If you trust the file, load the model with the code that wrote it, and save its weights as safetensors."


def read_torch_file(source: Source) -> Weights:
    """Tensors that lie in the archive row by row become byte ranges, so they stream like those of safetensors."""
    file = source.file()
    refuse_lfs_pointer(file, file.read(0, 8))
    # Finding the records takes a request for each, and only reading values needs them.
    records = {} if source.headers_only else _records(file)
    outline = _load(file, map_location="meta") if records or source.headers_only else {}
    found = {name: _located(file, name, tensor, records) for name, tensor in outline.items()}
    if found and all(found.values()):
        return {name: tensor for name, tensor in found.items() if tensor}
    values = cache(partial(_load, file, map_location="cpu", mmap=bool(records and file.path)))
    if not source.headers_only:
        outline = values()
        if empty := next((name for name, tensor in outline.items() if tensor.is_meta), None):
            raise CheckpointError(f"{file}: expected values for {empty}, found only its shape. {_SAVE_AGAIN}")
    return {name: found.get(name) or _held(file, name, tensor, values) for name, tensor in outline.items()}


def _load(file: SourceFile, **options: Any) -> dict[str, Tensor]:
    try:
        with file.open() as stream, warnings.catch_warnings(action="ignore"):
            state = torch.load(file.path or stream, weights_only=True, **options)
    except BlockportError:
        raise
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{file}: expected only tensors, found damage or objects that would need code to be run, "
            f"which it never is. {_SAVE_AGAIN}"
        ) from None
    except Exception as error:  # A damaged archive surfaces as any of a dozen types.
        cause = " ".join(str(error).replace(str(file.location), file.label).split()) or type(error).__name__
        raise CheckpointError(
            f"{file}: expected a PyTorch weight file, found a damaged one ({cause:.200}). {COPY_AGAIN}"
        ) from None
    if not isinstance(state, dict):
        raise CheckpointError(f"{file}: expected tensors by name, found a {type(state).__name__}. {_SAVE_AGAIN}")
    for key, value in state.items():
        if not (isinstance(key, str) and key.isprintable() and isinstance(value, Tensor)):
            raise CheckpointError(
                f"{file}: expected tensors by name, found a {type(value).__name__} at {key!r:.80}. {_SAVE_AGAIN}"
            )
        if value.layout != torch.strided:
            raise CheckpointError(f"{file}: expected {key} to be dense, found {value.layout}. {_SAVE_AGAIN}")
    return state


def _records(file: SourceFile) -> dict[int, int]:
    """Return the size of each record by its offset, or nothing unless all are uncompressed and little-endian."""
    try:
        with file.open() as stream, zipfile.ZipFile(stream) as archive:
            records = {}
            for entry in archive.infolist():
                foreign = entry.filename.endswith("/byteorder") and archive.read(entry) != b"little"
                if foreign or entry.compress_type != zipfile.ZIP_STORED:
                    return {}
                stream.seek(entry.header_offset)
                extra = sum(_LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size)))
                records[entry.header_offset + _LOCAL_HEADER.size + extra] = entry.file_size
            return records
    except (zipfile.BadZipFile, struct.error, ValueError, NotImplementedError):
        return {}
    except OSError as error:
        raise unreadable(file, error) from None


def _dtype(where: object, name: str, tensor: Tensor) -> DType:
    if (dtype := _TYPES.get(dtype_name(tensor.dtype))) is None:
        raise CheckpointError(f"{where}: expected a known element type for {name}, found {tensor.dtype}. {_SAVE_AGAIN}")
    return dtype


def _located(file: SourceFile, name: str, tensor: Tensor, records: dict[int, int]) -> LazyTensor | None:
    dtype, storage = _dtype(file, name, tensor), tensor.untyped_storage()
    offset: int = getattr(storage, "_checkpoint_offset", None) or -1
    start, size = int(tensor.storage_offset()) * dtype.size, tensor.numel() * dtype.size
    if records.get(offset) != storage.nbytes() or start + size > storage.nbytes() or tensor.is_neg():
        return None
    extent = Extent(file, offset + start, size, name)
    if tensor.is_contiguous():
        return LazyTensor.stored(tuple(tensor.shape), dtype, extent)
    if tensor.dim() == 2 and tensor.T.is_contiguous():
        return LazyTensor.stored(tuple(tensor.T.shape), dtype, extent).transpose()
    return None


def _held(file: SourceFile, name: str, tensor: Tensor, values: Callable[[], dict[str, Tensor]]) -> LazyTensor:
    rows, columns = matrix_shape(tuple(tensor.shape))

    def fetch(start: int, count: int) -> memoryview:
        strip = values()[name].detach().reshape(rows, columns)[start : start + count].resolve_neg()
        return strip.contiguous().view(-1).view(torch.uint8).numpy().data

    return LazyTensor(tuple(tensor.shape), Held(rows, columns, _dtype(file, name, tensor), fetch))
