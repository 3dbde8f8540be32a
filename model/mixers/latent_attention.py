"""This is the multi-head latent attention of DeepSeek-V2 (2024)."""

import torch
from torch import Tensor, nn

from blockport.model.cache import KeyValueCache
from blockport.model.config.latent_attention import LatentAttentionConfig
from blockport.model.config.section import known
from blockport.model.context import Context
from blockport.model.kernels.functions import cast
from blockport.model.layers.normalization import normalize, optional_norm
from blockport.model.layers.rotary import Rotary
from blockport.model.recording import Probe


class LatentAttention(nn.Module):
    def __init__(self, config: LatentAttentionConfig, hidden_size: int) -> None:
        super().__init__()
        self.config = config
        rank, values = config.key_value_rank, known(config.value_head_size)
        query_input, query_down = config.query_rank or hidden_size, config.query_down_layer
        self.query_down = query_down.get_layer(hidden_size, query_input) if query_down else None
        self.query_norm = optional_norm(config.normalization, query_input) if query_down else None
        self.query = config.query_layer.get_layer(query_input, config.heads * config.key_size)
        self.key_value_down = config.key_value_down_layer.get_layer(hidden_size, rank + config.shared_key_size)
        self.key_value_norm = optional_norm(config.normalization, rank)
        self.key_value = config.key_value_layer.get_layer(rank, config.heads * (config.head_size + values))
        self.dense = config.dense_layer.get_layer(config.heads * values, hidden_size)
        self.rotary = Rotary(config.rotary, config.shared_key_size)
        self.rotated_query, self.rotated_key, self.attended = Probe(), Probe(), Probe()

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        config = self.config
        heads, size, rank = config.heads, config.head_size, config.key_value_rank
        q = self.query(hidden if self.query_down is None else normalize(self.query_norm, self.query_down(hidden)))
        q = torch.unflatten(q, 2, (heads, -1))
        q = self.rotated_query(torch.cat([q[..., :size], self._rotate(q[..., size:], context)], -1)).transpose(1, 2)

        down = self.key_value_down(hidden)[:, :, None]
        latent = normalize(self.key_value_norm, down[..., :rank]).transpose(1, 2)
        shared = self.rotated_key(self._rotate(down[..., rank:], context)).transpose(1, 2)
        key_mask = context.mask
        if context.state is not None:
            cache = context.recall(self) or KeyValueCache(config.window_size)
            latent, shared, key_mask = cache.extend(latent, shared, context.mask)
            context.remember(self, cache)

        # A checkpoint may store the projections in different types.
        expanded = torch.unflatten(cast(self.key_value(latent[:, 0]), q.dtype), 2, (heads, -1)).transpose(1, 2)
        k = torch.cat([expanded[..., :size], cast(shared, q.dtype).expand(-1, heads, -1, -1)], -1)
        v, dropout = expanded[..., size:], config.dropout if self.training else 0.0
        y = context.kernels.attention(q, k, v, config.score_scale, config.window_size, key_mask, dropout)
        return self.dense(self.attended(y.transpose(1, 2).flatten(2)))

    def _rotate(self, x: Tensor, context: Context) -> Tensor:
        """Interleaved pairs are first moved half a head apart. Queries and keys move alike, so the scores stay."""
        if self.config.interleaved_rotary:
            end = 2 * len(self.rotary.frequencies)
            x = torch.cat([x[..., 0:end:2], x[..., 1:end:2], x[..., end:]], -1)
        return self.rotary(x, context)
