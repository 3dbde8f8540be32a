"""A revision's tensors are listed when it is inspected, so that a page can show some without reading any header."""

import zlib
from collections.abc import Mapping
from typing import NamedTuple

from pydantic import Field
from pydantic_core import from_json, to_json

from blockport.converters.core.report import Inspection
from blockport.converters.tensors.lazy import LazyTensor


class Survey(Inspection):
    """A survey is an inspection together with its packed list of tensors."""

    tensor_list: bytes | None = Field(exclude=True, repr=False)


class ListedTensor(NamedTuple):
    name: str
    shape: list[int]
    dtype: str
    nbytes: int


def pack_tensors(tensors: Mapping[str, LazyTensor]) -> bytes:
    """Most tensors share their shape and type with many others, so each such kind is stored once."""
    kinds: dict[tuple[tuple[int, ...], str, int], int] = {}
    numbers = [kinds.setdefault((each.shape, each.dtype.name, each.nbytes), len(kinds)) for each in tensors.values()]
    names = [name.encode(errors="backslashreplace").decode() for name in tensors]
    return zlib.compress(to_json([names, numbers, list(kinds)]))


def find_tensors(packed: bytes, search: str, start: int, limit: int) -> tuple[list[ListedTensor], int]:
    """Return one page of the tensors whose names have `search` in them, in any case, and the number of all those."""
    names, numbers, kinds = from_json(zlib.decompress(packed), cache_strings=False)
    search = search.lower()
    found = [index for index, name in enumerate(names) if search in name.lower()]
    return [ListedTensor(names[index], *kinds[numbers[index]]) for index in found[start : start + limit]], len(found)
