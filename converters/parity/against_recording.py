"""This form of the `independent` check compares our model's logits with those that other code recorded."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from blockport.converters.containers.registry import read_container
from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.report import Check
from blockport.converters.io.source import Source
from blockport.converters.parity.comparison.end_to_end import NoisyPass, conclude_end_to_end, unexercised
from blockport.converters.parity.comparison.findings import Findings, Location
from blockport.converters.parity.execution import inputs, parts
from blockport.converters.parity.execution.forward import CHUNK_VALUES, logit_chunks
from blockport.converters.parity.execution.images import ShownImages
from blockport.converters.parity.execution.session import Session
from blockport.converters.rewrites.common import WORDS
from blockport.converters.runtime.weights import read_rows, row_ranges, to_torch
from blockport.converters.tensors import algebra
from blockport.converters.tensors.dtypes import WEIGHT_TYPES
from blockport.converters.tensors.lazy import LazyTensor
from blockport.errors import CheckpointError, UsageError
from blockport.model.layers.vision import Images, find_image_tokens


@dataclass(frozen=True)
class Recording:
    ids: Tensor
    logits: list[tuple[int, LazyTensor]]
    """Each entry holds the number of a head and its logits, of shape [token, vocabulary]."""
    about: dict[str, str]
    """The file may name the `code`, `version`, `device` and `dtype` that made it."""
    shown: ShownImages | None = None

    @property
    def maker(self) -> str | None:
        return f"{self.about['code']} {self.about.get('version', '')}".strip() if "code" in self.about else None


def read_recording(path: Source, checkpoint: Checkpoint) -> Recording:
    contents = read_container(path)
    tensors = contents.tensors
    if not {"input_ids", "logits"} <= tensors.keys():
        raise CheckpointError(
            f"{path}: expected input_ids and logits, found {', '.join(tensors) or 'nothing':.200}. "
            "Save the tokens and their logits under those two names."
        )
    stored = tensors["input_ids"]
    if len(stored.shape) != 2 or not stored.size or stored.dtype.code[0] not in "IU":
        raise CheckpointError(
            f"{path}: expected input_ids to be whole numbers of shape [batch, time], "
            f"found {stored.dtype} of shape {list(stored.shape)}. Save the tokens as the model was given them."
        )
    ids, embeddings = to_torch(stored).long(), checkpoint.config.embeddings
    shown = _read_images(path, tensors, ids, checkpoint)
    words = ids[~shown.places] if shown else ids
    if (outside := words[(words < 0) | (words >= embeddings.vocab_size)]).numel():
        raise CheckpointError(
            f"{path}: expected token ids from 0 to {embeddings.vocab_size - 1}, found {int(outside[0])}. "
            "Name a file that was recorded from this model."
        )
    if embeddings.position_embeddings.enabled and ids.size(1) > embeddings.num_position_embeddings:
        raise CheckpointError(
            f"{path}: expected at most the model's {embeddings.num_position_embeddings} positions, "
            f"found {ids.size(1)}. Record a shorter sequence."
        )
    logits = []
    for name, tensor in tensors.items():
        if not (match := re.fullmatch(r"logits(?:_(\d{1,4})|_(all_heads))?", name)):
            continue
        axes = ["batch", "time", *["head"] * bool(match[2]), "vocabulary"]
        shaped = len(tensor.shape) == len(axes) and tensor.shape[:2] == stored.shape and tensor.size
        if not shaped or tensor.dtype.name not in WEIGHT_TYPES:
            raise CheckpointError(
                f"{path}: expected {name} to be floating-point of shape [{', '.join(axes)}] for input_ids of shape "
                f"{list(stored.shape)}, found {tensor.dtype} of shape {list(tensor.shape)}. "
                "Save the logits of every position, as the model returned them."
            )
        rows = tensor.reshape((tensor.node.rows, tensor.node.columns))
        if match[2]:
            count = tensor.shape[2]
            logits += [(head, rows.take(range(head, rows.shape[0], count))) for head in range(count)]
        else:
            logits.append((int(match[1] or 0), rows))
    stated = {key: contents.metadata.get(key, "")[:80] for key in ("code", "version", "device", "dtype")}
    return Recording(ids, logits, {key: text for key, text in stated.items() if text and text.isprintable()}, shown)


def _read_images(
    path: Source, tensors: Mapping[str, LazyTensor], ids: Tensor, checkpoint: Checkpoint
) -> ShownImages | None:
    if "pixel_values" not in tensors:
        return None
    if (vision := checkpoint.config.vision_encoder) is None:
        raise CheckpointError(
            f"{path}: expected only text, since the model has no vision encoder, found pixel_values. "
            "Name a file that was recorded from this model, without images."
        )
    images = Images(**{name: to_torch(tensors[name]) for name in Images._fields if name in tensors})
    try:
        places = find_image_tokens(vision, images.unpadded(), ids)
    except UsageError as error:
        raise CheckpointError(f"{path}: {error}") from None
    return ShownImages(images, places) if places.any() else None


def _precision(logits: LazyTensor) -> torch.dtype:
    """Infer from the values which dtype computed the logits, since many are cast to float32 before saving."""
    for dtype in (torch.bfloat16, torch.float16):
        strips = (read_rows(logits, start, count) for start, count in row_ranges(logits, CHUNK_VALUES))
        if all(torch.equal(strip.to(dtype).to(strip.dtype), strip) for strip in strips):
            return dtype
    return torch.float32


def check_recording(checkpoint: Checkpoint, recording: Recording, session: Session, judged: str | None = None) -> Check:
    """If a judge has just made the recording, `judged` is what messages call the checkpoint, such as "the output"."""
    config, ids = checkpoint.config, recording.ids
    recorded = {f"head {head}": logits for head, logits in recording.logits}
    by = f" by {recording.maker}" if recording.maker else ""
    sides = f"For {judged}, our model and {recording.maker}" if judged else f"Our model and the recording{by}"
    findings = Findings(sides, {judged or "the source": checkpoint.tensors, "the recording": recorded})
    for head, logits in recording.logits:
        if logits.shape[1] != config.embeddings.vocab_size:
            sizes = f"{config.embeddings.vocab_size} and {logits.shape[1]}"
            findings.fail(Location("head"), f"their vocabularies have {sizes} tokens")
        if head >= config.prediction_heads:
            findings.fail(Location(f"head {head}"), "the model has no such prediction head")
    if findings.failed:
        return findings.conclude("")

    dtype = _precision(recording.logits[0][1])
    noisy = NoisyPass.from_tokens(checkpoint, ids, recording.shown, session, dtype)
    for branch in parts.branches(checkpoint):
        for sublayer in branch:
            noisy.step(sublayer)
            session.advance()
        noisy.end_branch()

    def chunks(head: int, logits: LazyTensor) -> Iterator[list[Tensor]]:
        start = 0
        states = [noisy.main.finals[head], noisy.perturbed.finals[head]]
        for ours, perturbed in logit_chunks(parts.heads(checkpoint)[head], states, ids.numel()):
            width = ours.size(-1)
            columns = LazyTensor((ids.numel(), width), algebra.cut(logits.node, 1, start, width))
            yield [ours, perturbed, to_torch(columns).to(ours.device).float()]
            start += width

    missing = set(range(config.prediction_heads)) - {head for head, _ in recording.logits}
    findings.not_exercised += [f"Prediction head {head}, which was not recorded." for head in sorted(missing)]
    findings.not_exercised += inputs.unreached(config, ids.size(1), windows=True) + unexercised(checkpoint, noisy)
    detail = f"Our logits agree with the recorded ones{by and f', made{by}'}"
    if judged:
        detail = f"{recording.maker} loads {judged} and computes the same"
    if len(heads := {head for head, _ in recording.logits}) > 1:
        detail += f", for {len(heads)} heads"
    if dtype != torch.float32:
        detail += f", as closely as their {str(dtype).removeprefix('torch.')} allows"
    described = f"The recording's {len(ids)} x {ids.size(1)} tokens"
    if recording.shown:
        described += f" and its images, {len(recording.shown.images.unpadded())} in all"
    elif config.vision_encoder:
        findings.not_exercised.append("The vision encoder, since the recording has no images.")
    check = conclude_end_to_end(findings, noisy, (chunks(*each) for each in recording.logits), f"{detail}.", described)
    if check.status == "failed" and not judged and check.max_error is not None:
        return check.model_copy(update={"detail": " ".join([check.detail, *_other_causes(checkpoint, dtype)])})
    return check


def _other_causes(checkpoint: Checkpoint, recorded: torch.dtype) -> Iterator[str]:
    """Yield the reasons for which a recording may differ from a checkpoint that was read correctly."""
    if (stored := checkpoint.tensors[WORDS].dtype).size < recorded.itemsize:
        yield f"If the weights were cast to {stored} after the recording, compare with the uncast checkpoint instead."
    if checkpoint.origin.format == "distributed":
        yield (
            "Record a training checkpoint with the very commit of Fast-LLM that wrote it, "
            "since another may load its tensors in the wrong order without an error."
        )
