"""A writer turns a `Checkpoint` into an `Output`, which describes the target's files without touching the disk."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from blockport.converters.core.checkpoint import Checkpoint, Weights
from blockport.converters.core.draft import Draft


@dataclass(frozen=True)
class Shard:
    """A shard is one safetensors file."""

    tensors: Weights
    metadata: Mapping[str, str]


@dataclass(frozen=True)
class Files:
    """These are the files of an output, by name."""

    shards: dict[str, Shard]
    documents: dict[str, bytes]
    reserved: tuple[str, ...] = ()
    """A side file must not take these names, because a loader would prefer it to the output's own files."""


@dataclass(frozen=True)
class Output:
    """An output is a checkpoint with a target's keys and tensor names, not yet divided into files."""

    checkpoint: Checkpoint
    """This is the source after the exact rewrites that the target needed."""
    settings: Draft
    tensors: Weights
    """These have their names in the target."""
    arrange: Callable[[Weights, int], Files]
    """This makes the files from the tensors, which may have been cast, and the largest size of a shard."""
    mixed_types: bool = True
    """This says whether a loader of this format keeps a float32 tensor among narrower ones."""


class UnfitError(Exception):
    """A writer raises this if its format cannot express the model."""

    def __init__(self, obstacles: list[str]) -> None:
        super().__init__(*obstacles)
        self.obstacles = obstacles


def split_into_shards(tensors: Weights, max_bytes: int) -> list[Weights]:
    """Divide tensors, in order, into groups of at most `max_bytes`. A larger tensor gets a group of its own."""
    groups: list[Weights] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if groups[-1] and size + tensor.nbytes > max_bytes:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    return groups
