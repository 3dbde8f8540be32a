"""These functions write checkpoints of any size, with random weights."""

import argparse
import io
import itertools
import math
import pickle
import shutil
from pathlib import Path
from typing import Any

import yaml

import blockport
from blockport.converters.containers.safetensors import encode_header
from blockport.converters.formats.fast_llm.distributed.layout import Parallelism, make_layout
from blockport.converters.formats.fast_llm.distributed.revisions import Revision, Rules
from blockport.converters.formats.fast_llm.versions.eras import Provenance
from blockport.converters.formats.fast_llm.writer import header_copy
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.tensors.dtypes import BFLOAT16, FLOAT32
from blockport.converters.tensors.lazy import LazyTensor
from blockport.converters.tensors.stream import write_files
from blockport.model.config.initialization import NormalInitialization

HIDDEN, VOCAB, MLP, INNER, XB, RANK, STATE, HEADS, GROUPS = 2048, 32000, 5632, 4096, 512, 128, 16, 16, 4
HEAD_SIZE = HIDDEN // HEADS

BLOCK = {
    "norm_1.weight": (HIDDEN,),
    "norm_2.weight": (HIDDEN,),
    "mlp.layer_1.weight": (2 * MLP, HIDDEN),
    "mlp.layer_2.weight": (MLP, HIDDEN),
}
MIXERS = {
    "t": {
        "self_attn.query.weight": (HIDDEN, HIDDEN),
        "self_attn.key_value.weight": (2 * GROUPS * HEAD_SIZE, HIDDEN),
        "self_attn.dense.weight": (HIDDEN, HIDDEN),
    },
    # As in Fast-LLM of July 2025, the dt rows are part of `in_proj`.
    "m2": {
        "mixer.in_proj.weight": (2 * INNER + 2 * XB + RANK, HIDDEN),
        "mixer.conv1d_weight": (INNER, 1, 4),
        "mixer.conv1d_bias": (INNER,),
        "mixer.dt_proj.weight": (INNER, RANK),
        "mixer.dt_proj_bias": (INNER,),
        "mixer.A_log": (INNER, STATE),
        "mixer.D": (INNER,),
        "mixer.out_proj.weight": (HIDDEN, INNER),
    },
}


def write_legacy_hybrid(folder: Path, gigabytes: float, *, only_renamed: bool) -> None:
    """Write a 0.2 hybrid. Unless `only_renamed`, it has a logit scale and rotary rows that must be reordered."""
    pair = sum(math.prod(shape) for kind in MIXERS for shape in (BLOCK | MIXERS[kind]).values())
    layout = ["m2", "t"] * max(round((gigabytes * 1e9 / BFLOAT16.size - 2 * VOCAB * HIDDEN) / pair), 1)
    shapes = {"layers.0.word_embeddings_weight": (VOCAB, HIDDEN)}
    for number, kind in enumerate(layout, start=1):
        shapes |= {f"layers.{number}.{name}": shape for name, shape in (BLOCK | MIXERS[kind]).items()}
    head = f"layers.{len(layout) + 1}"
    shapes |= {f"{head}.output_weights": (VOCAB, HIDDEN), f"{head}.final_norm.weight": (HIDDEN,)}
    tensors = {
        f"{name}/weights": _noise(shape, seed).cast(BFLOAT16) for seed, (name, shape) in enumerate(shapes.items())
    }
    base_model = {
        "vocab_size": VOCAB,
        "tie_word_embeddings": False,
        "logits_scale_factor": 1.0 if only_renamed else 0.3,
        "hybrid_block_layout": layout,
        "ssm": {"d_inner": INNER, "d_xb": XB, "dt_rank": RANK, "normalization": {"type": "layer_norm"}},
        "transformer": {
            "num_layers": len(layout),
            "hidden_size": HIDDEN,
            "ffn_hidden_size": MLP,
            "num_attention_heads": HEADS,
            "head_groups": GROUPS,
            "gated": True,
            "add_linear_biases": False,
            "normalization": {"type": "rms_norm"},
            "rotary": {"type": "default", "triton": only_renamed},
        },
    }
    metadata = {
        "fast_llm_version": "0.2.0",
        "model": "hybrid_ssm",
        "format": "fast_llm",
        "shards": ["weights"],
        "config": {"type": "hybrid_ssm", "base_model": base_model},
        "metadata": {"state_index": dict.fromkeys(tensors, "model_0.safetensors")},
    }
    weights = [encode_header(tensors, {}), *(tensor.node for tensor in tensors.values())]
    files = {folder / "model_0.safetensors": weights, folder / "metadata.yaml": [yaml.safe_dump(metadata).encode()]}
    write_files(files, lambda _: None)


