"""Readers, rewrites and writers record in one log what the conversion's report will say."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

# A report shows one of these in place of the target's key, for a setting that reaches the output without a key.
TENSORS, CARRIED, IMPLIED = "(tensors)", "(carried)", "(implied)"


@dataclass
class ConversionLog:
    """This collects what one conversion will report: notes, warnings, and the fate of each source setting."""

    name: str
    """Messages call the source's config by this name."""
    source: dict[str, Any] = field(default_factory=dict)
    """This holds every setting of the source, by its dotted key."""
    dropped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    keyless: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For settings that reach the output even if no key descends from them, this says where they go and why."""

    def drop(self, sources: Iterable[str], reason: str) -> None:
        """Record why these settings are dropped. The report omits the reason for any that still reaches the target."""
        self.dropped.update(dict.fromkeys(sources, reason))

    def keep(self, sources: Iterable[str], place: str, reason: str) -> None:
        """Record that these settings reach the output without a key: as `TENSORS`, `CARRIED` or `IMPLIED`."""
        self.keyless.update(dict.fromkeys(sources, (place, reason)))

    def carry(self, sources: Iterable[str], owner: str) -> None:
        """Record that only the format `owner` uses these settings, and that the others store them for it."""
        self.keep(sources, CARRIED, _carried_for(owner))

    def unpack(self, owner: str) -> None:
        """Undo `carry`, since the owner's writer turns each such setting into a key or drops it."""
        self.keyless = {source: fate for source, fate in self.keyless.items() if fate[1] != _carried_for(owner)}

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def fork(self) -> "ConversionLog":
        notes, warnings = list(self.notes), list(self.warnings)
        return ConversionLog(self.name, self.source, dict(self.dropped), notes, warnings, dict(self.keyless))


def _carried_for(owner: str) -> str:
    return f"The output does not use it, but it is carried along for a later {owner} target."
