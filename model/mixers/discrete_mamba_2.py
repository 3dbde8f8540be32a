"""In Llamba's discrete Mamba-2 (Bick et al., 2025), the input gives each head's decay, and there is no step size."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from blockport.model.config.ssm import DiscreteMamba2Config
from blockport.model.context import Context
from blockport.model.kernels.functions import upcast
from blockport.model.layers.linear import input_projection
from blockport.model.recording import Probe


class DiscreteMamba2(nn.Module):
    def __init__(self, config: DiscreteMamba2Config, hidden_size: int) -> None:
        super().__init__()
        self.config = config
        self.widths = [config.input_parts[part] for part in "xbc"]
        self.D = config.d_weight.get_parameter(config.n_v_heads)
        self.in_proj = input_projection(config, hidden_size)
        self.convolution = config.convolution_layer.get_layer(config.convolved)
        self.out_proj = config.output_layer.get_layer(config.inner, hidden_size)
        self.log_decay, self.scan = Probe(), Probe()

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        *xBC, z, a = (self.in_proj[part](hidden) for part in "xbcza")
        x, B, C = self.convolution(torch.cat(xBC, -1), context).split(self.widths, -1)
        x = x.unflatten(2, (self.config.n_v_heads, -1))
        B, C = (each.unflatten(2, (self.config.n_qk_heads, -1)) for each in (B, C))
        y, state = context.kernels.ssd_scan(x, self.log_decay(-F.softplus(upcast(a))), B, C, context.recall(self))
        context.remember(self, state)
        return self.out_proj(self.scan(y.addcmul(x, self.D[:, None]).flatten(2)) * F.silu(upcast(z)))
