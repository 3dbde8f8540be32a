"""PyTorch's `.bin` files, through its weights-only loader, which runs no code that a file brings."""

import pickle
import struct
import warnings
import zipfile
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from blockport.converters.core.checkpoint import Weights
from blockport.converters.core.options import dtype_name
from blockport.converters.io.files import COPY_AGAIN, Extent, SourceFile, unreadable
from blockport.converters.tensors.dtypes import BY_CODE, DType
from blockport.converters.tensors.lazy import LazyTensor, matrix_shape
from blockport.converters.tensors.nodes import Held
from blockport.errors import CheckpointError, UnavailableError

_TYPES = {dtype.name: dtype for dtype in BY_CODE.values()}
_LOCAL_HEADER = struct.Struct("<26xHH")

_SAVE_AGAIN = "If you trust the file, load the model with the code that wrote it, and save its weights as safetensors."


def read_pickle(path: Path) -> Weights:
    """Tensors that lie in the archive row by row become byte ranges, so they stream like those of safetensors."""
    file = SourceFile.at(path)
    try:
        with file.open() as stream:
            if stream.read(8) == b"version ":
                raise CheckpointError(f"{path}: expected weights, found a Git LFS pointer; run `git lfs pull`.")
            records = _records(stream)
            stream.seek(0)
            outline = _load(stream if file.remote else path, path, map_location="meta") if records else {}
            found = {name: _located(file, name, tensor, records) for name, tensor in outline.items()}
            if found and all(found.values()):
                return {name: tensor for name, tensor in found.items() if tensor}
            stream.seek(0)
            mapped = bool(records) and not file.remote
            loaded = _load(stream if file.remote else path, path, map_location="cpu", mmap=mapped)
    except OSError as error:
        raise unreadable(path, error) from None
    return {name: found.get(name) or _held(path, name, tensor) for name, tensor in loaded.items()}


def outline_pickle(stream: IO[bytes], name: object) -> Weights:
    """Zeros with the names, shapes and types of an archive's tensors, whose values are not read."""
    tensors = _load(stream, name, map_location="meta")
    return {key: LazyTensor.constant(tuple(each.shape), _dtype(name, key, each)) for key, each in tensors.items()}


def _load(source: Path | IO[bytes], name: object, **options: Any) -> dict[str, Tensor]:
    try:
        with warnings.catch_warnings(action="ignore"):
            state = torch.load(source, weights_only=True, **options)
    except UnavailableError:
        raise
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{name}: expected only tensors, found damage or objects that would need code to be run, "
            f"which it never is. {_SAVE_AGAIN}"
        ) from None
    except Exception as error:  # A damaged archive surfaces as any of a dozen types.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise CheckpointError(
            f"{name}: expected a PyTorch weight file, found a damaged one ({cause:.200}). {COPY_AGAIN}"
        ) from None
    if not isinstance(state, dict):
        raise CheckpointError(f"{name}: expected tensors by name, found a {type(state).__name__}. {_SAVE_AGAIN}")
    for key, value in state.items():
        if not (isinstance(key, str) and key.isprintable() and isinstance(value, Tensor)):
            raise CheckpointError(
                f"{name}: expected tensors by name, found a {type(value).__name__} at {key!r:.80}. {_SAVE_AGAIN}"
            )
        if value.layout != torch.strided:
            raise CheckpointError(f"{name}: expected {key} to be dense, found {value.layout}. {_SAVE_AGAIN}")
    return state


def _records(stream: IO[bytes]) -> dict[int, int]:
    """The size of each record by its offset, or nothing unless all are uncompressed and little-endian."""
    try:
        with zipfile.ZipFile(stream) as archive:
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


def _dtype(where: object, name: str, tensor: Tensor) -> DType:
    if (dtype := _TYPES.get(dtype_name(tensor.dtype))) is None:
        raise CheckpointError(f"{where}: expected a known element type for {name}, found {tensor.dtype}. {_SAVE_AGAIN}")
    return dtype


def _located(file: SourceFile, name: str, tensor: Tensor, records: dict[int, int]) -> LazyTensor | None:
    dtype, storage = _dtype(file.path, name, tensor), tensor.untyped_storage()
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


def _held(path: Path, name: str, tensor: Tensor) -> LazyTensor:
    if tensor.is_meta:
        raise CheckpointError(f"{path}: expected values for {name}, found only its shape. {_SAVE_AGAIN}")
    rows, columns = matrix_shape(tuple(tensor.shape))

    def fetch(start: int, count: int) -> memoryview:
        strip = tensor.detach().reshape(rows, columns)[start : start + count].resolve_neg()
        return strip.contiguous().view(-1).view(torch.uint8).numpy().data

    return LazyTensor(tuple(tensor.shape), Held(rows, columns, _dtype(path, name, tensor), fetch))
