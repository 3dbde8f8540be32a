"""This is Mamba 1 (Gu and Dao, 2023), with Jamba's optional norms on the step size, B and C."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from blockport.model.config.section import known
from blockport.model.config.ssm import MambaConfig
from blockport.model.context import Context
from blockport.model.kernels.functions import upcast
from blockport.model.layers.linear import input_projection
from blockport.model.layers.normalization import normalize, optional_norm
from blockport.model.recording import Probe


class Mamba(nn.Module):
    def __init__(self, config: MambaConfig, hidden_size: int) -> None:
        super().__init__()
        inner, rank, n = config.inner, known(config.dt_rank), config.state_size
        self.widths = [rank, n, n]
        self.A_log = config.a_log_weight.get_parameter(inner, n)
        self.D = config.d_weight.get_parameter(inner)
        self.in_proj = input_projection(config, hidden_size)
        self.convolution = config.convolution_layer.get_layer(inner)
        self.x_proj = config.x_projection_layer.get_layer(inner, sum(self.widths))
        self.dt_norm = optional_norm(config.dt_norm, rank)
        self.b_norm = optional_norm(config.b_norm, n)
        self.c_norm = optional_norm(config.c_norm, n)
        self.dt_proj = config.dt_layer.get_layer(rank, inner)
        self.out_proj = config.output_layer.get_layer(inner, hidden_size)
        self.step_size, self.scan = Probe(), Probe()

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        x, z = self.convolution(self.in_proj["x"](hidden), context), self.in_proj["z"](hidden)
        r, B, C = torch.split(self.x_proj(x), self.widths, -1)
        dt = self.step_size(F.softplus(upcast(self.dt_proj(normalize(self.dt_norm, r)))))
        B, C = normalize(self.b_norm, B)[:, :, None], normalize(self.c_norm, C)[:, :, None]
        y, state = context.kernels.selective_scan(x, dt, -upcast(self.A_log).exp(), B, C, context.recall(self))
        context.remember(self, state)
        return self.out_proj(self.scan(y.addcmul(x, self.D)) * F.silu(upcast(z)))
