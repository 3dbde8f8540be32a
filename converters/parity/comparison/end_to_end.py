"""This module runs one model from its tokens to its heads, and compares its logits with those of other code."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.report import Check
from blockport.converters.parity.comparison.error_metrics import (
    HALF_PRECISION_MARGIN,
    OTHER_CODE_MARGIN,
    Agreement,
    Difference,
    jitter,
    summarize,
)
from blockport.converters.parity.comparison.findings import Findings
from blockport.converters.parity.execution import inputs, parts
from blockport.converters.parity.execution.forward import (
    LoadedEnd,
    LoadedSublayer,
    ResidualStream,
    context_for,
    embed,
    with_position_noise,
)
from blockport.converters.parity.execution.images import ShownImages
from blockport.converters.parity.execution.parts import Part, Sublayer
from blockport.converters.parity.execution.session import Session
from blockport.model.config.section import known
from blockport.model.context import Context


def final_states(
    checkpoint: Checkpoint, ids: Tensor, session: Session, shown: ShownImages | None = None
) -> list[Tensor]:
    """Run the model as it is stored, and return the hidden states that each head reads."""
    stream = NoisyPass.from_tokens(checkpoint, ids, shown, session, torch.float32).main
    context = context_for(stream.hidden, session.backend)
    for branch in parts.branches(checkpoint):
        for sublayer in branch:
            stream.advance(sublayer, LoadedSublayer(sublayer, session.device)(stream.hidden, context).output)
            session.advance()
        stream.end_branch()
    return stream.finals


class NoisyPass:
    """This forward pass also measures rounding noise, by carrying two residual streams.

    `main` is computed in float32. `perturbed` is computed in `dtype`, or with jittered inputs if that is float32 too,
    so it shows how far other correct code may stray from `main`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        hidden: Tensor,
        session: Session,
        dtype: torch.dtype,
        context: Context | None = None,
    ) -> None:
        """A pass that does not start from the embeddings needs a `context`."""
        self.dtype = dtype
        self.margin = OTHER_CODE_MARGIN if dtype == torch.float32 else HALF_PRECISION_MARGIN
        self.main, self.perturbed = (
            ResidualStream(checkpoint.config, hidden),
            ResidualStream(checkpoint.config, hidden.to(dtype)),
        )
        self.near_ties = torch.zeros(hidden.shape[:2], dtype=torch.bool, device=hidden.device)
        """This mask marks the tokens that other correct code may have routed to other experts."""
        self.idle_experts = False
        self._context = context or context_for(hidden, session.backend)
        self._perturbed_context = with_position_noise(self._context)

    @classmethod
    def from_tokens(
        cls, checkpoint: Checkpoint, ids: Tensor, shown: ShownImages | None, session: Session, dtype: torch.dtype
    ) -> "NoisyPass":
        """Start at the first block of the decoder. Both streams have then passed through the vision encoder."""
        table = parts.embeddings(checkpoint)
        if shown is None:
            return cls(checkpoint, embed(table, ids, session.device), session, dtype)
        patches, context = shown.start(known(checkpoint.config.vision_encoder), session)
        seeing = cls(checkpoint, patches, session, dtype, context)
        for part in parts.encoder(checkpoint):
            seeing.step(part)
            session.advance()
        streams = seeing.main, seeing.perturbed
        main, perturbed = (embed(table, ids, session.device, shown.place(each.hidden)) for each in streams)
        noisy = cls(checkpoint, main, session, dtype)
        noisy.perturbed.hidden, noisy.idle_experts = perturbed.to(dtype), seeing.idle_experts
        return noisy

    def _step_end(self, part: Part[Any]) -> None:
        main, perturbed = self.main, self.perturbed
        main.hidden = LoadedEnd(part, main.hidden.device)(main.hidden, self._context)
        hidden = jitter(perturbed.hidden) if self.dtype == torch.float32 else perturbed.hidden
        perturbed.hidden = LoadedEnd(part, hidden.device, self.dtype)(hidden, self._context)

    def step(self, sublayer: Sublayer, loaded: LoadedSublayer | None = None) -> None:
        """Advance both streams by one part. Pass `loaded` if it is a sublayer that is already loaded in float32."""
        if sublayer.block is None:
            self._step_end(sublayer)
            return
        device = self.main.hidden.device
        loaded = loaded or LoadedSublayer(sublayer, device)
        outcome, router = loaded(self.main.hidden, self._context), loaded.router
        hidden = self.perturbed.hidden
        if self.dtype == torch.float32:
            hidden = jitter(hidden)
        else:
            del loaded
            loaded = LoadedSublayer(sublayer, device, self.dtype)
        perturbed = loaded(hidden, self._perturbed_context, outcome, tie_margin=torch.inf)
        if router and outcome.router_logits is not None and perturbed.router_logits is not None:
            difference = Difference.between(outcome.router_logits, perturbed.router_logits)
            error = self.margin * torch.maximum(difference.errors, difference.errors.median())
            self.near_ties |= router.near_ties(outcome.router_logits, error).view_as(self.near_ties)
            self.idle_experts |= not router.reaches_all(outcome.router_logits)
        self.main.advance(sublayer, outcome.output)
        self.perturbed.advance(sublayer, perturbed.output)

    def end_branch(self) -> None:
        if self.dtype == torch.float32:
            self.perturbed.hidden = jitter(self.perturbed.hidden)
        self.main.end_branch()
        self.perturbed.end_branch()

    def comparable(self, wrong: Tensor) -> Tensor:
        """Return the mask of the tokens that count in the verdict.

        If a sequence first goes wrong at a near tie between experts, its wrong tokens are left out, since one changed
        choice of expert affects all later tokens.
        """
        wrong = wrong.view_as(self.near_ties)
        excused = self.near_ties.gather(1, wrong.int().argmax(1, keepdim=True))
        return ~(wrong & excused).flatten()


