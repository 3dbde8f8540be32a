"""This module finds each tensor of an edited model: it is kept from the source, derived from it, or new."""

from dataclasses import dataclass, field
from functools import cache

import numpy as np

from blockport.converters.core.checkpoint import Checkpoint, Weights
from blockport.converters.core.display import some
from blockport.converters.core.edit_summary import EditedTensor
from blockport.converters.operations.editing import from_attention
from blockport.converters.operations.editing.blueprint import Blueprint, is_untouched, leaves, type_of
from blockport.converters.operations.editing.from_attention import Made
from blockport.converters.operations.editing.options import EditOptions
from blockport.converters.operations.models import draw
from blockport.converters.rewrites.common import OUTPUT, POSITIONS, WORDS
from blockport.converters.tensors.casts import decode
from blockport.converters.tensors.compare import read_strips
from blockport.converters.tensors.dtypes import FLOAT32
from blockport.converters.tensors.lazy import LazyTensor, concatenate
from blockport.converters.tensors.nodes import Held
from blockport.model.config import AttentionConfig, MixerConfig
from blockport.model.config.model import BlockUse


def gather_weights(
    source: Checkpoint, blueprint: Blueprint, options: EditOptions
) -> tuple[Weights, list[EditedTensor]]:
    """Return the new model's lazy tensors, and what the report says of each."""
    dtype = source.tensors[WORDS].dtype
    seeded = {name: tensor.cast(dtype) for name, tensor in draw(blueprint.config, options.seed).items()}
    search = _Search(source, seeded, options.derive)
    for name in seeded:
        if not name.startswith(("decoder.", "prediction_blocks.")):
            search.outside_blocks(name)
    # A shared block takes the weights of the first use that offers any, so the uses that must not change come first.
    for use, parent in sorted(blueprint.pairs(), key=lambda pair: not is_untouched(*pair)):
        if parent:
            search.block(use, parent, blueprint.selected.get(parent.index))
    if search.misfits:
        source.log.warn(f"These tensors have another shape in the source, so they are new: {some(search.misfits)}.")
    if search.underived:
        source.log.warn(
            "In these blocks the new mixer cannot take the weights of the attention, so it is seeded: "
            f"{some(search.underived)}. "
            "The mixers that can are mamba_2, gdn and kda, with the attention's number and size of heads."
        )
    made = {name: search.found.get(name) or Made(tensor) for name, tensor in seeded.items()}
    fates = [
        EditedTensor(
            name=name,
            fate="kept" if name in search.kept else "derived" if each.sources else "new",
            sources=list(each.sources),
        )
        for name, each in made.items()
    ]
    return {name: each.tensor for name, each in made.items()}, fates


@dataclass
class _Search:
    """A search collects what the source has to offer for each of the `seeded` tensors. The first offer stands."""

    source: Checkpoint
    seeded: Weights
    derive: bool
    found: dict[str, Made] = field(default_factory=dict)
    kept: set[str] = field(default_factory=set)
    misfits: list[str] = field(default_factory=list)
    underived: list[str] = field(default_factory=list)

    def keep(self, name: str, old_name: str) -> None:
        old = self.source.tensors.get(old_name)
        if old is None or name in self.found:
            return
        if old.shape == self.seeded[name].shape:
            self.found[name] = Made(old, (old_name,))
            self.kept.add(name)
        else:
            self.misfits.append(name)

    def outside_blocks(self, name: str) -> None:
        old_name = WORDS if name == OUTPUT and self.source.config.tied_embedding_weight else name
        old, rows = self.source.tensors.get(old_name), self.seeded[name].shape[0]
        if old and name in (WORDS, OUTPUT, POSITIONS) and old.shape[0] != rows:
            self.found[name] = Made(_with_rows(old, rows), (old_name,))
        else:
            self.keep(name, old_name)

    def block(self, use: BlockUse, parent: BlockUse, selected: str | None) -> None:
        for name in use.config.tensors(self.source.config.hidden_size):
            if not name.startswith("mixer."):
                self.keep(use.stored_name(name), parent.stored_name(name))
        for prefix, mixer in leaves(use.config).items():
            self.mixer(use, prefix, mixer, parent, f"mixers.{selected}.{prefix}" if selected else prefix)

    def mixer(self, use: BlockUse, prefix: str, mixer: MixerConfig, parent: BlockUse, preferred: str) -> None:
        """Take the weights of a mixer of the same type, or else derive them from an attention."""
        hidden = self.source.config.hidden_size
        names = {name: use.stored_name(f"mixer.{prefix}{name}") for name in mixer.tensors(hidden)}
        offers = sorted(leaves(parent.config).items(), key=lambda item: item[0] != preferred)
        if twins := [at for at, old in offers if type_of(old) == type_of(mixer)]:
            for local, name in names.items():
                self.keep(name, parent.stored_name(f"mixer.{twins[0]}{local}"))
            return
        attentions = [(at, old) for at, old in offers if isinstance(old, AttentionConfig) and self.derive]
        for at, attention in attentions:
            if from_attention.fits(attention, mixer):
                old_names = {name: parent.stored_name(f"mixer.{at}{name}") for name in attention.tensors(hidden)}
                old = {local: self.source.tensors[name] for local, name in old_names.items()}
                seeded = {local: self.seeded[name] for local, name in names.items()}
                for local, made in from_attention.derive(attention, old, mixer, seeded).items():
                    self.found.setdefault(
                        names[local], Made(made.tensor, tuple(map(old_names.__getitem__, made.sources)))
                    )
                return
        self.underived += [str(use.index)] if attentions else []


def _with_rows(table: LazyTensor, rows: int) -> LazyTensor:
    """Trim a table, or pad it with its mean row.

    A new token's logit is then the mean of the others, so it is never the likeliest. A row of zeros might be.
    """
    if rows < table.shape[0]:
        return table.rows(0, rows)

    @cache
    def mean() -> bytes:
        total = np.zeros(table.shape[1])
        for strip in read_strips(table):
            total += decode(strip, table.dtype).sum(0, dtype=np.float64)
        return (total / table.shape[0]).astype(np.float32).tobytes()

    padding = Held(rows - table.shape[0], table.shape[1], FLOAT32, lambda _, count: memoryview(mean() * count))
    return concatenate([table, LazyTensor((padding.rows, padding.columns), padding).cast(table.dtype)])
