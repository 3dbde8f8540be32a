"""This module holds the result of a migration while its steps add to it."""

from dataclasses import dataclass, field
from typing import Any

from blockport.converters.core.report import ConfigChange, Origin


@dataclass
class Outcome:
    origin: Origin
    document: dict[str, Any]
    changes: list[ConfigChange] = field(default_factory=list)
    to_do: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    gpus: int | None = None
    tokens_per_step: int | None = None
