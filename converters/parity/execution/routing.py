"""Keeping the choice of experts from turning a rounding error into a large one, and reaching every expert."""

import torch
from torch import Tensor, nn

from blockport.model.layers.moe import MixtureOfExperts, route

FEWEST_TOKENS = 4
"""An expert counts as reached with this many tokens, since one may leave a row of it switched off."""
CLOSE = 1e-3
"""Router logits that differ by less than this share choose different experts only at a near tie."""


class Router:
    """Watches and steers one mixture of experts."""

    def __init__(self, moe: MixtureOfExperts) -> None:
        self._config, self._bias = moe.config, moe.router_selection_bias
        self.logits: Tensor | None = None
        """Of the last run: [token, expert]."""
        self.leader: Tensor | None = None
        """The logits of another run on the same tokens, which decides near ties."""
        self.closeness = CLOSE
        self.spread = False
        """Deal the tokens out to all experts in turn."""
        moe.router_logits.register_forward_hook(self._follow)
        moe.chosen_experts.register_forward_hook(self._deal)

    @classmethod
    def find(cls, module: nn.Module) -> "Router | None":
        return next((cls(each) for each in module.modules() if isinstance(each, MixtureOfExperts)), None)

    def reaches_all(self, logits: Tensor) -> bool:
        counts = self._choose(logits).flatten().bincount(minlength=self._config.routed_experts)
        return int(counts.min()) >= FEWEST_TOKENS

    def near_ties(self, logits: Tensor, error: Tensor) -> Tensor:
        """The tokens whose choice would change if their logits were off by `error`: [token]."""
        chosen = self._choose(logits)
        against = torch.ones_like(logits).scatter_(1, chosen, -1.0)
        return (self._choose(logits + against * error[:, None]) != chosen).any(1)

    def _choose(self, logits: Tensor) -> Tensor:
        return route(self._config, logits, self._bias, training=False)[0].sort(1).values

    def _follow(self, _module: nn.Module, _arguments: object, logits: Tensor) -> Tensor:
        self.logits, leader = logits, self.leader
        if leader is None or leader.shape != logits.shape:
            return logits
        close = (logits - leader).abs().amax(1) <= self.closeness * leader.abs().amax(1)
        flipped = (self._choose(logits) != self._choose(leader)).any(1)
        return torch.where((close & flipped)[:, None], leader, logits)

    def _deal(self, _module: nn.Module, _arguments: object, chosen: Tensor) -> Tensor:
        if not self.spread:
            return chosen
        count = self._config.experts_per_token
        turns = torch.arange(len(chosen) * count, device=chosen.device).view(-1, count) % self._config.routed_experts
        return torch.cat([turns, chosen[:, count:]], 1)
