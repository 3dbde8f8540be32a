from collections import OrderedDict
from dataclasses import replace

import torch
from torch import Tensor, nn

from blockport.errors import UsageError
from blockport.model.config.input_block import ADAPTABLE, InputBlockConfig
from blockport.model.context import Context
from blockport.model.kernels.functions import cast
from blockport.model.layers.normalization import normalize, optional_norm


class Body(nn.Module):
    """This is the part of an input block that its uses can share."""

    def __init__(self, config: InputBlockConfig, hidden_size: int) -> None:
        super().__init__()
        wide, attention = config.input_size(hidden_size), config.mixer
        self.norm_1 = optional_norm(config.normalization, wide)
        self.mixer = attention.get_layer(wide)
        # However wide its input is, the attention ends at the width of the model.
        self.mixer.dense = attention.freeze_if_unscaled(
            attention.dense_layer.get_layer(attention.widths[0], hidden_size)
        )
        self.norm_2 = optional_norm(config.normalization, hidden_size)
        self.mlp = config.mlp.get_layer(hidden_size)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        attended = self.mixer(normalize(self.norm_1, hidden), context)
        output: Tensor = self.mlp(normalize(self.norm_2, attended), context)
        return output


class InputBlock(nn.Module):
    def __init__(self, config: InputBlockConfig, hidden_size: int) -> None:
        super().__init__()
        self.config = config
        self.body = Body(config, hidden_size)
        self.adapters = nn.ModuleDict()
        for name in config.adapted_layers:
            outputs, inputs = self.body.get_parameter(f"{ADAPTABLE[name]}.weight").shape
            down = config.adapter_down_layer.get_layer(inputs, config.adapter_rank)
            up = config.adapter_up_layer.get_layer(config.adapter_rank, outputs)
            self.adapters[name] = nn.Sequential(OrderedDict[str, nn.Module](down=down, up=up))
        self.out_proj = config.output_layer.get_layer(hidden_size, hidden_size)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        if self.config.reads_embeddings:
            if context.embeddings is None:
                raise UsageError("This block reads the token embeddings. Run it with a context that has `embeddings`.")
            hidden = torch.cat([hidden, cast(context.embeddings, hidden.dtype)], -1)
        adapters = {self.body.get_submodule(ADAPTABLE[name]): adapter for name, adapter in self.adapters.items()}
        return self.out_proj(self.body(hidden, replace(context, adapters=adapters)))
