"""This module turns the tensors that `torch.save` wrote into lazy ones, whatever their strides."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from blockport.converters.containers.base import Contents, NestedStateError, refuse_lfs_pointer
from blockport.converters.containers.pytorch.archives import Span, Storage, open_archive, storage_type
from blockport.converters.containers.pytorch.pickles import PERSISTENT, Name, Record, describe
from blockport.converters.io.files import COPY_AGAIN, Extent
from blockport.converters.io.source import Source
from blockport.converters.tensors.dtypes import BY_CODE, DType
from blockport.converters.tensors.lazy import LazyTensor, matrix_shape
from blockport.converters.tensors.nodes import Held
from blockport.errors import CheckpointError
from blockport.model.config.initialization import Shape

SAVE_AGAIN = "If you trust the file, load the model with the code that wrote it, and save its weights as safetensors."
DTYPES = {f"torch.{dtype.name}": dtype for dtype in BY_CODE.values()}

_REBUILD = "torch._utils._rebuild_"
_PLAIN_CLASSES = (Name("torch.Tensor"), Name("torch.nn.parameter.Parameter"))
_MOST_CLAIMED = 1024
"""Views and compression let tensors be larger than their file, but no real file is this many times smaller."""


class Saved:
    """This is one `torch.save`. Its `value` is inert data, from which `tensor` picks what a reader wants."""

    def __init__(self, span: Span, *, headers_only: bool = False) -> None:
        self._archive, self._file, self._headers_only = open_archive(span), span.file, headers_only
        self._unclaimed = _MOST_CLAIMED * span.size
        self.value = self._archive.value

    @classmethod
    def open(cls, source: Source) -> "Saved":
        file = source.file()
        refuse_lfs_pointer(file, file.read(0, 8))
        return cls(Span(file, 0, file.size), headers_only=source.headers_only)

    def tensor(self, name: str, value: object) -> LazyTensor:
        """Return a tensor that was found in `value`. It is a byte range if it lies in the file by rows or columns."""
        view = self._view(name, value)
        self._unclaimed -= math.prod(view.shape) * view.dtype.size
        if self._unclaimed < 0:
            raise CheckpointError(f"{self._file}: expected tensors that it can hold, found {name}. {SAVE_AGAIN}")
        # Finding a storage takes a request to a Hub, and only reading its values needs that.
        offset = None if self._headers_only or view.swapped or view.negated else view.storage.offset()
        if offset is not None:
            size = view.dtype.size
            extent = Extent(self._file, offset + view.first * size, math.prod(view.shape) * size, name)
            if _is_contiguous(view.shape, view.strides):
                return LazyTensor.stored(view.shape, view.dtype, extent)
            if len(view.shape) == 2 and _is_contiguous(view.shape[::-1], view.strides[::-1]):
                return LazyTensor.stored(view.shape[::-1], view.dtype, extent).transpose()
        return LazyTensor(view.shape, Held(*matrix_shape(view.shape), view.dtype, view.fetch))

    def _view(self, name: str, value: object) -> "_View":
        record = _unwrapped(value)
        if record is None:
            code = ", which would need code to be run, and it never is" * isinstance(value, Record | Name)
            raise CheckpointError(
                f"{self._file}: expected a tensor at {name}, found {describe(value)}{code}. {SAVE_AGAIN}"
            )
        match record.kind.removeprefix(_REBUILD), record.arguments:
            case "tensor" | "tensor_v2", (Record() as reference, first, shape, strides, *rest):
                stated, options = None, rest[2:]
            case "tensor_v3", (Record() as reference, first, shape, strides, _, _, Name(stated), *options):
                pass
            case kind, _:
                found = "only its shape" if kind.startswith("meta") else f"one made by {describe(record)}"
                raise CheckpointError(f"{self._file}: expected a dense tensor at {name}, found {found}. {SAVE_AGAIN}")
        storage, dtype = self._storage(name, reference, stated)
        if not (are_counts((first,)) and are_counts(shape) and are_counts(strides) and len(shape) == len(strides)):
            raise CheckpointError(f"{self._file}: expected a shape and strides for {name}, found damage. {COPY_AGAIN}")
        negated = any(isinstance(each, dict) and each.get("neg") for each in options)
        view = _View(storage, dtype, first, shape, strides, not self._archive.little_endian, negated)
        if view.length and (first + view.length) * dtype.size > storage.size:
            raise CheckpointError(f"{self._file}: expected all the values of {name}, found fewer. {COPY_AGAIN}")
        if negated and "float" not in dtype.name:
            raise CheckpointError(f"{self._file}: expected {name} as it is, found a negated view. {SAVE_AGAIN}")
        return view

    def _storage(self, name: str, reference: Record, stated: str | None) -> tuple[Storage, DType]:
        match reference.arguments:
            case ("storage", kind, str(key), _, _) | ("storage", kind, str(key), _, _, None) if (
                reference.kind == PERSISTENT and key in self._archive.storages
            ):
                if dtype := DTYPES.get(stated) if stated else storage_type(kind):
                    return self._archive.storages[key], dtype
                found = describe(Name(stated) if stated else kind)
                raise CheckpointError(
                    f"{self._file}: expected a known element type for {name}, found {found}. {SAVE_AGAIN}"
                )
        raise CheckpointError(f"{self._file}: expected values for {name}, found none. {COPY_AGAIN}")


def read_state_dict(source: Source) -> Contents:
    """Read a file that holds tensors by name, and nothing else."""
    saved = Saved.open(source)
    if not isinstance(saved.value, dict):
        raise CheckpointError(f"{source}: expected tensors by name, found {describe(saved.value)}. {SAVE_AGAIN}")
    if not all(map(is_tensor_name, saved.value)):
        raise CheckpointError(f"{source}: expected tensors by name, found a key that is no name. {SAVE_AGAIN}")
    if nested := next((name for name, value in saved.value.items() if isinstance(value, dict)), None):
        raise NestedStateError(f"{source}: expected a tensor at {nested}, found a dict. {SAVE_AGAIN}")
    return Contents({name: saved.tensor(name, value) for name, value in saved.value.items()})


def is_tensor(value: object) -> bool:
    return _unwrapped(value) is not None


def is_tensor_name(key: object) -> bool:
    return isinstance(key, str) and key.isprintable() and len(key) <= 1024


def are_counts(values: object) -> bool:
    return isinstance(values, tuple) and len(values) <= 32 and all(type(v) is int and 0 <= v < 2**56 for v in values)


def _unwrapped(value: Any) -> Record | None:
    """Return the call that makes a tensor's values, from inside a parameter or a tensor that has attributes."""
    for _ in range(4):
        if not isinstance(value, Record) or value.state is not None:
            return None
        match value.kind.removeprefix(_REBUILD), value.arguments:
            case "parameter" | "parameter_with_state", (inner, *_):
                value = inner
            case "torch._tensor._rebuild_from_type_v2", (Name(kind), made, arguments, _) if made in _PLAIN_CLASSES:
                value = Record(kind, arguments)
            case _:
                return value if value.kind.startswith(_REBUILD) else None
    return None


