"""This is the gated delta net of Yang, Kautz and Hatamizadeh (2024)."""

import torch
from torch import Tensor

from blockport.model.config.delta import GatedDeltaNetConfig
from blockport.model.context import Context
from blockport.model.layers.linear import Linear
from blockport.model.mixers.delta import DeltaRuleMixer


class GatedDeltaNet(DeltaRuleMixer):
    in_proj_qkvz: Linear
    in_proj_ba: Linear
    out_proj: Linear

    def __init__(self, config: GatedDeltaNetConfig, hidden_size: int) -> None:
        super().__init__(config, hidden_size, config.value_heads, 1, config.value_head_dim)
        self.config = config
        self.widths = [config.keys, config.keys, config.values]
        self.convolution = config.convolution_layer.get_layer(sum(self.widths))

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        config = self.config
        qkv, z = torch.split(self.in_proj_qkvz(hidden), [sum(self.widths), config.values], -1)
        b, a = self.in_proj_ba(hidden).chunk(2, -1)
        q, k, v = self.convolution(qkv, context).split(self.widths, -1)
        repeats = config.value_heads // config.key_heads
        q, k = (each.unflatten(2, (config.key_heads, -1)).repeat_interleave(repeats, 2) for each in (q, k))
        return self.out_proj(self.mix(q, k, v, a, b, z, context))
