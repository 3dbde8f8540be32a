import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from blockport.errors import UsageError
from blockport.model.cache import Cache
from blockport.model.layers.embeddings import check_token
from blockport.model.layers.vision import Images

if TYPE_CHECKING:
    from blockport.model.language_model import LanguageModel

DEFAULT_NEW_TOKENS = 64


@dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UsageError(
                f"temperature must be 0 or a positive number, found {self.temperature}. Use 0 for greedy decoding."
            )
        if self.top_k is not None and self.top_k < 1:
            raise UsageError(f"top_k must be at least 1, found {self.top_k}. Leave it out to sample from all tokens.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UsageError(
                f"top_p must be above 0 and at most 1, found {self.top_p}. Leave it out to sample from all tokens."
            )

    def generator(self, device: torch.device) -> torch.Generator | None:
        return None if self.seed is None else torch.Generator(device).manual_seed(self.seed % 2**64)

    def choose(self, logits: Tensor, generator: torch.Generator | None) -> Tensor:
        """Choose a token, [batch, 1], from each row of logits, [batch, vocabulary]."""
        best, tokens = logits.max(-1, keepdim=True)
        if not best.isfinite().all():
            raise UsageError(
                f"The model's logits are not finite: its weights are damaged, or overflow {logits.dtype}. "
                "Load the model in float32, or use an earlier checkpoint."
            )
        if self.temperature == 0:
            return tokens
        # With the best logit at 0 and in float64, no temperature is small enough to overflow.
        logits = (logits.double() - best) / self.temperature
        if self.top_k is None and self.top_p is None:
            return torch.multinomial(logits.softmax(-1), 1, generator=generator)
        logits, tokens = logits.topk(min(self.top_k or logits.size(-1), logits.size(-1)))
        probabilities = logits.softmax(-1)
        if self.top_p is not None:
            probabilities = probabilities.masked_fill(probabilities.cumsum(-1) - probabilities >= self.top_p, 0)
        return tokens.gather(-1, torch.multinomial(probabilities, 1, generator=generator))


def stream(
    model: "LanguageModel",
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampler: Sampler,
    stop_tokens: Collection[int],
    images: Images,
) -> Iterator[list[int | None]]:
    """Check the request at once, and return an iterator over each step's new tokens."""
    if max_new_tokens < 0:
        raise UsageError(f"max_new_tokens must not be negative, found {max_new_tokens}. Give 0 or more.")
    vision = model.config.vision_encoder
    image_token = vision.image_token if vision and images.pixel_values is not None else None
    input_ids, mask = _pad_left(prompts, model.config.embeddings.vocab_size, image_token, model.output_weights.device)
    # The last new token is never read back, so it needs no position.
    model.embeddings.check_length(input_ids.size(1) + max(max_new_tokens - 1, 0))
    return _steps(model, input_ids, mask, images, max_new_tokens, sampler, frozenset(stop_tokens))


def _steps(
    model: nn.Module,
    input_ids: Tensor,
    mask: Tensor | None,
    images: Images,
    count: int,
    sampler: Sampler,
    stops: frozenset[int],
) -> Iterator[list[int | None]]:
    cache, generator = Cache(), sampler.generator(input_ids.device)
    ended = [False] * len(input_ids)
    for _ in range(count):
        # The modes are left before each yield, or they would hold in the caller's code too.
        with torch.inference_mode(), _eval_mode(model):
            logits = model(input_ids, mask, cache, last_only=True, **images._asdict())
            input_ids = sampler.choose(logits[:, 0], generator)
        mask, images, tokens = None, Images(), input_ids[:, 0].tolist()
        ended = [done or token in stops for done, token in zip(ended, tokens, strict=True)]
        if all(ended):
            return
        yield [None if done else token for done, token in zip(ended, tokens, strict=True)]


def _pad_left(
    prompts: Sequence[Sequence[int]], vocab_size: int, image_token: int | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    if not len(prompts):
        raise UsageError("There are no prompts; give a list with a list of token ids for each.")
    rows = [prompt.tolist() if isinstance(prompt, Tensor) else prompt for prompt in prompts]
    for index, row in enumerate(rows):
        if not isinstance(row, Collection) or not all(isinstance(token, Integral) for token in row):
            raise UsageError(
                f"Prompt {index} must be a list of token ids, found {row!r:.80}. "
                "Tokenize each prompt, and pass a list of those lists."
            )
        if not len(row):
            raise UsageError(f"Prompt {index} is empty. Give it at least one token to start from.")
        words = set(row) - {image_token} or {0}
        check_token(min(words), vocab_size)
        check_token(max(words), vocab_size)
    width = max(map(len, rows))
    padded = torch.tensor([[0] * (width - len(row)) + list(map(int, row)) for row in rows], device=device)
    return padded, torch.tensor([[False] * (width - len(row)) + [True] * len(row) for row in rows], device=device)


@contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
