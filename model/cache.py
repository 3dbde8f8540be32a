"""A cache lets a model continue a sequence without reading it again."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

State = dict[nn.Module, Any]
"""A state holds what each module of a block has cached, for one use of that block."""

EXTRA_CAPACITY = 256


@dataclass
class Cache:
    """Pass an empty cache to the model with the prompts, and then again with each continuation."""

    lengths: Tensor | None = None
    """Each row has read this many tokens, without padding: [batch]."""
    states: dict[str, State] = field(default_factory=dict)
    """The keys are the paths of blocks, such as `decoder.3`."""


class KeyValueCache:
    """This holds the keys and values that later tokens can see. With a window, it has room for at most two windows."""

    def __init__(self, window: int | None) -> None:
        self.window = window
        self.buffers: list[Tensor] = []  # keys and values, each [batch, group, capacity, d]
        self.start = self.end = self.seen = 0
        self.padding: Tensor | None = None  # how many of the tokens seen were padding: [batch, 1]

    def extend(self, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Append keys and values, and return all that the new tokens may see, with a mask if any are padding."""
        time = k.size(2)
        # Backward needs the buffers as they were, so under autograd none is written twice.
        recording = torch.is_grad_enabled()
        spare = 0 if recording else min(EXTRA_CAPACITY, self.window or EXTRA_CAPACITY)
        if not self.buffers:
            self.buffers = [k[:, :, :0], v[:, :, :0]]
        read_only = self.buffers[0].is_inference() and not torch.is_inference_mode_enabled()
        if recording or read_only or self.end + time > self.buffers[0].size(2):
            self._reallocate(time + spare)
        for buffer, new in zip(self.buffers, (k, v), strict=True):
            buffer[:, :, self.end : self.end + time] = new
        self.end += time
        self.seen += time
        k, v = (buffer[:, :, self.start : self.end] for buffer in self.buffers)

        if mask is not None:
            self.padding = (~mask).sum(1, keepdim=True) + (0 if self.padding is None else self.padding)
        if self.padding is not None:
            mask = torch.arange(self.seen - k.size(2), self.seen, device=k.device) >= self.padding
        if self.window is not None:
            self.start = max(self.start, self.end - self.window + 1)
            if self.buffers[0].size(2) > 2 * self.window:
                self._reallocate(spare)
        return k, v, mask

    def _reallocate(self, room: int) -> None:
        kept = [buffer[:, :, self.start : self.end] for buffer in self.buffers]
        self.buffers = [nn.functional.pad(each, (0, 0, 0, room)) for each in kept]
        self.start, self.end = 0, self.end - self.start