def _noise(shape: tuple[int, ...], seed: int) -> LazyTensor:
    return LazyTensor.drawn(shape, NormalInitialization(std=0.02), (seed,))


def _decoder(hidden: int, mlp: dict[str, Any], blocks: float, vocabulary: int = VOCAB) -> dict[str, Any]:
    norm = {"type": "rms_norm"}
    mixer = {"type": "attention", "heads": hidden // 64, "head_groups": hidden // 256, "rotary": {"type": "default"}}
    return {
        "hidden_size": hidden,
        "embeddings": {"vocab_size": vocabulary},
        "add_linear_biases": False,
        "blocks": {"attention": {"mixer": mixer, "mlp": mlp, "normalization": norm}},
        "num_blocks": max(round(blocks), 1),
        "head": {"normalization": norm},
    }


def _llama(parameters: float) -> dict[str, Any]:
    blocks = (parameters - 2 * VOCAB * HIDDEN) / (HIDDEN * (3 * MLP + 2.5 * HIDDEN))
    return _decoder(HIDDEN, {"intermediate_size": MLP, "gated": True}, blocks)


def write_llama(folder: Path, gigabytes: float, *, to: str = "hf:llama", dtype: str = "bfloat16") -> None:
    blockport.init(_llama(gigabytes * 1e9 / (4 if dtype == "float32" else 2)), folder, to=to, dtype=dtype)


def write_mixtral(folder: Path, gigabytes: float) -> None:
    """Write a Mixtral whose expert matrices are under half a megabyte each, which gives 4,600 tensors in 2 GB."""
    mlp = {"type": "moe", "experts": 64, "experts_per_token": 2, "intermediate_size": 448, "gated": True}
    blockport.init(
        _decoder(512, mlp, gigabytes * 1e9 / 2 / (64 * 3 * 448 * 512)), folder, to="hf:mixtral", dtype="bfloat16"
    )


def write_one_wide_mlp(folder: Path, gigabytes: float) -> None:
    """Write one block whose two MLP matrices each have this size. Fast-LLM stores the second one transposed."""
    mlp = {"intermediate_size": int(gigabytes * 1e9 / 2 / 8192), "activation": "gelu", "gated": False}
    blockport.init(_decoder(8192, mlp, 1, vocabulary=256), folder, to="blockport", dtype="bfloat16")


def write_megatron(folder: Path, gigabytes: float) -> None:
    """Write a bfloat16 Llama in `torch_dist`, as two tensor-parallel ranks save it without Adam's state."""
    import torch
    from torch.distributed.checkpoint import filesystem, metadata

    layers, qkv = _llama(gigabytes * 1e9 / BFLOAT16.size)["num_blocks"], HIDDEN + 2 * GROUPS * HEAD_SIZE
    # Each tensor has its whole shape, and the axis and number of its shards. A gated matrix has two for each rank.
    tensors = dict.fromkeys(("embedding.word_embeddings.weight", "output_layer.weight"), ((VOCAB, HIDDEN), 0, 2))
    in_layers: dict[str, tuple[tuple[int, ...], int, int]] = {
        "self_attention.linear_qkv.layer_norm_weight": ((HIDDEN,), 0, 1),
        "self_attention.linear_qkv.weight": ((qkv, HIDDEN), 0, 2),
        "self_attention.linear_proj.weight": ((HIDDEN, HIDDEN), 1, 2),
        "mlp.linear_fc1.layer_norm_weight": ((HIDDEN,), 0, 1),
        "mlp.linear_fc1.weight": ((2 * MLP, HIDDEN), 0, 4),
        "mlp.linear_fc2.weight": ((HIDDEN, MLP), 1, 2),
    }
    whole = {**tensors, "decoder.final_layernorm.weight": ((HIDDEN,), 0, 1), **in_layers}
    folder.mkdir(parents=True)
    index = metadata.Metadata({}, storage_data={})
    for key, (shape, axis, count) in whole.items():
        name, stack = (f"decoder.layers.{key}", [layers]) if key in in_layers else (key, [])
        properties = metadata.TensorProperties(torch.bfloat16)
        entry = index.state_dict_metadata[name] = metadata.TensorStorageMetadata(
            properties, torch.Size([*stack, *shape]), []
        )
        part = [size // count if each == axis else size for each, size in enumerate(shape)]
        for layer, shard in itertools.product(range(layers if stack else 1), range(count)):
            offset = torch.Size(
                [layer] * len(stack) + [shard * size * (each == axis) for each, size in enumerate(part)]
            )
            chunk, saved = torch.empty([1] * len(stack) + part, dtype=torch.bfloat16).normal_(std=0.02), io.BytesIO()
            torch.save(chunk, saved)
            with (folder / (file := f"__{shard % 2}_0.distcp")).open("ab") as stream:
                place = filesystem._StorageInfo(file, stream.tell(), stream.write(saved.getbuffer()))
            entry.chunks.append(metadata.ChunkStorageMetadata(offset, chunk.shape))
            index.storage_data[metadata.MetadataIndex(name, offset)] = place
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    sizes = {"num_layers": layers, "hidden_size": HIDDEN, "ffn_hidden_size": MLP, "padded_vocab_size": VOCAB}
    heads = {"num_attention_heads": HEADS, "num_query_groups": GROUPS}
    flags = dict.fromkeys(("group_query_attention", "swiglu", "untie_embeddings_and_output_weights"), True)
    args = argparse.Namespace(**sizes, **heads, **flags, normalization="RMSNorm", position_embedding_type="rope")
    torch.save({"args": args}, folder / "common.pt")


def write_tensor_parallel(folder: Path, gigabytes: float) -> None:
    """Write the float32 shards of two ranks of Fast-LLM 0.4, without Adam's state, which would only slow the copy."""
    named = folder.with_name("named")
    config = _llama(gigabytes * 1e9 / FLOAT32.size)
    blockport.init(config, named, to="fast-llm", dtype="bfloat16")
    checkpoint, metadata = read_checkpoint(named), yaml.safe_load((named / "metadata.yaml").read_text())
    rules = Rules(
        Revision.DECAY_REORDERED, checkpoint.config, Provenance("benchmark", era="0.4"), checkpoint.trace.new()
    )
    size = make_layout(checkpoint.config, rules, Parallelism(tensor=2)).shard_size(0, frozen=True)
    shutil.rmtree(named)
    files = {}
    for rank in (1, 0):
        metadata["config"]["distributed"] = {"tensor_parallel": 2, "world_size": 2, "local_world_size": 2, "rank": rank}
        metadata |= {"format": "distributed", "metadata": {}}
        shard = _noise((size // 32, 32), rank)
        header = encode_header({"weights_shard": LazyTensor.constant((size,), FLOAT32)}, header_copy(metadata))
        files[folder / f"rank_{rank}.safetensors"] = [header, shard.node]
    write_files(files | {folder / "metadata.yaml": [yaml.safe_dump(metadata).encode()]}, lambda _: None)
