"""A conversion may fold a setting into the weights. Folding all such settings on both sides makes them comparable."""

from contextlib import suppress
from functools import partial

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.output import UnfitError
from blockport.converters.core.settings import sections
from blockport.converters.rewrites import scales
from blockport.converters.rewrites.sharing import unshare, untie
from blockport.model.config import AttentionConfig


def fold_everything(checkpoint: Checkpoint, *, tied: bool) -> Checkpoint:
    """Return the same model with every factor and offset in its weights. `tied` lets the head stay tied."""
    checkpoint = unshare(checkpoint.fork().replace(moments={}))
    attention = {path: 1.0 for path, each in sections(checkpoint.config) if isinstance(each, AttentionConfig)}
    checkpoint = checkpoint if tied else untie(checkpoint)
    for fold in (
        scales.fold_zero_centring,
        scales.fold_embedding_scale,
        scales.fold_logit_scale,
        scales.fold_residual_scales,
        partial(scales.fold_score_scales, scales=attention),
    ):
        with suppress(UnfitError):  # What no weight can absorb here, no conversion has folded.
            checkpoint = fold(checkpoint)
    return checkpoint
