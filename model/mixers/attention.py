import torch
from torch import Tensor, nn
from torch.nn import functional as F

from blockport.model.cache import KeyValueCache
from blockport.model.config.attention import AttentionConfig
from blockport.model.config.section import known
from blockport.model.context import Context
from blockport.model.kernels.functions import cast
from blockport.model.layers.normalization import normalize, optional_norm
from blockport.model.layers.rotary import Rotary
from blockport.model.recording import Probe


class Attention(nn.Module):
    def __init__(self, config: AttentionConfig, hidden_size: int) -> None:
        super().__init__()
        self.config = config
        self.head_size = size = known(config.head_size)
        queries, keys = config.heads * size, known(config.head_groups) * size
        self.query = config.query_layer.get_layer(hidden_size, queries)
        self.key = config.key_layer.get_layer(hidden_size, keys)
        self.value = None if config.shared_key_value else config.value_layer.get_layer(hidden_size, keys)
        self.convolution = config.convolution_layer.get_layer(sum(config.widths)) if config.convolution_layer else None
        query_norm_size, key_norm_size = config.norm_sizes
        self.query_norm = optional_norm(config.query_norm, query_norm_size)
        self.key_norm = optional_norm(config.key_norm, key_norm_size)
        self.value_norm = optional_norm(config.value_norm, key_norm_size)
        gate = config.output_gate_layer
        self.output_gate = gate.get_layer(hidden_size, queries) if gate else None
        self.dense = config.dense_layer.get_layer(queries, hidden_size)
        self.rotary = Rotary(config.rotary, size)
        self.rotated_query, self.rotated_key, self.attended = Probe(), Probe(), Probe()

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        config = self.config
        parts = [context.project(layer, hidden) for layer in (self.query, self.key, self.value) if layer is not None]
        if self.convolution is not None:
            parts = self.convolution(torch.cat(parts, -1), context).split(config.widths, -1)
        q = self.rotated_query(self.rotary(self._normed_heads(parts[0], self.query_norm), context)).transpose(1, 2)
        k = self.rotated_key(self.rotary(self._normed_heads(parts[1], self.key_norm), context)).transpose(1, 2)
        v = self._normed_heads(parts[-1], self.value_norm).transpose(1, 2)
        # A checkpoint may store the three projections in different types.
        k, v = cast(k, q.dtype), cast(v, q.dtype)

        key_mask = context.mask
        if context.state is not None:
            cache = context.recall(self) or KeyValueCache(config.window_size)
            k, v, key_mask = cache.extend(k, v, context.mask)
            context.remember(self, cache)
        dropout = config.dropout if self.training else 0.0
        if config.causal:
            y = context.kernels.attention(q, k, v, config.score_scale, config.window_size, key_mask, dropout)
        else:  # Each row is one whole image.
            k, v = (each.repeat_interleave(q.size(1) // each.size(1), 1) for each in (k, v))
            y = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, scale=config.score_scale)
        y = self.attended(y.transpose(1, 2).flatten(2))
        return self.dense(y if self.output_gate is None else y * self.output_gate(hidden).sigmoid())

    def _normed_heads(self, x: Tensor, norm: nn.Module | None) -> Tensor:
        heads = (*x.shape[:2], -1, self.head_size)
        return normalize(norm, x).reshape(heads) if self.config.norm_across_heads else normalize(norm, x.reshape(heads))
