"""Where every format meets: readers make a `Checkpoint`, and writers turn one into an `Output`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from blockport.converters.core.draft import Draft, Leaf, Ledger, Tree, leaves
from blockport.converters.core.report import Origin
from blockport.converters.io.files import SourceFile
from blockport.converters.io.source import Source
from blockport.converters.tensors.lazy import LazyTensor
from blockport.model.config import ModelConfig

Weights = dict[str, LazyTensor]


@dataclass(frozen=True)
class Dropped:
    name: str
    reason: str
    tensor: LazyTensor | None = None


@dataclass(frozen=True)
class Checkpoint:
    origin: Origin
    config: ModelConfig
    """Resolved."""
    tensors: Weights
    """By the names that `config.tensors()` lists."""
    trace: Draft
    """The settings that the source stated, at their native paths. Its ledger holds the notes and warnings."""
    stored: Weights = field(default_factory=dict)
    """Every tensor of the source, by its own name."""
    moments: dict[str, Weights] = field(default_factory=dict)
    """Adam's state: for `exp_avgs` and `exp_avgs_sq`, a twin of `tensors`."""
    optimizer_names: tuple[str, ...] = ()
    """These entries of `stored` are the optimizer's state."""
    why_no_moments: str | None = None
    """This clause explains why `moments` is empty although the source has an optimizer state."""
    dropped: tuple[Dropped, ...] = ()
    side_files: dict[str, Source] = field(default_factory=dict)
    carried: dict[str, Any] = field(default_factory=dict)
    """What the model does not use but a format has, by format. Every writer stores it, so that it survives a trip."""
    folder: Source | None = None
    """It was read from these files. A model that was made in memory has none."""
    documents: tuple[SourceFile, ...] = ()
    """Its configs and indexes, and those of an added tokenizer, as they were before any was read."""
    stock: bool = False
    """Whether transformers, given that folder and no remote code, builds this very model."""

    @property
    def ledger(self) -> Ledger:
        return self.trace.ledger

    def replace(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def fork(self) -> Self:
        """A copy with a ledger of its own, for one writer to add to."""
        return replace(self, trace=Draft(self.ledger.fork(), self.trace.tree))

    def draft(self, data: Mapping[str, Any] | None = None) -> Draft:
        """Native settings, by default the whole config, with the origins of those that the source stated."""
        traced = dict(leaves(self.trace.tree))

        def wrap(value: Any, path: tuple[str, ...]) -> Tree | Leaf:
            if isinstance(value, dict):
                items = {"type": value["type"], **value} if "type" in value else value
                return {key: wrap(child, (*path, key)) for key, child in items.items()}
            if (leaf := traced.get(path)) is None:
                return Leaf(value)
            return (
                leaf if leaf.value == value else Leaf(value, leaf.sources, "Rewritten for the target; see the notes.")
            )

        data = self.config.model_dump() if data is None else data
        return Draft(self.ledger, {key: wrap(value, (key,)) for key, value in data.items()})


@dataclass(frozen=True)
class Shard:
    tensors: Weights
    metadata: Mapping[str, str]


@dataclass(frozen=True)
class Files:
    shards: dict[str, Shard]
    documents: dict[str, bytes]
    reserved: tuple[str, ...] = ()
    """A side file must not take these names, because a loader would prefer it to the output's own files."""


@dataclass(frozen=True)
class Output:
    """A checkpoint in a target's spelling, not yet dealt into files."""

    checkpoint: Checkpoint
    """The source after the exact rewrites that the target needed."""
    settings: Draft
    tensors: Weights
    """By their names in the target."""
    arrange: Callable[[Weights, int], Files]
    """Takes the tensors, cast if that was asked for, and the largest size of a shard."""
    mixed_types: bool = True
    """Whether a loader of this format keeps a float32 tensor among narrower ones."""


class UnfitError(Exception):
    """A writer's way to say that its format cannot express the model."""

    def __init__(self, obstacles: list[str]) -> None:
        super().__init__(*obstacles)
        self.obstacles = obstacles


def deal(tensors: Weights, max_bytes: int) -> list[Weights]:
    """Cut into runs of at most this size. A larger tensor is a run of its own."""
    runs: list[Weights] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if runs[-1] and size + tensor.nbytes > max_bytes:
            runs.append({})
            size = 0
        runs[-1][name] = tensor
        size += tensor.nbytes
    return runs
