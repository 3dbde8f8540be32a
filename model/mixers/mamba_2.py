"""Fast-LLM's Mamba 2 is a Mamba 1 scan whose B and C come in groups, straight from the input."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from blockport.model.config.section import known
from blockport.model.config.ssm import Mamba2Config
from blockport.model.context import Context
from blockport.model.kernels.functions import upcast
from blockport.model.layers.linear import Linear, input_projection
from blockport.model.recording import Probe


class Mamba2(nn.Module):
    def __init__(self, config: Mamba2Config, hidden_size: int) -> None:
        super().__init__()
        self.config = config
        inner, rank = config.inner, known(config.dt_rank)
        self.repeats = inner // known(config.d_xb)
        self.A_log = config.a_log_weight.get_parameter(inner, config.state_size)
        self.D = config.d_weight.get_parameter(inner)
        self.in_proj = input_projection(config, hidden_size)
        self.convolution = config.convolution_layer.get_layer(config.convolved)
        self.dt_in_proj = config.dt_input_layer.get_layer(hidden_size, rank)
        self.dt_proj = config.dt_layer.get_layer(rank, inner)
        self.out_proj = config.output_layer.get_layer(inner, hidden_size)
        self.step_size, self.scan = Probe(), Probe()

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        z, x, B, C = (self.in_proj[part](hidden) for part in "zxbc")
        if self.config.repeat_kv_before_conv:
            x = self.convolution(self._repeat(x).flatten(2), context)
        else:
            x = self._repeat(self.convolution(x, context)).flatten(2)
        B, C = self._repeat(B), C.unflatten(2, (-1, self.config.state_size))

        r = self.dt_in_proj(hidden)
        dt = upcast(self.dt_proj(r))
        if self.dt_proj.bias is not None:
            # Fast-LLM adds the bias in the layer and again in the scan, and its checkpoints were trained that way.
            dt = dt + self._dt_bias(r)
        dt = self.step_size(F.softplus(dt))
        y, state = context.kernels.selective_scan(x, dt, -upcast(self.A_log).exp(), B, C, context.recall(self))
        context.remember(self, state)
        return self.out_proj(self.scan(y.addcmul(x, self.D)) * F.silu(upcast(z)))

    def _dt_bias(self, r: Tensor) -> Tensor:
        layer: nn.Module = self.dt_proj
        if isinstance(layer, Linear) and not layer.bias.is_meta:
            return layer.bias
        # An adapter around the layer may add to its bias, which must count twice before it is merged too.
        # A layer that is offloaded has its bias only while it runs.
        at_zero: Tensor = layer(torch.zeros_like(r[:, :1]))
        return at_zero / self.config.dt_layer.output_multiplier

    def _repeat(self, x: Tensor) -> Tensor:
        """Repeat the groups of x, from [batch, time, d_xb] to [batch, time, d_inner / state_size, state_size]."""
        return x.reshape(*x.shape[:2], -1, self.config.state_size).repeat_interleave(self.repeats, 2)