def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    axes = enumerate(zip(shape, strides, strict=True))
    return 0 in shape or all(size == 1 or stride == math.prod(shape[axis + 1 :]) for axis, (size, stride) in axes)


@dataclass(frozen=True)
class _View:
    """A view places a tensor in a storage. `first` and `strides` count values, not bytes."""

    storage: Storage
    dtype: DType
    first: int
    shape: Shape
    strides: Shape
    swapped: bool
    negated: bool

    @property
    def length(self) -> int:
        """This many values of the storage lie between the view's first and last."""
        steps = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else steps + 1

    def fetch(self, row: int, count: int) -> memoryview:
        import numpy as np  # Planning a conversion does without it.

        size = self.dtype.size
        shape, strides = (
            (self.shape, self.strides) if len(self.shape) > 1 else ((*self.shape, 1, 1), (*self.strides, 0, 0))
        )
        bits = f"{'>' if self.swapped else '<'}u{size}"
        values: Any = np.ndarray(shape, bits, _bytes_of(self), strides=[stride * size for stride in strides])
        rows = values[np.unravel_index(np.arange(row, row + count), shape[:-1])].astype(f"<u{size}", order="C")
        if self.negated:
            rows ^= 1 << 8 * size - 1
        return memoryview(rows).cast("B")


@lru_cache(maxsize=4)
def _bytes_of(view: _View) -> bytes:
    """Each strip of a permuted tensor needs values from all over it, so the last few tensors are kept whole."""
    return view.storage.read(view.first * view.dtype.size, view.length * view.dtype.size)
