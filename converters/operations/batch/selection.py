"""This module chooses among the checkpoints that a batch has found."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import date

from blockport.converters.core.format import WHOLE_WITHOUT_OK
from blockport.converters.core.options import ReadOptions
from blockport.converters.formats.reading import read_checkpoint, takes_config
from blockport.converters.io.source import LocalSource
from blockport.converters.operations.batch.discover import Found, matches, select
from blockport.converters.operations.options import ConvertOptions
from blockport.errors import AmbiguousCheckpointError, BlockportError, UsageError

CodeDates = date | str | Mapping[str, date | str] | None


@dataclass(frozen=True)
class Selection:
    """A selection says which checkpoints of a tree to take, and gives the code date of each."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    latest: bool = False
    dates: Mapping[str, date | None] = field(default_factory=dict)
    include_unfinished: bool = False

    @classmethod
    def of(
        cls,
        include: Collection[str],
        exclude: Collection[str],
        latest: bool,
        code_date: CodeDates,
        include_unfinished: bool,
    ) -> "Selection":
        stated = code_date if isinstance(code_date, Mapping) else {"*": code_date}
        dates = {pattern: ReadOptions.parse(code_date=day).code_date for pattern, day in stated.items()}
        patterns = [(each,) if isinstance(each, str) else tuple(each) for each in (include, exclude)]
        return cls(patterns[0], patterns[1], latest, dates, include_unfinished)

    def choose(self, found: list[Found], where: str) -> list[Found]:
        for pattern in self.dates.keys() - {"*"}:
            if not any(matches(each.path, pattern) for each in found):
                raise UsageError(
                    f"The code date for {pattern!r} matches no checkpoint {where}. "
                    "Correct the pattern, or leave it out."
                )
        if self.include_unfinished:
            found = list(map(_if_whole, select(found, self.include, self.exclude, latest=False)))
        return select(found, self.include, self.exclude, latest=self.latest)

    def options_for(self, found: Found, options: ConvertOptions) -> ConvertOptions:
        if options.source_config is not None and not _takes_config(found):
            options = options.model_copy(update={"source_config": None})
        patterns = [pattern for pattern in self.dates if pattern == "*" or matches(found.path, pattern)]
        best = max(patterns, key=lambda pattern: (pattern != "*", len(pattern)), default=None)
        return options if best is None else options.model_copy(update={"code_date": self.dates[best]})


def _takes_config(found: Found) -> bool:
    try:
        return takes_config(LocalSource(found.folder))
    except BlockportError:  # Its conversion reports the same fault.
        return False


def _if_whole(found: Found) -> Found:
    """Count a step without `ok` as finished if all its tensors are there."""
    if not found.unfinished or found.unreadable:
        return found
    try:
        read_checkpoint(found.folder)
    except AmbiguousCheckpointError:
        pass  # The files are whole, and the conversion needs a code date.
    except BlockportError as error:
        return replace(found, damage=f"{found.lacks.capitalize()}, and is not whole: {error}")
    warning = WHOLE_WITHOUT_OK if "`ok`" in found.lacks else f"It is whole, although {found.lacks}."
    return replace(found, unfinished=False, warnings=(warning,))
