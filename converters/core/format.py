"""Every checkpoint format follows the protocol in this module."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.options import ReadOptions
from blockport.converters.core.output import Output
from blockport.converters.io.source import Source

FitCheck = Callable[[str], str | None]
"""A fit check takes a target's name, and raises `UnfitError` if that target cannot hold the model.

It returns the `model_type` that the output would have, if the target chooses among several.
"""
WHOLE_WITHOUT_OK = "The trainer never marked this checkpoint as finished with an `ok` file, but it is whole."


@dataclass(frozen=True)
class Target:
    """A target is one way to write a format. Users choose it by name, with `--to`."""

    description: str
    """The convert form shows this sentence."""
    optimizer: Literal["never", "optional", "required"] = "never"
    """This says whether the output holds the optimizer's state."""
    runs_in: str | None = None
    """This completes "It runs in": the program that loads the output, and what its users must install."""
    standalone: bool = False
    """This says whether the output can be made to load with torch and transformers alone."""
    vision: bool = False
    """This says whether the writer knows the vision encoder. A target that does not is never given one."""


class Format(Protocol):
    """A subclass supplies `config_files`, `targets`, `read` and `write`. The other members have defaults."""

    config_files: tuple[str, ...]
    """One of these files describes each checkpoint of the format. Messages name the first. There may be none."""
    config_words: tuple[str, ...] = ()
    """A config file holds one of these words. They tell a batch that a folder without weights is a checkpoint."""

    @property
    def titles(self) -> Mapping[str, str]:
        """Return the title that pages show for each `Origin.format` of `read`, which by default is a target's name."""
        return {name: name for name in self.targets}

    @property
    def targets(self) -> Mapping[str, Target]:
        """Return the targets that `write` takes, by name. A format that is only read has none."""

    def read(self, folder: Source, names: list[str], options: ReadOptions) -> Checkpoint:
        """Read the config and the tensors' headers, but no weights. `names` lists the folder."""

    def write(self, checkpoint: Checkpoint, target: str) -> Output:
        """Describe the output without touching the disk, or raise `UnfitError`."""

    def detect(self, folder: Source, names: list[str]) -> bool:
        """Tell whether the folder is in this format."""
        return any(name in names for name in self.config_files)

    def is_unfinished(self, folder: Source) -> bool:
        """Tell whether a trainer began to save in this folder and never marked it as finished."""
        return False

    def is_run(self, names: list[str]) -> bool:
        """Tell whether a detected folder only points to one of the steps inside it, which a batch finds anyway."""
        return False

    def is_part(self, name: str) -> bool:
        """Tell whether a subfolder of this name belongs to the checkpoint around it, although it holds weights."""
        return False

    def is_shard(self, name: str) -> bool:
        """Tell whether only this format names a weight file so. An upload to the Hub removes such old files."""
        return False

    def needs_values(self, name: str) -> bool:
        """Tell whether `read` looks past the header of this weight file, so that `inspect` must download it."""
        return False

    def step_counts(self, checkpoint: Checkpoint) -> Mapping[str, object]:
        """Return the counts from which this format's trainer would resume, by name. Adam's own count comes first."""
        return {}

    def fit_check(self, checkpoint: Checkpoint) -> FitCheck:
        """Return the check that `inspect` runs on each target. Override this if there is a faster way than writing."""

        def check(target: str) -> None:
            self.write(checkpoint.fork(), target)

        return check
