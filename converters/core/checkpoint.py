"""Every reader makes a `Checkpoint`, and every writer starts from one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from blockport.converters.core.draft import Draft, Leaf, Tree, leaves
from blockport.converters.core.log import ConversionLog
from blockport.converters.core.report import Origin
from blockport.converters.io.files import SourceFile
from blockport.converters.io.source import Source
from blockport.converters.tensors.lazy import LazyTensor
from blockport.model.config import ModelConfig

Weights = dict[str, LazyTensor]


@dataclass(frozen=True)
class Dropped:
    """This names a tensor or file of the source that the output will not hold."""

    name: str
    reason: str
    tensor: LazyTensor | None = None


@dataclass(frozen=True)
class Adapter:
    """This describes a PEFT adapter that has been merged into a checkpoint."""

    name: str
    """The report calls it this, which for one from the Hub is not its path in the cache."""
    folder: Source
    base: Weights
    """These are the stored tensors of the model without it."""


@dataclass(frozen=True)
class Checkpoint:
    origin: Origin
    config: ModelConfig
    """The config is resolved, so it spells out every default."""
    tensors: Weights
    """These have the names that `config.tensors()` lists."""
    trace: Draft
    """These are the settings that the source stated, at their native paths. Its log holds the notes and warnings."""
    stored: Weights = field(default_factory=dict)
    """This holds every tensor of the source, under the source's name for it."""
    moments: dict[str, Weights] = field(default_factory=dict)
    """Each of Adam's two moments has one tensor for each entry of `tensors`."""
    optimizer_names: tuple[str, ...] = ()
    """These entries of `stored` are the optimizer's state."""
    why_no_moments: str | None = None
    """This clause explains why `moments` is empty although the source has an optimizer state."""
    dropped: tuple[Dropped, ...] = ()
    side_files: dict[str, Source] = field(default_factory=dict)
    carried: dict[str, Any] = field(default_factory=dict)
    """These settings belong to one format, not to the model. Every writer stores them, so they survive a round trip."""
    folder: Source | None = None
    """It was read from these files. A model that was made in memory has none."""
    unrelated: tuple[str, ...] = ()
    """These subfolders of `folder` are no part of it, as a run's other iterations and its logs are not."""
    documents: tuple[SourceFile, ...] = ()
    """These record its configs and indexes before any was read, so that a later change can be noticed."""
    stock: bool = False
    """This says whether transformers, given that folder and no remote code, builds this very model.

    If there is an `adapter`, PEFT has to apply it too.
    """
    adapter: Adapter | None = None
    widened: bool = False
    """Some weights are stored in FP8, and `tensors` has them multiplied by their scales."""

    @property
    def log(self) -> ConversionLog:
        return self.trace.log

    def replace(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def fork(self) -> Self:
        """Return a copy with a log of its own, for one writer to add to."""
        return replace(self, trace=Draft(self.log.fork(), self.trace.tree))

    def draft(self, data: Mapping[str, Any] | None = None) -> Draft:
        """Return native settings, by default the whole config, with the origins of those that the source stated."""
        traced = dict(leaves(self.trace.tree))

        def wrap(value: Any, path: tuple[str, ...]) -> Tree | Leaf:
            if isinstance(value, dict):
                items = {"type": value["type"], **value} if "type" in value else value
                return {key: wrap(child, (*path, key)) for key, child in items.items()}
            if (leaf := traced.get(path)) is None:
                return Leaf(value)
            return leaf if leaf.value == value else Leaf(value, leaf.sources, "It follows from the other settings.")

        data = self.config.model_dump() if data is None else data
        return Draft(self.log, {key: wrap(value, (key,)) for key, value in data.items()})
