"""This module measures how far an edit moved the logits. It holds one sublayer's weights at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.report import Check
from blockport.converters.parity.bytes_first import Request
from blockport.converters.parity.comparison.end_to_end import final_states
from blockport.converters.parity.comparison.error_metrics import Agreement, summarize
from blockport.converters.parity.execution import parts
from blockport.converters.parity.execution.forward import logit_chunks
from blockport.converters.parity.execution.inputs import choose_tokens
from blockport.converters.parity.execution.session import Session
from blockport.converters.runtime.weights import find_device


def with_movement(check: Check, source: Checkpoint, output: Checkpoint, request: Request) -> Check:
    """Add the figures of the main head, over the tokens that both vocabularies have. Only NaN or infinity fails."""
    models = source, output
    steps = sum(len(branch) for model in models for branch in parts.branches(model))
    session = Session(find_device(request.device), request.progress or (lambda *_: None), steps + 1)
    tokens = choose_tokens(models, windows=False)
    vocabulary = min(model.config.embeddings.vocab_size for model in models)

    def logits(model: Checkpoint) -> Iterator[list[Tensor]]:
        head = parts.heads(model)[0]
        shared = {**head.tensors, "output_weights": head.tensors["output_weights"].rows(0, vocabulary)}
        states = final_states(model, tokens.ids, session)[:1]
        return logit_chunks(replace(head, tensors=shared), states, tokens.ids.numel())

    def measure() -> Check:
        agreement = Agreement()
        for (before,), (after,) in zip(logits(source), logits(output), strict=True):
            agreement.add(before, after)
        figures = summarize([agreement])
        if not math.isfinite(figures["max_error"]):
            return Check(status="failed", detail="A logit of the source or of the edited model is NaN or infinite.")
        detail = (
            f"{check.detail} On {tokens.description}, the logits moved by up to {figures['max_error']:.3g}, "
            f"and the likeliest token changed at {1 - figures['top1_agreement']:.0%} of the positions."
        )
        return check.model_copy(update={**figures, "detail": detail, "inputs": tokens.description})

    measured = session.run(measure, *models)
    session.progress("verifying", session.total, session.total)
    if measured.status == "skipped":
        return check.model_copy(update={"not_exercised": [f"How far the logits moved. {measured.detail}"]})
    return measured
