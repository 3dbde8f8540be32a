"""The `kernels` check compares every available back end with `reference`, on a checkpoint's own weights."""

import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.report import BackendResult, Check
from blockport.converters.parity.comparison.error_metrics import (
    HALF_PRECISION_MARGIN,
    OTHER_CODE_MARGIN,
    Difference,
    jitter,
)
from blockport.converters.parity.comparison.findings import Findings, Location, within
from blockport.converters.parity.execution import inputs, parts
from blockport.converters.parity.execution.forward import (
    LoadedSublayer,
    ResidualStream,
    SublayerResult,
    context_for,
    embed,
)
from blockport.converters.parity.execution.parts import Sublayer
from blockport.converters.parity.execution.session import Session, fallbacks
from blockport.model.cache import State
from blockport.model.context import Context
from blockport.model.kernels import Backend, available_backends, backend_names, get_backend

_DECODED_TOKENS = 2


@dataclass
class _Score:
    """A score holds one back end's total time in one dtype, and its worst error relative to the tolerance."""

    seconds: float = 0.0
    error: float = 0.0
    tolerance: float | None = None

    def add(self, error: float, tolerance: float) -> None:
        worse = self.tolerance is None or error / tolerance > self.error / self.tolerance
        if worse or not within(error, tolerance):
            self.error, self.tolerance = error, tolerance


def check_kernels(checkpoint: Checkpoint, session: Session) -> Check:
    if not checkpoint.config.uses():
        return Check(status="skipped", detail="A model without blocks uses no kernels.")
    return _Comparison(checkpoint, session).run()


class _Comparison:
    def __init__(self, checkpoint: Checkpoint, session: Session) -> None:
        self.checkpoint, self.session = checkpoint, session
        self.backends = [get_backend(name, session.device) for name in available_backends(session.device)]
        self.reference = get_backend("reference", session.device)
        stored = max(checkpoint.tensors.values(), key=lambda tensor: tensor.size).dtype
        self.dtypes = {"float32": torch.float32} | (
            {stored.name: getattr(torch, stored.name)} if stored.size < 4 else {}
        )
        self.scores = {(backend.name, dtype): _Score() for backend in self.backends for dtype in self.dtypes}
        self.findings = Findings("A back end and the reference", {"the source": checkpoint.tensors})
        self.warm: set[tuple[str, ...]] = set()

    def run(self) -> Check:
        tokens = inputs.choose_tokens([self.checkpoint], windows=True)
        for backend in self.backends:
            backend.declined.clear()
        hidden = embed(parts.embeddings(self.checkpoint), tokens.ids, self.session.device)
        stream = ResidualStream(self.checkpoint.config, hidden)
        for branch in parts.branches(self.checkpoint):
            for sublayer in branch:
                output = self._sublayer(Location.of(sublayer), sublayer, stream.hidden)
                for name, inactive in sublayer.inactive_mixers.items():
                    self._sublayer(replace(Location.of(inactive), sublayer=f"mixer {name}"), inactive, stream.hidden)
                stream.advance(sublayer, output)
                self.session.advance()
            stream.end_branch()

        names = [backend.name for backend in self.backends]
        absent = [f"The {name} back end, which cannot run here." for name in backend_names() if name not in names]
        self.findings.not_exercised += tokens.not_exercised + absent
        self.findings.not_exercised += ["The vision encoder."] * bool(self.checkpoint.config.vision_encoder)
        results = [
            BackendResult(
                backend=name,
                dtype=dtype,
                passed=score.tolerance is not None and within(score.error, score.tolerance),
                relative_error=score.error,
                tolerance=score.tolerance,
                seconds=score.seconds,
                tokens_per_second=tokens.ids.numel() / score.seconds,
            )
            for (name, dtype), score in self.scores.items()
        ]
        fast = ", ".join(name for name in names if name != self.reference.name)
        return self.findings.conclude(
            f"Every block agrees with the reference on {fast}, in {' and '.join(self.dtypes)}.",
            inputs=f"{tokens.description}, at once and with the last {_DECODED_TOKENS} decoded from a cache",
            backends=results,
            fallbacks=[line for backend in self.backends for line in fallbacks(backend)],
        )

    def _sublayer(self, location: Location, sublayer: Sublayer, hidden: Tensor) -> Tensor:
        loaded = LoadedSublayer(sublayer, self.session.device)
        context = context_for(hidden, self.reference)
        expected = loaded(hidden, context)
        for name, dtype in self.dtypes.items():
            if dtype == torch.float32:
                noisy, margin = loaded(jitter(hidden), context, expected), OTHER_CODE_MARGIN
            else:
                del loaded
                loaded = LoadedSublayer(sublayer, self.session.device, dtype)
                noisy, margin = loaded(hidden.to(dtype), context, expected, tie_margin=torch.inf), HALF_PRECISION_MARGIN
            tolerance = margin * Difference.between(expected.update, noisy.update).relative_noise
            for backend in self.backends:
                score, narrow = self.scores[backend.name, name], hidden.to(dtype)
                # The first call of a kernel may compile it, which is no part of its speed.
                if (key := (backend.name, name, location.block_name, location.sublayer)) not in self.warm:
                    self.warm.add(key)
                    loaded(narrow, context_for(narrow, backend))
                started = self._now()
                whole = loaded(narrow, context_for(narrow, backend), expected, tie_margin=torch.inf)
                score.seconds += self._now() - started
                updates = {"": whole.update}
                if sublayer.kind == "mixer" and hidden.size(1) > _DECODED_TOKENS and backend is not self.reference:
                    updates[" when decoding"] = _decode(loaded, narrow, backend).update
                for mode, update in updates.items():
                    difference = Difference.between(expected.update, update)
                    score.add(difference.relative, tolerance)
                    if backend is not self.reference:
                        self.findings.compare(location, difference, tolerance, f"for {backend.name} in {name}{mode}")
        return expected.output

    def _now(self) -> float:
        if self.session.device.type == "cuda":
            torch.cuda.synchronize(self.session.device)
        return time.perf_counter()


def _decode(loaded: LoadedSublayer, hidden: Tensor, backend: Backend) -> SublayerResult:
    """Run the input as generation does: most of it at once, then the last tokens one at a time from a cache."""
    state: State = {}
    sizes = [hidden.size(1) - _DECODED_TOKENS, *[1] * _DECODED_TOKENS]
    positions = context_for(hidden, backend).positions
    steps = [
        loaded(piece, Context(where, backend, state=state, embeddings=piece))
        for piece, where in zip(torch.split(hidden, sizes, 1), torch.split(positions, sizes, 1), strict=True)
    ]
    return SublayerResult(torch.cat([step.output for step in steps], 1), torch.cat([step.update for step in steps], 1))
