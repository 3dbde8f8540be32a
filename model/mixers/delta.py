import torch
from torch import Tensor, nn
from torch.nn import functional as F

from blockport.model.config.delta import DeltaRuleConfig
from blockport.model.context import Context
from blockport.model.kernels.functions import activate, upcast
from blockport.model.recording import Probe


class DeltaRuleMixer(nn.Module):
    def __init__(self, config: DeltaRuleConfig, hidden_size: int, heads: int, decays: int, value_size: int) -> None:
        """Each head has `decays` decay rates: one, or one for each key channel."""
        super().__init__()
        self.gate_activation = config.normalization.activation
        self.max_beta = 2.0 if config.negative_eigenvalues else 1.0
        self.dt_bias = config.dt_bias_weight.get_parameter(heads * decays)
        self.A_log = config.a_log_weight.get_parameter(heads)
        for name, (field, inputs, outputs) in config.projections(hidden_size).items():
            self.add_module(name, getattr(config, field).get_layer(inputs, outputs))
        self.norm = config.normalization.get_layer(value_size)
        self.log_decay, self.scan = Probe(), Probe()

    def mix(self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, gate: Tensor, context: Context) -> Tensor:
        """q and k are [batch, time, head, key]. The other inputs and the result are [batch, time, head x size]."""
        by_head = (*q.shape[:3], -1)
        q, k = _l2_normalize(q) * q.size(-1) ** -0.5, _l2_normalize(k)
        g = self.log_decay(-upcast(self.A_log).exp()[:, None] * F.softplus(upcast(a) + self.dt_bias).view(by_head))
        beta = self.max_beta * upcast(b).sigmoid()
        o, state = context.kernels.delta_rule(q, k, v.view(by_head), g, beta, context.recall(self))
        context.remember(self, state)
        normed: Tensor = self.norm(self.scan(o))
        return normed.flatten(2) * activate(upcast(gate), self.gate_activation)


def _l2_normalize(x: Tensor) -> Tensor:
    x = upcast(x)
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)
