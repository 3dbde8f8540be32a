"""This is Mamba-2, the state-space dual layer of Dao and Gu (2024)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from blockport.model.config.ssm import SSDConfig
from blockport.model.context import Context
from blockport.model.kernels.functions import upcast
from blockport.model.layers.linear import input_projection
from blockport.model.layers.normalization import normalize
from blockport.model.recording import Probe


class SSD(nn.Module):
    def __init__(self, config: SSDConfig, hidden_size: int) -> None:
        super().__init__()
        self.config = config
        self.widths = [config.input_parts[part] for part in "xbc"]
        self.dt_bias = config.dt_bias_weight.get_parameter(config.heads)
        self.A_log = config.a_log_weight.get_parameter(config.heads)
        self.D = config.d_weight.get_parameter(config.heads)
        self.in_proj = input_projection(config, hidden_size)
        self.convolution = config.convolution_layer.get_layer(config.convolved)
        norm = config.normalization
        self.norm = None if norm is None else norm.get_layer(config.inner, config.head_groups)
        self.out_proj = config.output_layer.get_layer(config.inner, hidden_size)
        self.step_size, self.scan = Probe(), Probe()

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        config = self.config
        z, *xBC, dt = (self.in_proj[part](hidden) for part in ("z", "x", "b", "c", "dt"))
        x, B, C = self.convolution(torch.cat(xBC, -1), context).split(self.widths, -1)
        x = x.unflatten(2, (-1, config.head_size))
        B, C = (each.unflatten(2, (config.head_groups, -1)) for each in (B, C))

        dt = self.step_size(F.softplus(upcast(dt) + self.dt_bias).clamp(config.min_step_size, config.max_step_size))
        y, state = context.kernels.ssd_scan(
            x * dt[..., None], -upcast(self.A_log).exp() * dt, B, C, context.recall(self)
        )
        context.remember(self, state)
        y, gate = self.scan(y.addcmul(x, self.D[:, None]).flatten(2)), F.silu(upcast(z))
        y = normalize(self.norm, y) * gate if config.norm_before_gate else normalize(self.norm, y * gate)
        return self.out_proj(y)
