"""A batch finds each checkpoint's recording by one file name, which may hold the name of the checkpoint's folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from blockport.errors import CheckpointError, UsageError

_NAME = "{name}"


@dataclass(frozen=True)
class Recordings:
    pattern: str

    def __post_init__(self) -> None:
        if not self.pattern or "/" in self.pattern:
            raise UsageError(
                f"A batch looks for a recording beside each checkpoint, so its reference cannot be {self.pattern!r}. "
                f"Give a file name without a folder, such as '{_NAME}.logits.safetensors'."
            )

    def matches(self, file_name: str) -> bool:
        return bool(re.fullmatch(".+".join(map(re.escape, self.pattern.split(_NAME))), file_name))

    def name_for(self, checkpoint_name: str) -> str:
        return self.pattern.replace(_NAME, checkpoint_name)

    def find(self, checkpoint: Path) -> Path:
        """Return the recording in the checkpoint's folder, or else the one next to that folder."""
        folder = Path(os.path.abspath(checkpoint))  # noqa: PTH100 - keeps the name of a link
        name = self.name_for(folder.name)
        for path in (folder / name, folder.parent / name):
            if os.path.isfile(path):  # noqa: PTH113 - never raises
                return path
        raise CheckpointError(
            f"It has no recording: {name} is neither in its folder nor next to it. "
            f"Make one with `blockport record {checkpoint} -o {folder.parent / name}`, or exclude this checkpoint."
        )
