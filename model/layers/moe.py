import torch
from torch import Tensor, nn
from torch.nn import functional as F

from blockport.model.config.mlp import HybridMoEConfig, MoEConfig
from blockport.model.config.section import known
from blockport.model.context import Context
from blockport.model.kernels.functions import activate, cast, upcast, without_autocast
from blockport.model.layers.linear import ExpertStack, Router
from blockport.model.layers.normalization import normalize, optional_norm
from blockport.model.recording import Probe

SINKHORN_ROUNDS = 30


class MixtureOfExperts(nn.Module):
    def __init__(self, config: MoEConfig, hidden_size: int) -> None:
        super().__init__()
        self.config = config
        self.router_scale = config.router_scale.get_parameter(hidden_size)
        self.router_per_expert_scale = config.router_per_expert_scale.get_parameter(config.experts)
        self.router_selection_bias = config.router_selection_bias.get_parameter(config.routed_experts)
        size, down, up = config.latent_size or hidden_size, config.latent_input_layer, config.latent_output_layer
        self.layer_1 = config.layer_1.get_layer(size, config.layer_1_size, (config.experts,))
        self.layer_2 = config.layer_2.get_layer(config.width, size, (config.experts,))
        self.latent_in = down.get_layer(hidden_size, size) if down else None
        self.latent_out = up.get_layer(size, hidden_size) if up else None
        router = Router(config.router.weight.get_parameter(config.routed_experts, hidden_size), None)
        self.router = config.router.freeze_if_unscaled(router)
        self.router_normalization = optional_norm(config.router_normalization, hidden_size)
        self.pre_norm = optional_norm(config.pre_norm, hidden_size)
        self.post_norm = optional_norm(config.post_norm, hidden_size)
        self.router_logits, self.chosen_experts, self.expert_weights = Probe(), Probe(), Probe()

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        config = self.config
        # Padding is left out, so that it counts neither in the balancing nor in the losses.
        x = hidden.flatten(0, 1) if context.mask is None else hidden[context.mask]
        logits = self.router_logits(self._logits(x))
        chosen, weights = route(config, logits, self.router_selection_bias, self.training)
        if context.losses is not None and len(x):
            context.losses.append(auxiliary_loss(config, logits, chosen))

        # Fast-LLM adds the shared experts in its top-k routing only.
        if config.shared_experts and config.routing != "sinkhorn":
            shared = torch.arange(config.routed_experts, config.experts, device=x.device).expand(len(x), -1)
            chosen, weights = torch.cat([chosen, shared], 1), F.pad(weights, (0, config.shared_experts), value=1.0)
        chosen = self.chosen_experts(chosen)
        if self.router_per_expert_scale is not None:
            weights = weights * self.router_per_expert_scale[chosen]
        x = normalize(self.pre_norm, x)
        x = x if self.latent_in is None else self.latent_in(x)
        y = self._experts(x, chosen, self.expert_weights(weights), context)
        y = normalize(self.post_norm, y if self.latent_out is None else self.latent_out(y))
        if context.mask is None:
            return y.view(hidden.shape)
        return y.new_zeros(hidden.shape).index_put_((context.mask,), y)

    def _experts(self, x: Tensor, chosen: Tensor, weights: Tensor, context: Context) -> Tensor:
        first: nn.Module = self.layer_1
        second: nn.Module = self.layer_2
        activation, gated = known(self.config.activation), self.config.gated
        # An offloaded layer has its weight only while it is called.
        offloaded = any(weight.is_meta for layer in (first, second) for weight in layer.parameters())
        if isinstance(first, ExpertStack) and isinstance(second, ExpertStack) and not offloaded:
            return context.kernels.experts(x, chosen, weights, first.weight, second.weight, activation, gated)
        # A kernel would read the layers' weights, and pass over the adapters that are wrapped around them.
        order = chosen.flatten().argsort(stable=True)
        tokens, counts = order // chosen.size(1), chosen.flatten().bincount(minlength=self.config.experts).tolist()
        outputs = second(activate(first(x[tokens], counts), activation, gated), counts)
        outputs = upcast(outputs) * weights.flatten()[order, None]
        return cast(outputs.new_zeros(x.shape).index_add_(0, tokens, outputs), x.dtype)

    def _logits(self, x: Tensor) -> Tensor:
        x = normalize(self.router_normalization, upcast(x))
        if self.router_scale is not None:
            x = x * self.router_scale
        with without_autocast(x):
            logits = self.router(x) * self.config.router_input_scale
        if self.training and (jitter := self.config.jitter_eps):
            logits = logits * torch.empty_like(logits).uniform_(1 - jitter, 1 + jitter)
        return logits


