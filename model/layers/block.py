from torch import Tensor, nn
from torch.nn import functional as F

from blockport.model.config.block import BlockConfig
from blockport.model.context import Context
from blockport.model.kernels.functions import cast
from blockport.model.layers.linear import ScaledLinear
from blockport.model.layers.normalization import normalize, optional_norm


class Block(nn.Module):
    def __init__(self, config: BlockConfig, hidden_size: int) -> None:
        super().__init__()
        self.config = config
        self.output_scale = config.output_scale.get_parameter(1)
        norms = config.norms
        self.norm_1 = optional_norm(norms["norm_1"], hidden_size)
        self.norm_2 = optional_norm(norms["norm_2"], hidden_size)
        self.post_mixer_norm = optional_norm(norms["post_mixer_norm"], hidden_size)
        self.post_mlp_norm = optional_norm(norms["post_mlp_norm"], hidden_size)
        self.input_block = None if config.input_block is None else config.input_block.get_layer(hidden_size)
        self.mixer = None if config.mixer is None else config.mixer.get_layer(hidden_size)
        self.mlp = None if config.mlp is None else config.mlp.get_layer(hidden_size)
        self.multipliers = {
            path: layer.multipliers for path, layer in self.named_modules() if isinstance(layer, ScaledLinear)
        }

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        for path, multipliers in self.multipliers.items():
            multipliers.surround(self.get_submodule(path))
        if self.mixer is not None:
            x = hidden if self.input_block is None else hidden + context.mix(self.input_block, hidden)
            hidden = self._add(hidden, context.mix(self.mixer, normalize(self.norm_1, x)), self.post_mixer_norm)
        if self.mlp is not None:
            hidden = self._add(hidden, self.mlp(normalize(self.norm_2, hidden), context), self.post_mlp_norm)
        return hidden if self.output_scale is None else cast(hidden * self.output_scale, hidden.dtype)

    def _add(self, hidden: Tensor, update: Tensor, norm: nn.Module | None) -> Tensor:
        update = normalize(norm, update)
        if self.training:
            update = F.dropout(update, self.config.dropout)
        return hidden.add(cast(update, hidden.dtype), alpha=self.config.residual_scale)
