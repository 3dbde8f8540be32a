"""This module compares the tensors of paired parts, and says what kind of difference each has."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from blockport.converters.core.options import Progress
from blockport.converters.operations.diff.distances import Distance, measure
from blockport.converters.operations.diff.report import TensorDifference, TensorKind
from blockport.converters.parity.comparison.identity import Pairing
from blockport.converters.tensors.compare import Pair, is_zero
from blockport.converters.tensors.lazy import LazyTensor


@dataclass(frozen=True)
class Match:
    """A match holds the tensors that have the same job in two models. One model may lack its tensor."""

    names: tuple[str | None, str | None]
    first: LazyTensor | None
    second: LazyTensor | None
    by_token: bool = False
    """Each row stands for a token or a position, so the rows that both tensors have can be compared."""
    distance: Distance | None = None
    kind: TensorKind | None = None
    """It is None if the two are the same, or have not been compared yet."""

    @property
    def comparable(self) -> Pair | None:
        first, second = self.first, self.second
        if not (first and second):
            return None
        if first.shape == second.shape:
            return first, second
        if self.by_token and len(first.shape) == 2 and first.shape[1:] == second.shape[1:]:
            rows = min(first.shape[0], second.shape[0])
            return first.rows(0, rows), second.rows(0, rows)
        return None

    @property
    def error(self) -> float:
        """This is the relative error, which counts as 1 where there is none to measure."""
        if self.kind in (None, "inert"):
            return 0
        return self.distance.relative if self.distance and math.isfinite(self.distance.relative) else 1

    def describe(self, block: int | None) -> TensorDifference:
        assert self.kind is not None
        (name, other), first, second, distance = self.names, self.first, self.second, self.distance
        return TensorDifference(
            name=name or str(other),
            second_name=other if name not in (None, other) else None,
            block=block,
            kind=self.kind,
            shapes=(list(first.shape) if first else None, list(second.shape) if second else None),
            dtypes=(first.dtype.name if first else None, second.dtype.name if second else None),
            values=distance.values if distance else 0,
            changed=distance.changed if distance else 0,
            max_error=distance.largest if distance else None,
            relative_error=distance.relative if distance else None,
        )


Matches = dict[str, Match]
"""The keys are the tensors' names within their part."""


def match_tensors(pairing: Pairing) -> Matches:
    names = [part.names if part else {} for part in (pairing.first, pairing.second)]
    mine, theirs = (part.tensors if part else {} for part in (pairing.first, pairing.second))
    by_token = pairing.location.block is None and pairing.location.stack == "decoder"
    return {
        key: Match((names[0].get(key), names[1].get(key)), mine.get(key), theirs.get(key), by_token)
        for key in mine | theirs
    }


def compare(groups: Sequence[Matches], progress: Progress, *, folded: bool = False) -> list[Matches]:
    """Measure every match and give it its kind. Tensors that several parts share are read once."""
    pairs = {match.names: pair for group in groups for match in group.values() if (pair := match.comparable)}
    done, total = 0, sum(second.nbytes for _, second in pairs.values())

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress("comparing", done, total)

    distances = dict(zip(pairs, measure(list(pairs.values()), advance, folded=folded), strict=True))

    def judge(group: Matches) -> Iterator[tuple[str, Match]]:
        for key, match in group.items():
            match = replace(match, distance=distances.get(match.names))
            yield key, replace(match, kind=_kind(key, match))

    return [dict(judge(group)) for group in groups]


def _kind(key: str, match: Match) -> TensorKind | None:
    first, second, distance = match.first, match.second, match.distance
    if not (first and second):
        if key.endswith("bias") and all(is_zero(each) for each in (first, second) if each):
            return "inert"
        return "only_first" if first else "only_second"
    if first.shape != second.shape or distance is None:
        return "shape"
    if distance.changed:
        return "rounded" if distance.only_rounded else "changed"
    return None if first.dtype == second.dtype else "retyped"


def with_folds(plain: Matches, folded: Matches) -> Matches:
    """Return the tensors as they are stored, with the differences that remain once settings are folded in."""
    result = {}
    for key, after in folded.items():
        before = plain.get(key, after)
        if after.kind in (None, "retyped"):
            same_as_stored = before.kind in (None, "retyped")
            result[key] = before if same_as_stored else replace(before, distance=after.distance, kind="folded")
        else:
            result[key] = replace(before, distance=after.distance, kind=after.kind)
    return result
