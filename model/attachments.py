"""A loaded model keeps the parts of its checkpoint that it does not use, so that saving it loses nothing."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, repr=False)
class Attachments:
    carried: Mapping[str, Any] = field(default_factory=dict)
    """Settings such as the token ids and the context length, in a section for each format."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """The tokenizer and the other side files, by their paths in the checkpoint."""
    missing: Mapping[str, str] = field(default_factory=dict)
    """The side files that could not be kept, each with the reason and what to do."""
