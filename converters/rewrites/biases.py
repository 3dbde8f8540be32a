"""This rewrite gives a bias of zeros to layers that have none, for targets that always store one there."""

from collections.abc import Iterable

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.settings import SettingPath, setting_at, with_settings
from blockport.converters.rewrites.common import (
    reconfigure,
)
from blockport.model.config.base import dotted


def add_zero_biases(checkpoint: Checkpoint, biases: Iterable[SettingPath], why: str) -> Checkpoint:
    """Switch on the biases at these paths of the config, where they are off. `why` ends the note in the report."""
    lacking = [path for path in biases if not setting_at(checkpoint.config, path).enabled]
    if not lacking:
        return checkpoint
    layers = (dotted(path[2:] if path[0] == "blocks" else path).removesuffix(".bias") for path in lacking)
    checkpoint.log.note(f"A bias of zeros was added to {', '.join(dict.fromkeys(layers))}: {why}.")
    config = with_settings(checkpoint.config, {(*path, "enabled"): True for path in lacking})
    return reconfigure(checkpoint, config, f"A bias of zeros was added: {why}.")
