"""This module runs one model from its tokens to its heads, and compares its logits with those of other code."""

from collections.abc import Iterable

import torch
from torch import Tensor

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.report import Check
from blockport.converters.parity.comparison.error_metrics import (
    HALF_PRECISION_MARGIN,
    OTHER_CODE_MARGIN,
    Agreement,
    Gap,
    jitter,
    summarize,
)
from blockport.converters.parity.comparison.findings import Findings
from blockport.converters.parity.execution import inputs, parts
from blockport.converters.parity.execution.forward import (
    ResidualStream,
    Runner,
    context_for,
    embed,
    with_position_noise,
)
from blockport.converters.parity.execution.parts import Sublayer
from blockport.converters.parity.execution.session import Session


def final_states(checkpoint: Checkpoint, ids: Tensor, session: Session) -> list[Tensor]:
    """Run the model as it is stored, and return the hidden states that each head reads."""
    stream = ResidualStream(checkpoint.config, embed(parts.embeddings(checkpoint), ids, session.device))
    context = context_for(stream.hidden, session.backend)
    for branch in parts.branches(checkpoint):
        for sublayer in branch:
            stream.advance(sublayer, Runner(sublayer, session.device)(stream.hidden, context).output)
            session.advance()
        stream.end_branch()
    return stream.finals


class NoisyPass:
    """A pass in float32, with a twin that shows how far correct code that works in `dtype` may stray from it."""

    def __init__(self, checkpoint: Checkpoint, hidden: Tensor, session: Session, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.margin = OTHER_CODE_MARGIN if dtype == torch.float32 else HALF_PRECISION_MARGIN
        self.main, self.twin = (
            ResidualStream(checkpoint.config, hidden),
            ResidualStream(checkpoint.config, hidden.to(dtype)),
        )
        self.near_ties = torch.zeros(hidden.shape[:2], dtype=torch.bool, device=hidden.device)
        """This mask marks the tokens that other correct code may have routed to other experts."""
        self.idle_experts = False
        self._context = context_for(hidden, session.backend)
        self._twin_context = with_position_noise(self._context)

    def step(self, sublayer: Sublayer, runner: Runner | None = None) -> None:
        """`runner` is the sublayer in float32, if it is loaded already."""
        device = self.main.hidden.device
        runner = runner or Runner(sublayer, device)
        outcome, router = runner(self.main.hidden, self._context), runner.router
        hidden = self.twin.hidden
        if self.dtype == torch.float32:
            hidden = jitter(hidden)
        else:
            del runner
            runner = Runner(sublayer, device, self.dtype)
        twin = runner(hidden, self._twin_context, outcome, tie_margin=torch.inf)
        if router and outcome.router_logits is not None and twin.router_logits is not None:
            gap = Gap.between(outcome.router_logits, twin.router_logits)
            error = self.margin * torch.maximum(gap.errors, gap.errors.median())
            self.near_ties |= router.near_ties(outcome.router_logits, error).view_as(self.near_ties)
            self.idle_experts |= not router.reaches_all(outcome.router_logits)
        self.main.advance(sublayer, outcome.output)
        self.twin.advance(sublayer, twin.output)

    def end_branch(self) -> None:
        if self.dtype == torch.float32:
            self.twin.hidden = jitter(self.twin.hidden)
        self.main.end_branch()
        self.twin.end_branch()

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


def judge(
    findings: Findings, noisy: NoisyPass, heads: Iterable[Iterable[list[Tensor]]], success: str, described: str
) -> Check:
    """Compare our logits with other code's, and build the report's entry.

    Each head yields a chunk for each range of the vocabulary: our logits, the perturbed ones, and the other code's.
    """
    agreements, noise = [], 0.0
    for chunks in heads:
        agreements.append(Agreement())
        gap = None
        for ours, twin, theirs in chunks:
            agreements[-1].add(theirs, ours)
            gap = Gap.between(ours, twin).join(gap)
        noise = max(noise, gap.absolute_noise if gap else 0)
    tolerance = noisy.margin * noise
    errors = torch.stack([each.gap.errors for each in agreements]).amax(0)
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
