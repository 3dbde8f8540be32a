"""Kimi delta attention (Kimi Linear, 2025) is the delta rule with a decay for each key channel."""

from torch import Tensor

from blockport.model.config.delta import KimiDeltaAttentionConfig
from blockport.model.context import Context
from blockport.model.layers.linear import Linear
from blockport.model.mixers.delta import DeltaRuleMixer


class KimiDeltaAttention(DeltaRuleMixer):
    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    f_a_proj: Linear
    f_b_proj: Linear
    g_a_proj: Linear
    g_b_proj: Linear
    beta_proj: Linear
    o_proj: Linear

    def __init__(self, config: KimiDeltaAttentionConfig, hidden_size: int) -> None:
        super().__init__(config, hidden_size, config.heads, config.head_dim, config.head_dim)
        self.heads = config.heads
        self.q_conv = config.convolution_layer.get_layer(config.width)
        self.k_conv = config.convolution_layer.get_layer(config.width)
        self.v_conv = config.convolution_layer.get_layer(config.width)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        q = self.q_conv(self.q_proj(hidden), context).unflatten(2, (self.heads, -1))
        k = self.k_conv(self.k_proj(hidden), context).unflatten(2, (self.heads, -1))
        v = self.v_conv(self.v_proj(hidden), context)
        a, gate = self.f_b_proj(self.f_a_proj(hidden)), self.g_b_proj(self.g_a_proj(hidden))
        return self.o_proj(self.mix(q, k, v, a, self.beta_proj(hidden), gate, context))
