"""The `logits` check runs what differs between two checkpoints side by side in our model, a sublayer at a time."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.report import Check, Drift
from blockport.converters.parity.comparison import casts
from blockport.converters.parity.comparison.end_to_end import final_states
from blockport.converters.parity.comparison.error_metrics import (
    BLOCK_MARGIN,
    END_TO_END_MARGIN,
    EPSILON,
    Agreement,
    Difference,
    jitter,
    summarize,
)
from blockport.converters.parity.comparison.findings import Causes, Findings, Location
from blockport.converters.parity.comparison.identity import Identity, all_blocks
from blockport.converters.parity.comparison.settings import differing_settings
from blockport.converters.parity.comparison.thresholds import differing_thresholds
from blockport.converters.parity.execution import inputs, parts
from blockport.converters.parity.execution.forward import (
    CHUNK_VALUES,
    LoadedEnd,
    LoadedSublayer,
    ResidualStream,
    SublayerResult,
    context_for,
    embed,
    logit_chunks,
)
from blockport.converters.parity.execution.parts import C, Part, Sublayer
from blockport.converters.parity.execution.session import Session
from blockport.converters.runtime.weights import read_rows, row_ranges
from blockport.converters.tensors.dtypes import DType
from blockport.model.config import HeadConfig
from blockport.model.config.section import known
from blockport.model.layers.vision import ImageFeatures


def check_logits(
    first: Checkpoint, second: Checkpoint, identity: Identity, roles: tuple[str, str], session: Session
) -> Check:
    """Compare two checkpoints that have passed `check_sizes`. Messages call them by their `roles`."""
    return _Comparison(first, second, identity, roles, session).run()


class _Comparison:
    """Both sides of each sublayer get the first model's residual stream, so a fault shows only where it is.

    That stream is `main`. Two more run from end to end: `other` is the second model's own, and `perturbed` is the first
    model's with jittered inputs, which measures rounding noise. All three pass by the sublayers that are identical.
    """

    def __init__(
        self, first: Checkpoint, second: Checkpoint, identity: Identity, roles: tuple[str, str], session: Session
    ) -> None:
        self.sides, self.identity, self.session = (first, second), identity, session
        self.passed_by = 0
        images = any(each.location.stack != "decoder" for each in identity.to_run)
        self.tokens = inputs.choose_tokens(self.sides, windows=False, images=images)
        self.findings = Findings("The two", {roles[0]: first.tensors, roles[1]: second.tensors})
        self.findings.not_exercised += self.tokens.not_exercised
        self.cast_dtypes: set[DType] = set()
        self.tried: set[tuple[object, ...]] = set()
        self.trials: dict[str, None] = {}
        # A tied output matrix absorbs the embedding scale too, and the final norm then has to undo it.
        self.head_ratios = [first.config.embeddings.embedding_scale / second.config.embeddings.embedding_scale]

    def run(self) -> Check:
        first, second = self.sides
        self._embeddings(self._encoder())
        branches = parts.branches(first), parts.branches(second)
        for mine, theirs in zip(*branches, strict=False):
            for pair in parts.align(mine, theirs):
                self._step(*pair)
                self.session.advance()
            for stream in (self.main, self.other, self.perturbed):
                stream.end_branch()
        if (counts := [len(each) for each in branches])[0] != counts[1]:
            surplus = max(branches, key=len)[min(counts)][0]
            self.findings.fail(Location.of(surplus), f"one has {counts[0]} prediction heads and the other {counts[1]}")

        heads = list(zip(parts.heads(first), parts.heads(second), strict=False))
        agreements, noises = zip(*(self._head(index, *pair) for index, pair in enumerate(heads)), strict=True)
        figures, tolerance = summarize(list(agreements)), END_TO_END_MARGIN * max(noises)
        self.findings.compare_logits(figures["max_error"], tolerance)
        drift = self._drift(heads) if self.cast_dtypes else None

        detail = f"The two agree in {all_blocks(first.config)} and in their logits"
        if drift:
            if drift.max_error is None:
                self.findings.fail_not_finite(Location("logits"), "after the cast")
            detail += f", but for a cast to {' and '.join(drift.dtypes)}"
        tokens = self.tokens.description
        if self.passed_by:
            detail += f". Sublayers that are identical, and were not run: {self.passed_by}"
            tokens += ", through the sublayers that differ and no others"
        described = "; ".join([tokens, "every row of the embeddings and the head", *self.trials])
        return self.findings.conclude(f"{detail}.", tolerance=tolerance, drift=drift, inputs=described, **figures)

    def _undo_cast(self, first: Part[C], second: Part[C]) -> tuple[Part[C], Part[C], Causes]:
        ratios = self.head_ratios if first.kind == "head" else []
        mine, theirs, types = casts.undo_cast(first, second, ratios)
        self.cast_dtypes |= types

        def causes() -> tuple[list[str], list[str]]:
            return casts.differing_tensors(first, second, ratios), differing_settings(first, second)

        return mine, theirs, causes

    def _encoder(self) -> list[ImageFeatures | None]:
        """Compare the vision encoders, and return the features of `main`, `other` and `perturbed`."""
        pairs, shown = parts.align_encoders(*self.sides), self.tokens.shown
        if shown is None:
            unsettled = {each.location for each in self.identity.to_run}
            for location in (each.location for each in self.identity.pairings if each.location.stack != "decoder"):
                if location in unsettled:
                    self.findings.fail(location, "it is not identical, and no image fits into the model")
                else:
                    self.identity.record(self.findings, location)
            return [None] * 3
        config = self.sides[0].config
        patches, self.context = shown.start(known(config.vision_encoder), self.session)
        self.other_context = self.context
        self.main, self.other, self.perturbed = streams = [ResidualStream(config, patches) for _ in range(3)]
        for first, second in pairs:
            if first and second and first.block is None:
                self._end(first, second)
            else:
                self._step(first, second)
            self.session.advance()
        return [shown.place(each.hidden) for each in streams]

    def _end(self, first: Part[Any], second: Part[Any]) -> None:
        """Compare two patch embeddings, mergers or adapters. They change the width, so even identical ones run."""
        first, second, causes = self._undo_cast(first, second)
        location, hidden, context = Location.of(first), self.main.hidden, self.context
        mine, theirs = (LoadedEnd(side, self.session.device) for side in (first, second))
        noise = 0.0
        trials = [inputs.Trial("", hidden), inputs.tiny_input(hidden, hidden.size(1))]
        for trial in [] if self.identity.skips(location) else trials:
            expected, noisy = (mine(x, context) * first.embedding_scale for x in (trial.hidden, jitter(trial.hidden)))
            noise = max(noise, Difference.between(expected, noisy).relative_noise)
            difference = Difference.between(expected, theirs(trial.hidden, context) * second.embedding_scale)
            self.findings.compare(location, difference, BLOCK_MARGIN * noise, trial.label, causes)
        self.identity.record(self.findings, location)
        self.main.hidden, self.other.hidden = mine(hidden, context), theirs(self.other.hidden, context)
        self.perturbed.hidden = mine(jitter(self.perturbed.hidden), context)

    def _embeddings(self, features: list[ImageFeatures | None]) -> None:
        *sides, causes = self._undo_cast(*map(parts.embeddings, self.sides))
        location = Location("embeddings")
        for name in () if self.identity.skips(location) else sides[0].tensors | sides[1].tensors:
            tables = [side.tensors.get(name) for side in sides]
            if tables[0] is None or tables[1] is None or tables[0].shape != tables[1].shape:
                self.findings.fail(location, "their tables of positions do not match", causes)
                continue
            scales = [side.config.embedding_scale for side in sides]
            for start, count in row_ranges(tables[0], CHUNK_VALUES):
                mine = read_rows(tables[0], start, count).float() * scales[0]
                theirs = read_rows(tables[1], start, count).float() * scales[1]
                # A single product, so its rounding error is known.
                self.findings.compare(location, Difference.between(mine, theirs), BLOCK_MARGIN * EPSILON, "", causes)
        self.identity.record(self.findings, location)
        ids, device = self.tokens.ids, self.session.device
        mine, theirs = (embed(side, ids, device, images) for side, images in zip(sides, features, strict=False))
        noisy = embed(sides[0], ids, device, features[2]) if features[2] else mine
        self.main, self.other = ResidualStream(self.sides[0].config, mine), ResidualStream(self.sides[1].config, theirs)
        self.perturbed = ResidualStream(self.sides[0].config, noisy if torch.equal(mine, theirs) else jitter(noisy))
        self.context, self.other_context = (context_for(each, self.session.backend) for each in (mine, theirs))

    def _step(self, first: Sublayer | None, second: Sublayer | None) -> None:
        present = first or second
        assert present
        location = Location.of(present)
        outputs = self._sublayer(location, first, second, onward=True)
        inactive_mixers = [side.inactive_mixers if side else {} for side in (first, second)]
        for name in inactive_mixers[0] | inactive_mixers[1]:
            inactive = replace(location, sublayer=f"mixer {name}")
            if name in inactive_mixers[0] and name in inactive_mixers[1]:
                self._sublayer(inactive, inactive_mixers[0][name], inactive_mixers[1][name], onward=False)
                self.trials["the inactive mixers"] = None
            else:
                self.findings.fail(inactive, "only one of them has this inactive mixer")
        for stream, side, output in zip(
            (self.main, self.other, self.perturbed), (first, second, first), outputs, strict=True
        ):
            stream.advance(side, output)

    def _sublayer(
        self, location: Location, first: Sublayer | None, second: Sublayer | None, onward: bool
    ) -> list[Tensor]:
        """Compare two sublayers, and return the next values of `main`, `other` and `perturbed`."""
        paired = first is not None and second is not None
        if paired and self.identity.skips(location):
            self.passed_by += 1
            outputs = [stream.hidden for stream in (self.main, self.other, self.perturbed)]
        else:
            outputs = self._run_sublayer(location, first, second, onward)
        if paired:
            self.identity.record(self.findings, location)
        return outputs

    def _run_sublayer(
        self, location: Location, first: Sublayer | None, second: Sublayer | None, onward: bool
    ) -> list[Tensor]:
        present = [side for side in (first, second) if side]
        hidden, device = self.main.hidden, self.session.device
        causes: Causes | None = None
        if first and second:
            first, second, causes = self._undo_cast(first, second)
        trials = [
            inputs.Trial("", hidden),
            inputs.tiny_input(hidden),
            *self._long_range_trials(location, present, causes),
        ]
        diverged = onward and not (
            torch.equal(self.perturbed.hidden, hidden) and torch.equal(self.other.hidden, hidden)
        )

        loaded = LoadedSublayer(first, device)
        expected = [self._try(loaded, trial) for trial in trials]
        logits = expected[0].router_logits
        if first and loaded.router and logits is not None and not loaded.router.reaches_all(logits):
            trials.append(inputs.every_expert(hidden, first))
            expected.append(self._try(loaded, trials[-1]))
        noisy = [
            self._try(loaded, replace(trial, hidden=jitter(trial.hidden)), tie_breaker)
            for trial, tie_breaker in zip(trials, expected, strict=True)
        ]
        perturbed = (
            loaded(jitter(self.perturbed.hidden), self.context, expected[0], tie_margin=torch.inf)
            if diverged
            else noisy[0]
        )
        del loaded

        loaded = LoadedSublayer(second, device)
        found = [self._try(loaded, trial, tie_breaker) for trial, tie_breaker in zip(trials, expected, strict=True)]
        other = (
            loaded(self.other.hidden, self.other_context, expected[0], tie_margin=torch.inf) if diverged else found[0]
        )

        noises = [Difference.between(a.update, b.update).relative_noise for a, b in zip(expected, noisy, strict=True)]
        for trial, mine, theirs, noise in zip(trials, expected, found, noises, strict=True):
            when = trial.label if causes else f"only the {'first' if first else 'second'} has it"
            # Where biases outweigh the input, jittering it changes few roundings, so the usual noise is a floor.
            tolerance = BLOCK_MARGIN * max(noise, noises[0])
            difference = Difference.between(mine.update, theirs.update)
            # The report's blocks are those of the first model, among which a filler of the second has no place.
            if first or difference.absolute:
                self.findings.compare(location, difference, tolerance, when, causes)
            self.trials |= {f"a run {trial.label}": None} if trial.label else {}
        if first and second and (thresholds := differing_thresholds(first, second)):
            self.findings.fail(location, f"{thresholds[0]} is not the same, which other inputs could bring out", causes)
        output = expected[0].output
        # Until the two models first differ in some bit, there is no noise to carry forward.
        return [output, other.output, perturbed.output if diverged or not torch.equal(output, other.output) else output]

    def _try(
        self, loaded: LoadedSublayer, trial: inputs.Trial, tie_breaker: SublayerResult | None = None
    ) -> SublayerResult:
        # The trial without a label is the model's own stream, which goes with its own embeddings.
        context = context_for(trial.hidden, self.session.backend, trial.stride) if trial.label else self.context
        outcome = loaded(trial.hidden, context, tie_breaker, round_robin=trial.round_robin)
        if not trial.tail:
            return outcome
        return SublayerResult(outcome.output[:, -trial.tail :].clone(), outcome.update[:, -trial.tail :].clone())

    def _long_range_trials(
        self, location: Location, sublayers: list[Sublayer], causes: Causes | None
    ) -> list[inputs.Trial]:
        """Choose the long-range trials. All uses of a block share its settings, so its window is tried only once."""
        for windows in inputs.windows(sublayers):
            if (window := min(filter(None, windows), default=0)) <= inputs.LONGEST_WINDOW:
                continue
            self.findings.not_exercised.append(f"The end of a window of {window:,} tokens; only its size was compared.")
            if len(set(windows)) > 1:
                self.findings.fail(location, "their attention windows differ", causes)
        key = (location.stack, location.sublayer, *(each.block_name for each in sublayers))
        trials = [
            each
            for each in inputs.long_range_trials(self.main.hidden, sublayers)
            if not each.tail or key not in self.tried
        ]
        self.tried.add(key)
        return trials

    def _head(self, index: int, first: Part[HeadConfig], second: Part[HeadConfig]) -> tuple[Agreement, float]:
        """Compare two heads on the same hidden states, and return the end-to-end agreement and its noise."""
        first, second, causes = self._undo_cast(first, second)
        hidden = self.main.finals[index]
        tiny_input, tokens = inputs.tiny_input(hidden), hidden.size(1)
        mine = logit_chunks(
            first, [hidden, tiny_input.hidden, jitter(hidden), jitter(self.perturbed.finals[index])], tokens
        )
        theirs = logit_chunks(second, [hidden, tiny_input.hidden, self.other.finals[index]], tokens)
        agreement = Agreement()
        differences: dict[str, Difference] = {}
        for (usual, small, noisy, perturbed), (same, same_small, own) in zip(mine, theirs, strict=True):
            agreement.add(usual, own)
            pairs = {
                "usual": (usual, same),
                "small": (small, same_small),
                "noise": (usual, noisy),
                "perturbed": (usual, perturbed),
            }
            differences = {name: Difference.between(*pair).join(differences.get(name)) for name, pair in pairs.items()}
        location, tolerance = Location.of_head(index), BLOCK_MARGIN * differences["noise"].relative_noise
        self.findings.compare(location, differences["usual"], tolerance, "", causes)
        self.findings.compare(location, differences["small"], tolerance, tiny_input.label, causes)
        self.identity.record(self.findings, location)
        return agreement, differences["perturbed"].absolute_noise

    def _drift(self, heads: list[tuple[Part[HeadConfig], Part[HeadConfig]]]) -> Drift:
        """Measure what the cast changes, by running both models exactly as they are stored."""
        ids = self.tokens.ids
        finals = [final_states(side, ids, self.session, self.tokens.shown) for side in self.sides]
        agreements = [Agreement() for _ in heads]
        for index, pair in enumerate(heads):
            chunks = (
                logit_chunks(head, [states[index]], ids.numel()) for head, states in zip(pair, finals, strict=True)
            )
            for (mine,), (theirs,) in zip(*chunks, strict=True):
                agreements[index].add(mine, theirs)
        return Drift(dtypes=sorted(map(str, self.cast_dtypes)), **summarize(agreements))
