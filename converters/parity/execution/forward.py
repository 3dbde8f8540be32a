"""This module loads and runs one part of a model. No more than one part's weights are in memory at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from blockport.converters.parity.execution.expert_groups import leave_experts_on_disk
from blockport.converters.parity.execution.expert_routing import TIE_MARGIN, RouterHooks
from blockport.converters.parity.execution.parts import Part, Sublayer
from blockport.converters.runtime.weights import assign, read_rows, row_ranges
from blockport.model.config import EmbeddingsConfig, HeadConfig, ModelConfig
from blockport.model.context import Context
from blockport.model.kernels import Backend
from blockport.model.layers.mlp import MLP
from blockport.model.layers.vision import ImageFeatures, PatchEmbeddings, PatchMerger

CHUNK_VALUES = 1 << 21
_GRID_WIDTH = 3


@dataclass(frozen=True)
class SublayerResult:
    output: Tensor
    update: Tensor
    """This is what the sublayer added to the residual stream. In `output`, a large stream could hide a fault."""
    router_logits: Tensor | None = None


class LoadedSublayer:
    """This class holds a sublayer's weights on a device and runs it. Built from None, it passes its input through."""

    def __init__(self, sublayer: Sublayer | None, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.router: RouterHooks | None = None
        self._block: nn.Module | None = None
        # The hook must not refer to this object: a cycle would keep the weights alive until the next collection.
        updates: list[Tensor] = []
        self._updates = updates
        if sublayer is not None:
            with torch.device("meta"):
                self._block = block = sublayer.config.build(sublayer.hidden_size)
            leave_experts_on_disk(block, sublayer, dtype)
            assign(block, sublayer.tensors, device, dtype)
            self.router, self._scale = RouterHooks.find(block), sublayer.config.residual_scale
            if sublayer.kind != "output_scale":
                last = getattr(block, f"post_{sublayer.kind}_norm") or getattr(block, sublayer.kind)
                last.register_forward_hook(lambda _module, _arguments, output: updates.append(output.clone()))

    def __call__(
        self,
        hidden: Tensor,
        context: Context,
        tie_breaker: SublayerResult | None = None,
        *,
        tie_margin: float = TIE_MARGIN,
        round_robin: bool = False,
    ) -> SublayerResult:
        """Run the sublayer. `tie_breaker` is an earlier result for the same tokens.

        That result chooses the experts wherever the two runs' router logits differ by less than `tie_margin`.
        """
        if self._block is None:
            return SublayerResult(hidden, torch.zeros_like(hidden))
        if router := self.router:
            router.tie_breaker = None if tie_breaker is None else tie_breaker.router_logits
            router.tie_margin, router.round_robin = tie_margin, round_robin
        output = self._block(hidden, context)
        if not self._updates:
            return SublayerResult(output, output - hidden)
        # A vision encoder's mixer runs once for each size of image, so its update has the patches in that order.
        update = torch.cat([each.flatten(0, 1) for each in self._updates]).view_as(hidden).float() * self._scale
        self._updates.clear()
        return SublayerResult(output, update, router.logits if router else None)


class LoadedEnd:
    """This class holds and runs a part of the vision encoder that lies outside its blocks."""

    def __init__(self, part: Part[Any], device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self._layer: nn.Module
        with torch.device("meta"):
            if part.kind == "adapter":
                self._layer = MLP(part.config, part.hidden_size, part.tensors["layer_2.weight"].shape[0])
            else:
                self._layer = (PatchMerger if part.kind == "merger" else PatchEmbeddings)(part.config, part.hidden_size)
        assign(self._layer, part.tensors, device, dtype)

    def __call__(self, hidden: Tensor, context: Context) -> Tensor:
        layer = self._layer
        output: Tensor = layer(hidden) if isinstance(layer, PatchEmbeddings) else layer(hidden, context)
        return output


def context_for(hidden: Tensor, backend: Backend, stride: int = 1) -> Context:
    """Make the context of a pass that starts from `hidden`, which therefore stands for the embeddings.

    A block of a vision encoder takes each row for one narrow image.
    """
    steps = torch.arange(hidden.size(1), device=hidden.device)[None]
    grid = torch.stack([steps // _GRID_WIDTH, steps % _GRID_WIDTH], -1)
    return Context(stride * steps, backend, embeddings=hidden, grid=stride * grid)


def with_position_noise(context: Context) -> Context:
    """Perturb the positions, since most other code computes rotary angles in float32, with an error that grows."""
    signs = torch.randn(context.positions.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    noise = torch.finfo(torch.float32).eps / 4 * signs.to(context.positions.device)
    return replace(context, positions=context.positions * (1 + noise), memo={})


def embed(
    part: Part[EmbeddingsConfig], ids: Tensor, device: torch.device, images: ImageFeatures | None = None
) -> Tensor:
    """Run the real layer on a table of only the rows that are needed."""
    tokens, places = torch.unique(
        ids.cpu() if images is None else ids.cpu().masked_fill(images.places, 0), return_inverse=True
    )
    tensors = {
        name: table.take(tokens.tolist()) if name == "word_embeddings_weight" else table.rows(0, ids.size(1))
        for name, table in part.tensors.items()
    }
    config = part.config.replace(vocab_size=len(tokens), num_position_embeddings=ids.size(1))
    with torch.device("meta"):
        layer = config.get_layer(part.hidden_size)
    assign(layer, tensors, device, torch.float32)
    hidden: Tensor = layer(places.to(device), Context.start(places.to(device)), images)
    return hidden


def logit_chunks(part: Part[HeadConfig], states: list[Tensor], tokens: int) -> Iterator[list[Tensor]]:
    """Yield the logits of each state, computed in that state's dtype, for one range of the vocabulary at a time.

    The more `tokens` there are, the smaller the ranges.
    """
    device, matrix = states[0].device, part.tensors["output_weights"]
    with torch.device("meta"):
        head = part.config.get_layer(part.hidden_size, None)
    assign(head, part.tensors, device, torch.float32)
    for start, count in row_ranges(matrix, CHUNK_VALUES * part.hidden_size // max(4 * tokens, part.hidden_size)):
        rows = read_rows(matrix, start, count).to(device)
        typed = {dtype: rows.to(dtype) for dtype in {state.dtype for state in states}}
        yield [head(state, typed[state.dtype]).float() for state in states]


class ResidualStream:
    """This class tracks one forward pass. Each extra head branches off at the input of the last decoder block."""

    def __init__(self, config: ModelConfig, hidden: Tensor) -> None:
        self.hidden = hidden
        self.finals: list[Tensor] = []
        """These are the hidden states that each head reads."""
        self._last = len(config.layout) - 1
        self._fork: Tensor | None = None

    def advance(self, sublayer: Sublayer | None, output: Tensor) -> None:
        if self._fork is None and sublayer is not None and sublayer.block == self._last:
            self._fork = self.hidden
        self.hidden = output

    def end_branch(self) -> None:
        self.finals.append(self.hidden)
        if self._fork is not None:
            self.hidden = self._fork
