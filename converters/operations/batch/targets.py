"""A batch may have several targets. Each checkpoint goes to the first that can hold it."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TypeVar

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.report import BatchItem, TargetFit
from blockport.converters.formats import registry
from blockport.converters.formats.writing import fit_targets
from blockport.converters.operations.options import ConvertOptions
from blockport.converters.rewrites.blocks import drop_fillers
from blockport.converters.rewrites.sharing import unshare
from blockport.errors import UnsupportedTargetError, UsageError

T = TypeVar("T")
Item = TypeVar("Item", bound=BatchItem)


def parse_targets(to: object) -> list[str]:
    """Return the names in a list of targets, or in a text that separates them by commas."""
    names = to.split(",") if isinstance(to, str) else to
    if not (isinstance(names, Sequence) and names and all(isinstance(name, str) for name in names)):
        raise UsageError(f"Invalid to {to!r:.80}. Name a format, or several in the order in which to try them.")
    targets = list(dict.fromkeys(name.strip() for name in names))
    for name in targets:
        registry.format_of(name)  # This refuses a target that no format has.
    return targets


def targets_that_fit(checkpoint: Checkpoint, options: ConvertOptions) -> list[str]:
    """Trying every target costs more than converting a small checkpoint, so the steps of a run share the answer."""
    if checkpoint.config.vision_encoder:  # Its processor and its tokenizer have a say too.
        return fitting_names(fit_targets(checkpoint, keep_optimizer=options.keep_optimizer), options)
    known = _fits_of(_what_decides(checkpoint), options.keep_optimizer)
    if not known:
        known += fitting_names(fit_targets(checkpoint, keep_optimizer=options.keep_optimizer), options)
    return list(known)


@lru_cache(maxsize=64)
def _fits_of(model: str, keep_optimizer: bool) -> list[str]:
    """Return the list in which this process remembers the targets of a model. It is empty at first."""
    return []


def _what_decides(checkpoint: Checkpoint) -> str:
    """Describe all that a writer may refuse a checkpoint for. Of the weights' values, only fillers of zeros count."""
    carried = {
        # A trainer's metadata counts its steps, and a writer asks only which entries it has.
        name: section | {"metadata": {key: type(value) for key, value in section["metadata"].items()}}
        if isinstance(section, dict) and isinstance(section.get("metadata"), dict)
        else section
        for name, section in checkpoint.carried.items()
    }
    configs = checkpoint.config, drop_fillers(unshare(checkpoint.fork())).config
    types = sorted({tensor.dtype.name for tensor in checkpoint.tensors.values()})
    return repr(([each.model_dump() for each in configs], checkpoint.trace.tree, carried, types, [*checkpoint.moments]))


def fitting_names(fits: Mapping[str, TargetFit], options: ConvertOptions) -> list[str]:
    """List the targets that fit, without those that would lose an optimizer state which is to be kept."""
    known = registry.targets().items()
    lossy = {name for name, target in known if options.keep_optimizer and target.optimizer == "never"}
    return [name for name, fit in fits.items() if fit.fits and name not in lossy]


def blame_target(item: Item) -> Item:
    """Give one `error_type` to every row whose target does not fit, even where an option was refused first."""
    unfit = item.error_type == UsageError.code and item.fits is not None and item.target not in item.fits
    return item.model_copy(update={"error_type": UnsupportedTargetError.code}) if unfit else item


def first_that_fits(attempts: Sequence[T], attempt: Callable[[T], BatchItem]) -> BatchItem:
    """Return the row of the first attempt whose target fits, or else of the first. No other failure leads on."""
    refused: BatchItem | None = None
    for each in attempts:
        item = blame_target(attempt(each))
        if item.error_type != UnsupportedTargetError.code:
            return item.model_copy(update={"fits": refused.fits}) if refused and item.fits is None else item
        refused = refused or item
    assert refused is not None
    return refused
