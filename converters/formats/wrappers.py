"""A wrapper around a model in training leaves its mark on the names of the tensors. This module takes the marks off."""

from collections.abc import Collection

from blockport.converters.core.checkpoint import Weights
from blockport.converters.core.display import some
from blockport.converters.core.log import ConversionLog
from blockport.converters.io.files import ONE_SAVE
from blockport.errors import CheckpointError

# torch.compile, DDP, FSDP, activation checkpointing, Lightning Fabric, Opacus and PEFT hold a module under these names.
_MARKS = {
    *("_orig_mod", "module", "_fsdp_wrapped_module", "_fpw_module", "_checkpoint_wrapped_module"),
    *("_forward_module", "_original_module", "_module", "base_layer"),
}


def without_marks(name: str) -> str:
    """Remove the wrappers' names at any depth, since single layers get wrapped too."""
    return ".".join(part for part in name.split(".") if part not in _MARKS)


def unwrap(stored: Weights, embeddings: Collection[str], log: ConversionLog, where: object) -> Weights:
    """Return the tensors under their plain names. `embeddings` holds the names that the word embeddings may have.

    A trainer can hold the model under any attribute, so a prefix that all the tensors share goes too.
    """
    plain = {name: without_marks(name) for name in stored}
    prefix = _shared_prefix(list(plain.values()), embeddings)
    originals: dict[str, str] = {}
    for name, unmarked in plain.items():
        if (other := originals.setdefault(unmarked.removeprefix(prefix), name)) != name:
            raise CheckpointError(
                f"{where}: expected each tensor once, found both {other} and {name}, which differ only in the marks "
                f"of a training wrapper. {ONE_SAVE}"
            )
    marks = dict.fromkeys(f"{part}." for name in stored for part in name.split(".") if part in _MARKS)
    if found := [f"`{mark}`" for mark in (*marks, prefix) if mark]:
        log.note(f"The tensors were read without {some(found)}, which a training wrapper added to their names.")
    return {name: stored[original] for name, original in originals.items()}


def _shared_prefix(names: list[str], embeddings: Collection[str]) -> str:
    if any(name in embeddings for name in names):
        return ""
    prefixes = {name.removesuffix(words) for name in names for words in embeddings if name.endswith(f".{words}")}
    return min((each for each in prefixes if all(name.startswith(each) for name in names)), key=len, default="")