def unexercised(checkpoint: Checkpoint, noisy: NoisyPass) -> list[str]:
    """List what a comparison cannot test when the other code takes only tokens as input."""
    gaps = ["Experts that the router gave few tokens or none."] if noisy.idle_experts else []
    if inputs.has_rotary(checkpoint.config):
        gaps.append(f"Rotary positions past {noisy.near_ties.size(1):,}.")
    inactive_mixers = any(each.inactive_mixers for branch in parts.branches(checkpoint) for each in branch)
    return gaps + ["The inactive mixers."] * inactive_mixers


def conclude_end_to_end(
    findings: Findings, noisy: NoisyPass, heads: Iterable[Iterable[list[Tensor]]], success: str, described: str
) -> Check:
    """Compare our logits with other code's, and build the report's entry.

    Each head yields a chunk for each range of the vocabulary: our logits, the perturbed ones, and the other code's.
    """
    agreements, noise = [], 0.0
    for chunks in heads:
        agreements.append(Agreement())
        difference = None
        for ours, perturbed, theirs in chunks:
            agreements[-1].add(theirs, ours)
            difference = Difference.between(ours, perturbed).join(difference)
        noise = max(noise, difference.absolute_noise if difference else 0)
    tolerance = noisy.margin * noise
    errors = torch.stack([each.difference.errors for each in agreements]).amax(0)
    kept = noisy.comparable(errors > tolerance) | ~errors.isfinite()
    if left_out := int((~kept).sum()):
        findings.not_exercised.append(f"{left_out} tokens that follow a near tie between experts.")
    figures = summarize(agreements, kept)
    findings.compare_logits(figures["max_error"], tolerance)
    check = findings.conclude(success, tolerance=tolerance, inputs=described, **figures)
    if check.status == "passed" and 2 * left_out > len(kept) and not check.blocks:
        detail = (
            "Most tokens differ after a near tie between experts, so rounding cannot be told from a fault. "
            "Compare with logits that were recorded in float32, on other tokens."
        )
        return check.model_copy(update={"status": "skipped", "detail": detail})
    return check
