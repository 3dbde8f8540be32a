"""This module turns Fast-LLM's named tensors into the native ones, with the steps that only reading needs."""

import math

from blockport.converters.core.checkpoint import Weights
from blockport.converters.core.table import file_of, require_tensors
from blockport.converters.formats.fast_llm.config_reading.read_config import Reading
from blockport.converters.formats.fast_llm.tensors import FastLLMTable
from blockport.converters.io.files import ONE_SAVE
from blockport.converters.rewrites.rotary import deinterleave_rotary
from blockport.converters.tensors.lazy import concatenate
from blockport.errors import CheckpointError
from blockport.model.config.vision import ENCODER

LORA_DOWN, LORA_UP = ".lora_0.weight", ".lora_1.weight"


def to_native(stored: Weights, table: FastLLMTable, reading: Reading, where: object) -> Weights:
    tensors = table.restore(_broadcast_skip_weights(_without_patch_convolution(stored), table), where)
    if vision := reading.config.vision_encoder:
        tensors = deinterleave_rotary(
            tensors, vision, lambda *mixer: mixer in reading.provenance.interleaved_in_encoder
        )
    return deinterleave_rotary(tensors, reading.config, lambda *mixer: mixer in reading.provenance.interleaved)


def _without_patch_convolution(stored: Weights) -> Weights:
    """Make a linear layer of the convolution that embedded patches until December 2025. It holds the same values."""
    result = {}
    for name, tensor in stored.items():
        if name.startswith(old := f"{ENCODER}.patch_convolution."):
            name = f"{ENCODER}.embeddings.{name.removeprefix(old).replace('convolution.', 'patch_embeddings.')}"
            if len(tensor.shape) == 4:
                tensor = tensor.reshape((tensor.shape[0], math.prod(tensor.shape[1:])))
        result[name] = tensor
    return result


def _broadcast_skip_weights(stored: Weights, table: FastLLMTable) -> Weights:
    """Repeat a single D for every head. Until August 2025 the discrete mixer had one D for each B/C group."""
    stored = dict(stored)
    for parameter in table.parameters:
        name = parameter.stored
        if parameter.owner == "discrete_mamba_2" and name.endswith(".D") and name in stored:
            (heads,) = table.links[name].shape
            stored[name] = stored[name].take([0] * heads) if stored[name].shape == (1,) else stored[name]
    return stored


def merge_adapters(stored: Weights, reading: Reading, where: object) -> Weights:
    """Add each LoRA product to its base weight. The tensors say which layers have one; the config may not."""
    layers = [name.removesuffix(LORA_DOWN) for name in stored if name.endswith(LORA_DOWN)]
    if not layers:
        return stored
    peft = reading.extras.copy().section("peft")
    if peft.get("type") != "lora":
        path = file_of(stored[layers[0] + LORA_DOWN], where)
        raise CheckpointError(
            f"{path}: expected no adapters, since the config has no LoRA, found {layers[0]}{LORA_DOWN}. {ONE_SAVE}"
        )
    rank = peft.count("rank", 8)
    scale = peft.typed("alpha", float, 8.0) / rank
    merged = dict(stored)
    for layer in layers:
        base = merged.get(f"{layer}.weight")
        if base is None or len(base.shape) != 2:
            continue  # The table refuses it by name.
        outputs, inputs = base.shape
        adapter = {name: merged.pop(name) for name in (layer + LORA_DOWN, layer + LORA_UP) if name in merged}
        # An adapter on the values alone covers the second half of the fused keys and values.
        up = adapter.get(layer + LORA_UP)
        half = layer.endswith("key_value") and up is not None and up.shape == (outputs // 2, rank)
        rows = outputs // 2 if half else outputs
        require_tensors(adapter, {layer + LORA_DOWN: (rank, inputs), layer + LORA_UP: (rows, rank)}, where)
        adapted = base.rows(outputs - rows, rows).plus_low_rank(
            adapter[layer + LORA_UP], adapter[layer + LORA_DOWN], scale
        )
        merged[f"{layer}.weight"] = concatenate([base.rows(0, rows), adapted]) if half else adapted
    reading.trace.log.note(
        f"Merged {len(layers)} LoRA adapters (rank {rank}, scale {scale:g}) into their base weights, which are stored "
        "in float32 so that the sums do not round. The output is a plain model, without LoRA."
    )
    return merged
