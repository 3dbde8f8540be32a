import torch
from torch import Tensor, nn

from blockport.model.config.mlp import MLPConfig
from blockport.model.config.section import known
from blockport.model.context import Context
from blockport.model.kernels.functions import activate
from blockport.model.layers.normalization import normalize, optional_norm


class MLP(nn.Module):
    def __init__(self, config: MLPConfig, hidden_size: int, output_size: int | None = None) -> None:
        super().__init__()
        self.config = config
        self.layer_1 = config.layer_1.get_layer(hidden_size, config.layer_1_size)
        self.layer_2 = config.layer_2.get_layer(config.width, output_size or hidden_size)
        self.output_gate = config.output_gate_layer.get_layer(hidden_size, 1) if config.output_gate_layer else None
        self.pre_norm = optional_norm(config.pre_norm, hidden_size)
        self.post_norm = optional_norm(config.post_norm, output_size or hidden_size)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        hidden = normalize(self.pre_norm, hidden)
        inner = context.project(self.layer_1, hidden)
        if self.config.gate_multiplier != 1:
            gate, up = inner.chunk(2, -1)
            inner = torch.cat([gate * self.config.gate_multiplier, up], -1)
        y = self.layer_2(activate(inner, known(self.config.activation), self.config.gated))
        return normalize(self.post_norm, y if self.output_gate is None else y * self.output_gate(hidden).sigmoid())
