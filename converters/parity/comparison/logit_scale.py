"""This module recognises a head whose logit scale was folded into its final norm, from the values and without torch.

It is the one fold that legacy models often need. The logits are linear in the norm's weight and bias, so if those hold
exactly the scaled values, the two heads agree on every input.
"""

from dataclasses import replace

import numpy as np

from blockport.converters.parity.comparison.settings import same_settings
from blockport.converters.parity.execution.parts import Part
from blockport.converters.tensors.evaluate import Evaluator
from blockport.model.config import HeadConfig
from blockport.model.config.normalization import LayerNormConfig, RMSNormConfig

_LARGEST_LOSS = 2**-20
"""Storing the scaled weights may cost this share of the largest. A tiny scale costs a zero-centred norm far more."""


def scaled_norm(first: Part[HeadConfig], second: Part[HeadConfig]) -> list[str]:
    """Name the norm's tensors if the heads' settings differ only in their scale, and those tensors make up for it."""
    mine, theirs, norm = first.config.logits_scale_factor, second.config.logits_scale_factor, first.config.normalization
    if mine == theirs or not theirs or not isinstance(norm, RMSNormConfig | LayerNormConfig):
        return []
    if type(norm) not in (RMSNormConfig, LayerNormConfig):  # A subclass may use its weights in another way.
        return []
    if not same_settings(replace(first, config=first.config.replace(logits_scale_factor=theirs)), second):
        return []
    names = [name for name in first.tensors if name.startswith("final_norm.")]
    with Evaluator() as evaluator, np.errstate(over="ignore", invalid="ignore"):
        for name in names:
            one = float(norm.zero_centered and name.endswith("weight"))
            scaled = (evaluator.values(first.tensors[name]).astype(np.float64) + one) * (mine / theirs)
            rounded, stored = (scaled - one).astype(np.float32), evaluator.values(second.tensors[name])
            loss = np.abs(stored.astype(np.float64) + one - scaled).max()
            if loss > _LARGEST_LOSS * np.abs(scaled).max() or not np.array_equal(rounded, stored):
                return []
    return names
