"""This module tells whether some byte ranges of stored tensors cover another."""

from collections import defaultdict
from collections.abc import Iterable

from blockport.converters.io.files import Extent, SourceFile


class Coverage:
    def __init__(self, extents: Iterable[Extent]) -> None:
        self._ranges: dict[tuple[SourceFile, str], list[tuple[int, int]]] = defaultdict(list)
        for extent in extents:
            self._ranges[extent.file, extent.tensor].append((extent.offset, extent.offset + extent.length))

    def holds(self, extent: Extent) -> bool:
        reached = extent.offset
        for start, end in sorted(self._ranges[extent.file, extent.tensor]):
            if start <= reached:
                reached = max(reached, end)
        return reached >= extent.offset + extent.length
