"""This form of the `independent` check compares our model with transformers, for a model type that is built into it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from itertools import groupby, zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from blockport.converters.containers.folder import is_weight_file
from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.report import Check
from blockport.converters.io.documents import read_document
from blockport.converters.io.source import Source
from blockport.converters.parity.comparison.end_to_end import NoisyPass, conclude_end_to_end, unexercised
from blockport.converters.parity.comparison.error_metrics import EPSILON, OTHER_CODE_MARGIN, Difference, jitter
from blockport.converters.parity.comparison.findings import Findings, Location, some
from blockport.converters.parity.execution import inputs, parts
from blockport.converters.parity.execution.deferred_weights import Deferred, materialize, rows_of
from blockport.converters.parity.execution.forward import LoadedSublayer, context_for, logit_chunks
from blockport.converters.parity.execution.images import ShownImages
from blockport.converters.parity.execution.parts import Part, Sublayer
from blockport.converters.parity.execution.plain_transformers import (
    quiet,
    without_hub_kernels,
    without_installed_kernels,
)
from blockport.converters.parity.execution.session import Session, is_out_of_memory
from blockport.converters.runtime.weights import to_torch
from blockport.errors import UnavailableError
from blockport.model.config.section import known
from blockport.model.context import Context

WHOLE_MODEL_BYTES = 256 << 20
"""Up to this size in float32, transformers loads a model as it would for a user. A larger one loads layer by layer."""
_INSTALL = "Run `pip install '.[torch]'` in a clone."


class _RefusedError(Exception):
    """transformers could not load or run the checkpoint."""


def check_transformers(checkpoint: Checkpoint, role: str, session: Session, *, must_load: bool = True) -> Check:
    """Compare one checkpoint with transformers. Messages call it by its `role`, such as "the output".

    Without `must_load`, a checkpoint that transformers refuses is skipped. That suits a source, since each version of
    transformers refuses some configs that older ones wrote.
    """
    if find_spec("transformers") is None:
        return Check(status="skipped", detail=f"transformers, which could run {role}, is not installed. {_INSTALL}")
    with without_hub_kernels(), quiet():
        import transformers

        library, folder = f"transformers {transformers.__version__}", known(checkpoint.folder)
        if (model_type := read_document(folder / "config.json").get("model_type")) not in transformers.CONFIG_MAPPING:
            detail = f"{library} is too old to know {model_type}, the type of {role}. Upgrade transformers."
            return Check(status="skipped", detail=detail)
        offloaded = 4 * sum(tensor.size for tensor in checkpoint.tensors.values()) > WHOLE_MODEL_BYTES
        # transformers opens files by their paths, which a remote one does not have.
        weights = [folder / name for name in folder.names() if is_weight_file(name)]
        offloaded = offloaded or not all(each.file().path for each in weights if each.is_file())
        if checkpoint.adapter and (offloaded or find_spec("peft") is None):
            why = "it has to hold the whole model in memory" if offloaded else "it is not installed"
            return Check(status="skipped", detail=f"PEFT did not run {role} with its adapter, since {why}.")
        library += f" with PEFT {version('peft')}" if checkpoint.adapter else ""
        try:
            model, loading = _load(checkpoint, offloaded)
        except _RefusedError as error:
            detail = f"{library} cannot load {role}: {error}"
            return Check(status="failed" if must_load else "skipped", detail=detail)
        try:
            if problems := {kind: sorted(map(str, items)) for kind, items in loading.items() if items}:
                found = "; ".join(f"{kind.replace('_', ' ')}: {some(items)}" for kind, items in problems.items())
                names = [name for items in problems.values() for name in items]
                return Check(status="failed", detail=f"{library} loads {role} with {found}.", tensors=names)
            success = f"{library} computes the same for {role}, as {model_type}{', a layer at a time' * offloaded}."
            findings = Findings(f"For {role}, our model and {library}", {role: checkpoint.tensors})
            with without_installed_kernels(type(model)):
                check = _Comparison(checkpoint, model, session, findings).run(success)
        except _RefusedError as error:
            return Check(status="failed", detail=f"{library} cannot run {role}: {error}")
    if check.status == "failed" and check.max_error is not None and transformers.__version__.startswith("4."):
        advice = "Version 4 computes a few models differently from version 5, which is the reference. Try with that."
        return check.model_copy(update={"detail": f"{check.detail} {advice}"})
    return check


@contextmanager
def _their_code(ours: Callable[[], bool] = lambda: False, quote: Callable[[Exception], str] = str) -> Iterator[None]:
    """Turn an error inside transformers into a `_RefusedError`.

    `ours` tells whether the error came from our own hook. That one passes through: a cancelled job is no fault of the
    checkpoint.
    """
    try:
        yield
    except Exception as error:  # transformers raises any type for a checkpoint that it dislikes.
        if ours() or is_out_of_memory(error) or isinstance(error, UnavailableError):
            raise
        reason = f"{type(error).__name__}: {' '.join(quote(error).split()):.300}".rstrip(".")
        raise _RefusedError(f"{reason}. Try another version of transformers.") from None


def _load(checkpoint: Checkpoint, offloaded: bool) -> tuple[Any, dict[str, Any]]:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig

    with (
        known(checkpoint.folder).local_copy(lambda name: not is_weight_file(name)) as copy,
        _their_code(quote=copy.quote),
    ):
        folder = str(copy.path)
        config = AutoConfig.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        if getattr(config, "use_mamba_kernels", False):  # Version 4 then refuses to run Jamba without CUDA kernels.
            config.use_mamba_kernels = False
        if hasattr(config, "_experts_implementation"):  # The default of version 5 refuses widths that are not aligned.
            config._experts_implementation = "eager"
        weights: dict[str, Tensor] | None = None
        if offloaded:
            weights = {name: Deferred.of(tensor) for name, tensor in checkpoint.stored.items()}
        if checkpoint.adapter:  # Given the folder, transformers would apply an adapter in it by itself.
            weights = {name: to_torch(tensor) for name, tensor in checkpoint.adapter.base.items()}
        sees = checkpoint.config.vision_encoder is not None
        model_class: Any = (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if sees else MODEL_FOR_CAUSAL_LM_MAPPING)[type(config)]
        with without_installed_kernels(model_class):  # Some layers choose their kernels as they are built.
            model, loading = model_class.from_pretrained(
                folder if weights is None else None,
                config=config,
                state_dict=weights,
                dtype=torch.float32,
                attn_implementation="eager",
                output_loading_info=True,
                local_files_only=True,
            )
    if checkpoint.adapter:
        _apply_adapter(model, checkpoint.adapter.folder, checkpoint.config.embeddings.vocab_size)
    # A tensor that both readers leave out is no difference. transformers reports experts by the name of their stack.
    left_out = {item.name.partition(".experts.")[0] for item in checkpoint.dropped}
    unexpected = [name for name in loading["unexpected_keys"] if name.partition(".experts.")[0] not in left_out]
    return model.eval(), {**loading, "unexpected_keys": unexpected}


def _apply_adapter(model: Any, folder: Source, vocabulary: int) -> None:
    """Let PEFT load the adapter and merge it into the model."""
    with folder.local_copy(lambda name: name.startswith("adapter_")) as copy, _their_code(quote=copy.quote):
        from peft import PeftModel

        if vocabulary != model.config.vocab_size:
            model.resize_token_embeddings(vocabulary, mean_resizing=False)
        adapted: Any = PeftModel.from_pretrained(model, str(copy.path), torch_device="cpu", local_files_only=True)
        # Until it is merged, an update of tied embeddings does not reach the head, and that is how it was trained.
        for layer in model.get_output_embeddings().modules():
            if isinstance(layer, nn.Linear):
                layer.weight = nn.Parameter(layer.weight.clone())
        adapted.merge_and_unload()


def _layers_of(stack: nn.Module) -> list[nn.Module]:
    lists = (each for each in stack.modules() if isinstance(each, nn.ModuleList))
    return list(max(lists, key=lambda each: sum(map(Tensor.numel, each.parameters())), default=nn.ModuleList()))


def _blocks(sublayers: list[Sublayer]) -> list[list[Sublayer]]:
    return [list(group) for _, group in groupby(sublayers, lambda each: each.block)]


class _Comparison:
    """transformers runs its own forward pass. After each of its layers, ours runs on that input and on our stream."""

    def __init__(self, checkpoint: Checkpoint, model: Any, session: Session, findings: Findings) -> None:
        self.checkpoint, self.model, self.session = checkpoint, model, session
        self.findings = findings
        self.tokens = inputs.choose_tokens([checkpoint], windows=True, images=True)
        self.ids = self.tokens.ids.to(session.device)
        self.stream = NoisyPass.from_tokens(checkpoint, self.ids, self.tokens.shown, session, torch.float32)
        self.context = context_for(self.stream.main.hidden, session.backend)
        self.last_output: Tensor | None = None
        self.in_hook = False

    def run(self, success: str) -> Check:
        model, sublayers = self.model, parts.branches(self.checkpoint)[0]
        layers, groups = _layers_of(getattr(model.base_model, "language_model", model.base_model)), _blocks(sublayers)
        tower = _layers_of(model.base_model.vision_tower) if self.tokens.shown else []
        if len(layers) != len(groups):
            groups = [[each] for each in sublayers] if len(layers) == len(sublayers) else []
        if not groups:
            self.findings.not_exercised.append("Single blocks, since transformers groups the layers differently.")
            for sublayer in sublayers:
                self.stream.step(sublayer)
                self.session.advance()

        large = {model.get_input_embeddings(), model.get_output_embeddings()}
        inner = {module for layer in layers + tower for module in layer.modules()}
        whole = not isinstance(model.get_input_embeddings().weight, Deferred)
        materialize(
            [each for each in model.modules() if each not in inner and (whole or each not in large)], self.ids.device
        )
        for index, layer in enumerate(layers):
            self._watch(layer, partial(self._compare_block, groups[index], index) if groups else None)
        images = self._watch_encoder(tower, self.tokens.shown) if self.tokens.shown else {}
        with _their_code(lambda: self.in_hook):
            decoded = model.base_model(input_ids=self.ids, use_cache=False, **images)
        self.stream.end_branch()
        # What transformers does after its output matrix runs again for each range of the vocabulary.
        model.base_model.forward = lambda *_arguments, **_keywords: decoded

        self.findings.not_exercised += self.tokens.not_exercised + unexercised(self.checkpoint, self.stream)
        if self.checkpoint.config.prediction_blocks:
            self.findings.not_exercised.append("The extra prediction heads, which transformers does not run.")
        return conclude_end_to_end(self.findings, self.stream, [self._logits()], success, self.tokens.description)

    def _watch(self, layer: nn.Module, compare: Callable[[Tensor, Tensor], None] | None) -> None:
        """Have a layer's weights loaded only while it runs, and then give its input and its output to `compare`."""
        forward = layer.forward

        def watched(*arguments: Any, **keywords: Any) -> Any:
            before = (arguments[0] if arguments else keywords["hidden_states"]).clone()
            self.in_hook = True
            drop = materialize(list(layer.modules()), self.ids.device)
            self.in_hook = False
            result = forward(*arguments, **keywords)
            self.in_hook = True
            drop()
            if compare:
                compare(before, (result if isinstance(result, Tensor) else result[0]).clone())
            self.in_hook = False
            return result

        layer.forward = watched

    def _watch_encoder(self, tower: list[nn.Module], shown: ShownImages) -> dict[str, Tensor]:
        """Watch the vision tower and the projector, and return the arguments that give transformers the images."""
        patches, context = shown.start(known(self.checkpoint.config.vision_encoder), self.session)
        first, *others = parts.encoder(self.checkpoint)
        ends, blocks = (
            [each for each in others if each.block is None],
            _blocks([each for each in others if each.block is not None]),
        )

        def compare_block(group: list[Sublayer], before: Tensor, after: Tensor) -> None:
            if group[0].block == 0:
                self._compare([first], context, patches, before)
            self._compare(group, context, before, after)

        def compare_ends(before: Tensor, after: Tensor) -> None:
            self._compare(ends, context, *(each.flatten(0, -2)[None] for each in (before, after)))

        # transformers also runs the layers after the one whose output it takes.
        for layer, group in zip_longest(tower, blocks[: len(tower)]):
            self._watch(layer, partial(compare_block, group) if group else None)
        self._watch(self.model.base_model.multi_modal_projector, compare_ends)
        return {name: torch.as_tensor(each).to(self.ids.device) for name, each in shown.images._asdict().items()}

    def _compare_block(self, group: list[Sublayer], index: int, before: Tensor, after: Tensor) -> None:
        self.last_output = after
        if not index:
            difference = Difference.between(self.stream.main.hidden, before)
            if shown := self.tokens.shown:
                difference = difference.only(~shown.places.flatten().to(before.device))
            self.findings.compare(Location("embeddings"), difference, OTHER_CODE_MARGIN * EPSILON)
        self._compare(group, self.context, before, after)

    def _compare(self, group: list[Part[Any]], context: Context, before: Tensor, after: Tensor) -> None:
        local, last = NoisyPass(self.checkpoint, before, self.session, torch.float32, context), group[-1]
        for part in group:
            loaded = None if part.block is None else LoadedSublayer(part, self.session.device)
            local.step(part, loaded)
            if part.stack == "decoder":
                self.stream.step(part, loaded)
                self.session.advance()
            del loaded
        residual = 0 if last.block is None else before
        update = local.main.hidden - residual
        tolerance = OTHER_CODE_MARGIN * Difference.between(update, local.perturbed.hidden - residual).relative_noise
        difference, location = Difference.between(update, after - residual), Location.of(last)
        if last.block is not None:
            flipped = local.near_ties.flatten() & (difference.relative_errors > tolerance)
            difference = difference if flipped.all() else difference.only(~flipped)
            location = location if len(group) == 1 else replace(location, sublayer="block")
        self.findings.compare(location, difference, tolerance)

    def _logits(self) -> Iterator[list[Tensor]]:
        layer = self.model.get_output_embeddings()
        matrix, start = layer.weight, 0
        states = [self.stream.main.finals[0], self.stream.perturbed.finals[0]]
        states += [] if self.last_output is None else [self.last_output, jitter(self.last_output)]
        difference = noise = None
        for ours, perturbed, *local in logit_chunks(parts.heads(self.checkpoint)[0], states, self.ids.numel()):
            layer.weight = nn.Parameter(rows_of(matrix, start, ours.size(-1)).to(ours.device), requires_grad=False)
            start += ours.size(-1)
            with _their_code():
                theirs = self.model(input_ids=self.ids, use_cache=False).logits
            if theirs.shape != ours.shape:
                raise _RefusedError(f"expected logits of shape {list(ours.shape)}, found {list(theirs.shape)}.")
            if local:
                difference, noise = (
                    Difference.between(local[0], theirs).join(difference),
                    Difference.between(*local).join(noise),
                )
            yield [ours, perturbed, theirs]
        if difference and noise:
            self.findings.compare(Location("head"), difference, OTHER_CODE_MARGIN * noise.relative_noise)
