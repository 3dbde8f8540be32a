"""A packed row holds several sequences. Mixers get them in separate rows, so that nothing can cross a border."""

from dataclasses import dataclass

import torch
from torch import Tensor

from blockport.errors import UsageError


@dataclass(frozen=True)
class Packing:
    starts: Tensor
    """This is true at the first token of each sequence: [batch, time]."""
    positions: Tensor
    """These count from the first token of each sequence: [batch, time]."""
    batches: tuple[tuple[Tensor, Tensor], ...]
    """Each batch has sequences of similar length, padded on the right. It is a pair of [sequence, time] tensors: each
    token's index in the flattened rows, and a mask that is false at the padding."""

    @classmethod
    def find(cls, position_ids: Tensor, tokens: Tensor) -> "Packing | None":
        """Find where positions restart at 0, or return None if no row does. `tokens` is false at padding."""
        if position_ids.shape not in (tokens.shape, (1, tokens.size(1))):
            raise UsageError(
                f"position_ids must have the shape of the input, {list(tokens.shape)}, "
                f"found {list(position_ids.shape)}. Give one position for each token."
            )
        position_ids = position_ids.to(tokens.device)
        follows = tokens[:, 1:] & tokens[:, :-1]
        jumps = follows & (torch.diff(position_ids) != 1)
        if not jumps.any():
            return None
        if (jumps & (position_ids[:, 1:] != 0)).any():
            raise UsageError(
                "position_ids must count up by one, or restart at 0 where a packed sequence begins. "
                "Number the tokens of each sequence from 0."
            )
        starts = tokens.clone()
        starts[:, 1:] &= jumps | ~follows
        steps = torch.arange(tokens.size(1), device=tokens.device)
        positions = (steps - (steps * starts).cummax(1).values) * tokens
        firsts = starts.flatten().nonzero()[:, 0]
        lengths = torch.bincount(starts.flatten().cumsum(0)[tokens.flatten()] - 1)
        # Lengths within a factor of two share a batch, so padding at most doubles the work.
        sizes, batches = lengths.float().log2().ceil(), []
        for size in torch.unique(sizes):
            first, length = firsts[sizes == size, None], lengths[sizes == size, None]
            offsets = steps[: int(length.max())]
            batches.append((first + offsets.minimum(length - 1), offsets < length))
        return cls(starts, positions, tuple(batches))

    @classmethod
    def unpadded(cls, positions: Tensor) -> "Packing":
        """Pack one row whose positions, [1, time], restart at 0. Only sequences of one length share a batch."""
        starts = positions == 0
        firsts, lengths = starts[0].nonzero(), torch.bincount(starts[0].cumsum(0) - 1)
        indices = (firsts[lengths == each] + torch.arange(each, device=firsts.device) for each in set(lengths.tolist()))
        return cls(starts, positions, tuple((each, each >= 0) for each in indices))
