"""A caller names the outside code that a check must agree with: a recording, a judge, or both."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from blockport.converters.core.options import StrPath
from blockport.converters.io.source import Source, as_source
from blockport.errors import UsageError


def find_interpreter(python: StrPath) -> str:
    """Return the absolute path of a program. Links stay as they are, since a virtual environment's python is one."""
    if (found := shutil.which(os.fspath(python))) is None:
        raise UsageError(
            f"{python} is not a program that can be run. "
            "Name the python of an environment that has Fast-LLM or transformers, such as /opt/fast-llm/bin/python."
        )
    return str(Path(found).absolute())


@dataclass(frozen=True)
class Judge:
    """A judge is an interpreter in which a checkpoint's own code is installed."""

    python: str
    label: str
    """Messages and reports call the interpreter by this name."""
    standing: bool = False
    """An operator named it for every conversion, so a native output, which it cannot run, goes without it."""


@dataclass(frozen=True)
class OutsideCode:
    reference: Source | None = None
    judge: Judge | None = None

    @classmethod
    def of(cls, reference: StrPath | Source | None, judge: StrPath | None) -> Self:
        return cls(
            None if reference is None else as_source(reference),
            None if judge is None else Judge(find_interpreter(judge), str(judge)),
        )

    def __bool__(self) -> bool:
        return self.reference is not None or self.judge is not None

    def labels(self) -> dict[str, str | None]:
        """Return the fields by which a report names the two."""
        return {
            "reference": None if self.reference is None else str(self.reference),
            "judge": None if self.judge is None else self.judge.label,
        }

    def for_checkpoint(self, *, native: bool) -> "OutsideCode":
        """Refuse a judge for a checkpoint in the native format, or leave it out if nobody asked for it."""
        if self.judge is None or not native:
            return self
        if self.judge.standing:
            return OutsideCode(self.reference)
        raise UsageError(
            "Only blockport runs the native format, so no other code can judge it. "
            "Leave out the judge, or convert to a format of Fast-LLM or a stock transformers type."
        )


NO_OUTSIDE_CODE = OutsideCode()
