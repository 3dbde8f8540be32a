"""This module steers a mixture of experts, so that rounding cannot change its routing and each expert is tested."""

import torch
from torch import Tensor, nn

from blockport.model.layers.moe import MixtureOfExperts, route

FEWEST_TOKENS = 4
"""An expert counts as tested with this many tokens, since a single token may leave one of its neurons inactive."""
TIE_MARGIN = 1e-3
"""Two runs whose router logits differ by less than this fraction choose different experts only at a near tie."""


class RouterHooks:
    """These forward hooks record and override the routing of one mixture of experts."""

    def __init__(self, moe: MixtureOfExperts) -> None:
        self._config, self._bias = moe.config, moe.router_selection_bias
        self.logits: Tensor | None = None
        """These are the router's logits in the last run, of shape [token, expert]."""
        self.tie_breaker: Tensor | None = None
        """These are the router's logits in another run on the same tokens. They decide near ties."""
        self.tie_margin = TIE_MARGIN
        self.round_robin = False
        """If this is set, the router is ignored and the tokens go to all experts in turn."""
        moe.router_logits.register_forward_hook(self._break_ties)
        moe.chosen_experts.register_forward_hook(self._assign_in_turn)

    @classmethod
    def find(cls, module: nn.Module) -> "RouterHooks | None":
        return next((cls(each) for each in module.modules() if isinstance(each, MixtureOfExperts)), None)

    def reaches_all(self, logits: Tensor) -> bool:
        counts = self._choose(logits).flatten().bincount(minlength=self._config.routed_experts)
        return int(counts.min()) >= FEWEST_TOKENS

    def near_ties(self, logits: Tensor, error: Tensor) -> Tensor:
        """Return the mask of the tokens whose experts would change if their logits were off by `error`."""
        chosen = self._choose(logits)
        against = torch.ones_like(logits).scatter_(1, chosen, -1.0)
        return (self._choose(logits + against * error[:, None]) != chosen).any(1)

    def _choose(self, logits: Tensor) -> Tensor:
        return route(self._config, logits, self._bias, training=False)[0].sort(1).values

    def _break_ties(self, _module: nn.Module, _arguments: object, logits: Tensor) -> Tensor:
        self.logits, tie_breaker = logits, self.tie_breaker
        if tie_breaker is None or tie_breaker.shape != logits.shape:
            return logits
        close = (logits - tie_breaker).abs().amax(1) <= self.tie_margin * tie_breaker.abs().amax(1)
        flipped = (self._choose(logits) != self._choose(tie_breaker)).any(1)
        return torch.where((close & flipped)[:, None], tie_breaker, logits)

    def _assign_in_turn(self, _module: nn.Module, _arguments: object, chosen: Tensor) -> Tensor:
        if not self.round_robin:
            return chosen
        count = self._config.experts_per_token
        turns = torch.arange(len(chosen) * count, device=chosen.device).view(-1, count) % self._config.routed_experts
        return torch.cat([turns, chosen[:, count:]], 1)
