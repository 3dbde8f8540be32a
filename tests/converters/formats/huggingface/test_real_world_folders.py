"""Folders as people really have them, and those that must be refused."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

import blockport
from blockport.converters.formats.reading import read_checkpoint
from support.hub_models import assert_loads_as, assert_same_bits, config_of, edited, logits_of, pretrained, weights_of

TIED = "llama/biases-tied-gelu"
WORDS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def pickled(source, folder, state, **options):
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    torch.save(state, folder / "pytorch_model.bin", **options)
    return folder


def test_shards_in_a_cache_of_symlinks(saved, tmp_path):
    saved("llama").model.save_pretrained(tmp_path / "plain", max_shard_size="40KB")
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    for number, path in enumerate(sorted((tmp_path / "plain").iterdir())):
        path.rename(tmp_path / "blobs" / str(number))
        (tmp_path / "snapshot" / path.name).symlink_to(f"../blobs/{number}")
    blockport.convert(tmp_path / "snapshot", tmp_path / "out", to="hf")
    assert_same_bits(weights_of(tmp_path / "out"), weights_of(saved("llama").folder))
    assert not (tmp_path / "out" / "generation_config.json").is_symlink()


def test_converting_imports_no_heavy_library(saved, tmp_path):
    script = """
import sys, blockport
blockport.convert(sys.argv[1], sys.argv[2] + "/a", to="fast-llm", context_length=99)
blockport.convert(sys.argv[2] + "/a", sys.argv[2] + "/b", to="hf")
blockport.inspect(sys.argv[2] + "/b")
print(*{"torch", "transformers", "huggingface_hub"} & sys.modules.keys())
"""
    command = [sys.executable, "-c", script, saved("mixtral").folder, tmp_path]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == ""


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_with_an_aliased_head_and_odd_strides(zipped, saved, tmp_path):
    state = dict(saved(TIED).model.state_dict())
    query, key, norm = (
        f"model.{name}.weight" for name in ("layers.0.self_attn.q_proj", "layers.0.self_attn.k_proj", "norm")
    )
    state[query] = state[query].T.contiguous().T
    state[key] = torch.cat([state[key], state[key]], 1)[:, : state[key].size(1)]
    state[norm] = torch.cat([torch.zeros(5), state[norm]])[5:]
    folder = pickled(saved(TIED).folder, tmp_path / "model", state, _use_new_zipfile_serialization=zipped)
    report = blockport.convert(folder, tmp_path / "out", to="hf")
    assert [item.name for item in report.dropped] == [HEAD]
    assert_same_bits(weights_of(tmp_path / "out"), weights_of(saved(TIED).folder))


def test_sharded_pickles_are_streamed_from_their_files(saved, tmp_path):
    state = {name: tensor.bfloat16() for name, tensor in weights_of(saved("llama").folder).items()}
    index = {name: f"pytorch_model-{number % 2}.bin" for number, name in enumerate(state)}
    shutil.copy(saved("llama").folder / "config.json", tmp_path)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": index}))
    for file in set(index.values()):
        torch.save({name: state[name] for name in state if index[name] == file}, tmp_path / file)
    assert all(tensor.extents() for tensor in read_checkpoint(tmp_path).tensors.values())
    blockport.convert(tmp_path, out := tmp_path.with_name(f"{tmp_path.name}-out"), to="hf")
    assert_same_bits(weights_of(out), state)


def test_a_pickle_that_would_run_code_is_refused(saved, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(blockport.CheckpointError, match="code to be run"):
        blockport.inspect(pickled(saved("llama").folder, tmp_path / "model", {WORDS: Payload()}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kept", [0, 3, 5000, -40])
def test_a_truncated_pickle_is_refused(kept, saved, tmp_path):
    path = pickled(saved("llama").folder, tmp_path / "model", saved("llama").model.state_dict()) / "pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(blockport.CheckpointError, match=r"pytorch_model\.bin: expected"):
        blockport.inspect(path.parent)


def test_a_tied_head_stored_twice_alone_or_differently(saved, tmp_path):
    source = saved(TIED)
    twice = edited(source.folder, tmp_path / "twice", tensors=lambda each: {**each, HEAD: each[WORDS].clone()})
    alone = edited(source.folder, tmp_path / "alone", tensors=lambda each: {HEAD: each.pop(WORDS), **each})
    for folder in (twice, alone):
        assert read_checkpoint(folder).config.tied_embedding_weight
        assert_loads_as(folder, source.logits)
    other = edited(source.folder, tmp_path / "other", tensors=lambda each: {**each, HEAD: each[WORDS].flip(0)})
    assert "untied" in blockport.convert(other, tmp_path / "out", to="hf").warnings[0]
    assert config_of(tmp_path / "out")["tie_word_embeddings"] is False
    assert_loads_as(other, logits_of(pretrained(other)))


def test_gpt2_as_published(saved, tmp_path):
    def publish(tensors):
        masks = {f"h.{index}.attn.bias": torch.ones(1, 1, 33, 33).tril() for index in range(3)}
        return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()} | masks

    folder = edited(saved("gpt2").folder, tmp_path / "model", tensors=publish, n_ctx=33)
    report = blockport.convert(folder, tmp_path / "out", to="hf")
    assert [item.name for item in report.dropped] == [f"h.{index}.attn.bias" for index in range(3)]
    assert_same_bits(weights_of(tmp_path / "out"), weights_of(saved("gpt2").folder))


def test_harmless_keys_and_buffers(saved, tmp_path):
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    foreign = {"is_llama_config": True, "rope_interleaved": False, "sliding_window": 3, "rope_scaling": None}
    folder = edited(
        saved("llama").folder, tmp_path / "model", tensors=lambda each: each | buffer, rope_theta=500, **foreign
    )
    blockport.convert(folder, tmp_path / "out", to="hf:mistral")
    assert_loads_as(tmp_path / "out", saved("llama").logits)
    assert (config_of(tmp_path / "out")["is_llama_config"], config_of(tmp_path / "out")["sliding_window"]) == (
        True,
        None,
    )


def test_the_older_name_of_the_rotary_type(saved, tmp_path):
    old = {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 3}}
    source = saved("llama/linear")
    assert_loads_as(edited(source.folder, tmp_path / "model", without=["rope_parameters"], **old), source.logits)


def test_a_singular_embedding_and_extra_heads_in_nemotron(saved, tmp_path):
    def change(tensors):
        renamed = {name.replace("embeddings.", "embedding."): tensor for name, tensor in tensors.items()}
        return {**renamed, "mtp.layers.0.norm.weight": torch.ones(48)}

    folder = edited(saved("nemotron_h").folder, tmp_path / "model", tensors=change)
    assert not read_checkpoint(folder).stock
    assert "mtp." in blockport.convert(folder, tmp_path / "out", to="hf").warnings[0]
    assert_same_bits(weights_of(tmp_path / "out"), weights_of(saved("nemotron_h").folder))


YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 2.0}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "zamba"}, "expected a model_type among .*found 'zamba'"),
        ("llama", {"model_type": ["llama"]}, "expected a model_type"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantised"),
        ("llama", {"per_layer_config": {"0": {"intermediate_size": 3}}}, "per_layer_config"),
        ("llama", {"is_causal": False}, "causal"),
        ("llama", {"is_causal": None}, "is_causal: expected true, found null"),
        ("llama", {"rope_theta": 9.0}, "rope_parameters.rope_theta: contradicts rope_theta"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}}, "contradicts"),
        ("llama", {"rope_parameters": {"rope_type": "longrope", "factor": 2.0}}, "found 'longrope'"),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "factor"),
        ("llama", {"rope_parameters": {**YARN, "truncate": False}}, "truncate"),
        ("llama", {"rope_parameters": {**YARN, "novel": 1}}, "rope_parameters.novel: this setting is unknown"),
        ("llama", {"rope_scaling": "yarn"}, "rope_scaling: expected a section"),
        ("llama", {"partial_rotary_factor": 0.5}, "whole heads"),
        ("llama", {"hidden_act": "quick_gelu"}, "hidden_act: expected one of"),
        ("llama", {"hidden_size": "48"}, "hidden_size: should be a valid integer"),
        ("llama", {"rms_norm_eps": None}, "rms_norm_eps: expected a value, found null"),
        ("llama", {"num_key_value_heads": 3}, "num_attention_heads: .*multiple"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers: expected a number from 1 to 1,024"),
        ("llama", {"num_hidden_layers": 2}, "only tensors that the config describes, found model.layers.2"),
        ("llama", {"vocab_size": 96}, r"embed_tokens.weight of shape \[96, 48\], found \[97, 48\]"),
        ("llama", {"eos_token_id": "2"}, "eos_token_id"),
        (TIED, {"tie_word_embeddings": False}, "expected lm_head.weight"),
        ("qwen3", {"use_sliding_window": False}, "use_sliding_window"),
        ("qwen3", {"layer_types": ["full_attention"]}, "each of the 3 layers, found 1"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("mamba2", {"head_dim": 8}, "num_heads: expected 6 heads of size 8"),
        ("mamba2", {"time_step_limit": [0]}, "time_step_limit"),
        ("jamba", {"attn_layer_offset": 3}, "attn_layer_offset"),
        ("nemotron_h", {"hybrid_override_pattern": "MMMMM"}, "contradicts"),
    ],
)
def test_what_cannot_be_converted_is_refused_with_its_cause(name, changes, message, saved, tmp_path):
    with pytest.raises(blockport.BlockportError, match=message):
        blockport.convert(edited(saved(name).folder, tmp_path / "model", **changes), tmp_path / "out", to="blockport")
    assert not (tmp_path / "out").exists()


def test_a_folder_without_weights(saved, tmp_path):
    shutil.copy(saved("llama").folder / "config.json", tmp_path)
    with pytest.raises(blockport.CheckpointError, match=r"expected model\.safetensors, pytorch_model\.bin"):
        blockport.inspect(tmp_path)