class HybridMoE(nn.Module):
    def __init__(self, config: HybridMoEConfig, hidden_size: int) -> None:
        super().__init__()
        self.dense = config.dense.get_layer(hidden_size)
        self.routed = config.routed.get_layer(hidden_size)
        self.pre_norm = optional_norm(config.pre_norm, hidden_size)
        self.post_norm = optional_norm(config.post_norm, hidden_size)

    def forward(self, hidden: Tensor, context: Context) -> Tensor:
        hidden = normalize(self.pre_norm, hidden)
        return normalize(self.post_norm, self.dense(hidden, context) + self.routed(hidden, context))


def route(config: MoEConfig, logits: Tensor, selection_bias: Tensor | None, training: bool) -> tuple[Tensor, Tensor]:
    """Choose each token's experts and their weights, [token, k], from the router's logits, [token, expert]."""
    sinkhorn = config.routing == "sinkhorn"
    independent = config.routing == "sigmoid" or (sinkhorn and config.experts_per_token == 1)
    scores = logits.sigmoid() if independent else logits.softmax(-1)
    with torch.no_grad():
        choice = sinkhorn_scores(logits) if sinkhorn and training else scores
        if selection_bias is not None:
            choice = choice + selection_bias
        if config.expert_groups > 1:
            choice = _within_best_groups(choice, config.expert_groups, config.groups_per_token)
        # Scores that have rounded to 0 or 1 tie, and then the logits decide.
        order = logits.argsort(dim=-1, descending=True, stable=True)
        ranks = choice.gather(-1, order).argsort(dim=-1, descending=True, stable=True)
        chosen = order.gather(-1, ranks[:, : config.experts_per_token])
    weights = logits.gather(-1, chosen).softmax(-1) if config.routing == "aux_loss" else scores.gather(-1, chosen)
    if config.normalize_weights:
        weights = weights / (weights.sum(-1, keepdim=True) + config.weight_sum_epsilon)
    return chosen, weights * config.routed_scale


def sinkhorn_scores(logits: Tensor) -> Tensor:
    """Rescale exp(logits) by Sinkhorn's iteration, until every token gives 1 and every expert receives the same."""
    for _ in range(SINKHORN_ROUNDS):
        logits = logits.log_softmax(0).log_softmax(1)
    return logits.exp()


def auxiliary_loss(config: MoEConfig, logits: Tensor, chosen: Tensor) -> Tensor:
    # Sigmoid scores are scaled to sum to 1, or the loss could be lowered by shrinking them all.
    probabilities = (F.logsigmoid(logits) if config.routing == "sigmoid" else logits).softmax(-1)
    assignments = torch.zeros_like(logits).scatter_(1, chosen, 1.0)
    imbalance = config.routed_experts * (probabilities.mean(0) * assignments.mean(0)).sum()
    z_loss = logits.logsumexp(-1).square().mean()
    return config.auxiliary_loss_coefficient * imbalance + config.z_loss_coefficient * z_loss


def _within_best_groups(choice: Tensor, groups: int, kept: int) -> Tensor:
    grouped = torch.unflatten(choice, 1, (groups, -1))
    group_scores = grouped.topk(min(2, grouped.size(2))).values.sum(-1)
    excluded = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, group_scores.topk(kept).indices, False)
    return grouped.masked_fill(excluded[..., None], -torch.inf).flatten(1)
