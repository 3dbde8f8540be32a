from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from blockport.errors import UsageError
from blockport.model.cache import Cache, State
from blockport.model.kernels import Backend, get_backend
from blockport.model.packing import Packing


@dataclass(frozen=True)
class Context:
    """Every layer receives the context of the pass beside the hidden state."""

    positions: Tensor
    """Positions count from each row's first token: [batch or 1, time]."""
    kernels: Backend
    mask: Tensor | None = None
    """The mask, [batch, time], is false at padding, which lies only at a row's ends. It is None without padding."""
    state: State | None = None
    """This is the running block's part of the cache, if there is a cache."""
    use: str = ""
    """The path of the running block tells the uses of a shared block apart."""
    losses: list[Tensor] | None = None
    """Layers add their auxiliary losses to this, if it is a list."""
    memo: dict[object, Any] = field(default_factory=dict)
    """Values that depend only on the positions are computed once and kept here for all blocks."""
    embeddings: Tensor | None = None
    """This is the input of the first block, which an input block may read again."""
    adapters: Mapping[nn.Module, nn.Module] = field(default_factory=dict)
    """The running use of a shared block adds these modules' outputs to those of its linear layers."""
    packing: Packing | None = None
    """This is set if a row holds several sequences. A mixer that is run through `mix` never sees it."""
    grid: Tensor | None = None
    """In a vision encoder, this holds each patch's row and column in its image: [batch, time, 2]."""

    @classmethod
    def start(
        cls,
        input_ids: Tensor,
        backend: str | None = None,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
    ) -> "Context":
        check_token_tensor(input_ids, "input_ids")
        batch, time = input_ids.shape
        lengths = None if cache is None else cache.lengths
        if lengths is not None and len(lengths) != batch:
            raise UsageError(
                f"The cache holds {len(lengths)} rows, but input_ids has {batch}. "
                "Use a new cache for a batch of another size."
            )
        mask = None if attention_mask is None else _padding_mask(attention_mask, input_ids, cache)
        if mask is None:
            positions = torch.arange(time, device=input_ids.device)[None]
        else:
            positions = (mask.cumsum(1) - 1).clamp(min=0)
        if lengths is not None:
            positions = positions + lengths[:, None]
        return cls(positions, get_backend(backend, input_ids.device), mask)

    def enter(self, use: str, cache: Cache | None) -> "Context":
        return replace(self, use=use, state=None if cache is None else cache.states.setdefault(use, {}))

    def recall(self, module: nn.Module) -> Any:
        """Return what this module passed to `remember` in the previous call, or None."""
        return None if self.state is None else self.state.get(module)

    def remember(self, module: nn.Module, value: object) -> None:
        if self.state is not None:
            self.state[module] = value

    def mix(self, mixer: nn.Module, x: Tensor) -> Tensor:
        """Run a mixer on each sequence of packed rows by itself, unless it declares that it `takes_packed_rows`."""
        if self.packing is None or getattr(mixer, "takes_packed_rows", False):
            y: Tensor = mixer(x, self)
            return y
        outputs, places = [], []
        for indices, real in self.packing.batches:
            embeddings = None if self.embeddings is None else self.embeddings.flatten(0, 1)[indices]
            positions = torch.arange(indices.size(1), device=x.device)[None]
            grid = None if self.grid is None else self.grid.flatten(0, 1)[indices.to(self.grid.device)]
            # Only text is padded. Its mixers are causal, so padding on the right needs no mask.
            apart = replace(
                self, positions=positions, mask=None, memo={}, embeddings=embeddings, packing=None, grid=grid
            )
            outputs.append(mixer(x.flatten(0, 1)[indices.to(x.device)], apart)[real.to(x.device)])
            places.append(indices[real].to(x.device))
        y = torch.cat(outputs)
        return y.new_zeros(x.shape).flatten(0, 1).index_copy(0, torch.cat(places), y).view(x.shape)

    def project(self, layer: nn.Module, x: Tensor) -> Tensor:
        """Apply a linear layer, with its adapter if it has one in this use."""
        y: Tensor = layer(x)
        return y + self.adapters[layer](x) if layer in self.adapters else y

    def without_padding(self, x: Tensor) -> Tensor:
        """Zero the padded positions of a [batch, time, channel] tensor."""
        return x if self.mask is None else x.masked_fill(~self.mask[..., None], 0)


def check_token_tensor(ids: object, name: str) -> None:
    if not isinstance(ids, Tensor):
        raise UsageError(
            f"{name} must be a tensor of shape [batch, time], found a {type(ids).__name__}. "
            "Convert it with torch.tensor."
        )
    if ids.dim() != 2 or not ids.numel():
        raise UsageError(
            f"{name} must have the shape [batch, time] and not be empty, found {list(ids.shape)}. "
            "Pass at least one token, and give a single sequence a batch axis with [None]."
        )
    if ids.dtype not in (torch.int32, torch.int64):
        raise UsageError(f"{name} must be int64 or int32, found {ids.dtype}. Convert it with .long().")


def _padding_mask(attention_mask: Tensor, input_ids: Tensor, cache: Cache | None) -> Tensor | None:
    if attention_mask.shape != input_ids.shape:
        raise UsageError(
            f"attention_mask must have the shape of input_ids, {list(input_ids.shape)}, "
            f"found {list(attention_mask.shape)}. "
            "Give one entry for each token of input_ids, and none for those in a cache."
        )
    if ((attention_mask != 0) & (attention_mask != 1)).any():
        raise UsageError(
            "attention_mask must hold only 1 for a token and 0 for padding. Pass the mask that the tokenizer returns."
        )
    mask = attention_mask.to(input_ids.device, torch.bool)
    if mask.all():
        return None
    # A convolution or a decay cannot step over a gap, so padding inside a row would change the result.
    after_start = ~mask & (mask.cumsum(1) > 0)
    if cache is None:
        if (mask & (after_start.cumsum(1) > 0)).any():
            raise UsageError("attention_mask has padding between the tokens of a row; pad only at the ends.")
    elif after_start.any() or (cache.lengths is not None and (~mask[:, 0] & (cache.lengths > 0)).any()):
        raise UsageError(
            "With a cache, attention_mask may have padding only before the first token of a row. Pad on the left."
        )
    return mask
