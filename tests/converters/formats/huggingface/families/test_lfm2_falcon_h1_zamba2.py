"""These tests cover what LFM2, Falcon-H1 and Zamba2 need beyond the checks that every family passes."""

import pytest
import torch

import blockport
import blockport.transformers
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.parity import against_transformers
from blockport.model.recording import record_activations
from support.editing import perturbed
from support.hub_models import (
    assert_close,
    assert_loads_as,
    assert_same_bits,
    build,
    config_of,
    edited,
    logits_of,
    pretrained,
    weights_of,
)

RMS = {"type": "rms_norm"}


@pytest.mark.parametrize("name", ["lfm2_moe", "falcon_h1", "zamba2"])
def test_transformers_agrees_a_layer_at_a_time(name, saved, monkeypatch):
    monkeypatch.setattr(against_transformers, "WHOLE_MODEL_BYTES", 0)
    check = blockport.verify(saved(name).folder).checks["independent"]
    assert check.status == "passed", check.detail
    assert check.blocks


def test_lfm2_in_the_keys_of_the_published_models(saved, tmp_path):
    published = {"full_attn_idxs": [1], "block_ff_dim": 40, "intermediate_size": 999, "tie_embedding": True}
    folder = edited(saved("lfm2").folder, tmp_path / "in", without=["layer_types", "tie_word_embeddings"], **published)
    assert_loads_as(folder, saved("lfm2").logits)
    blockport.convert(folder, tmp_path / "out", to="hf")
    assert_close(logits_of(pretrained(tmp_path / "out")), saved("lfm2").logits)


def test_lfm2_moe_adds_its_epsilon_to_the_sum_of_the_weights(tmp_path):
    model = build("lfm2_moe", num_experts=2, num_experts_per_tok=2, use_expert_bias=False)
    for layer in model.model.layers[1:]:
        # With equal rows, every token whose logit is far below zero has only tiny weights.
        layer.feed_forward.gate.weight.data = 10 * layer.feed_forward.gate.weight.data[:1] * torch.tensor([[1], [1.1]])
    model.save_pretrained(tmp_path)
    ours = blockport.load(tmp_path)
    assert_close(logits_of(ours), logits_of(model))
    for block in ours.decoder[1:]:
        block.mlp.config = block.mlp.config.replace(weight_sum_epsilon=0.0)
    assert (logits_of(ours) - logits_of(model)).abs().max() > 0.01


def test_parallel_mixers_of_any_names_become_falcon_h1(tmp_path):
    mixers = {"ssd": {"type": "attention", "heads": 2, "rotary": {"type": "default"}}}
    mixers["a"] = {"type": "ssd", "head_size": 8, "state_size": 4, "normalization": None}
    block = {"mixer": {"type": "parallel", "mixers": mixers}, "mlp": {"gated": True}, "normalization": RMS}
    config = {"hidden_size": 16, "embeddings": {"vocab_size": 97}, "blocks": {"a": {**block, "residual_scale": 0.6}}}
    perturbed({**config, "num_blocks": 2, "head": {"normalization": RMS}}, tmp_path / "in")
    report = blockport.convert(tmp_path / "in", tmp_path / "out", to="hf", verify=True)
    assert config_of(tmp_path / "out")["model_type"] == "falcon_h1"
    assert report.checks["independent"].status == "passed"


@pytest.mark.parametrize("target", ["fast-llm", "hf:llama", "hf:apriel2_text"])
@pytest.mark.parametrize(
    ("option", "block"),
    [
        ("multiplier", {"mixer": {"type": "attention", "value_layer": {"output_multiplier": 0.5}}}),
        ("multiplier", {"mlp": {"gated": True, "gate_multiplier": 0.5}}),
        ("input_block", {"input_block": {"mixer": {"type": "attention"}}}),
    ],
)
def test_a_target_refuses_the_options_that_it_lacks(target, option, block, tmp_path):
    block = {"mixer": {"type": "attention"}, "mlp": {"gated": True}, **block}
    config = {"hidden_size": 16, "embeddings": {"vocab_size": 9}, "blocks": {"a": block}}
    blockport.init(config, tmp_path / "in")
    assert option in " ".join(blockport.inspect(tmp_path / "in").targets[target].obstacles)


def test_zamba2_stays_shared_in_the_native_format(saved, tmp_path):
    source = saved("zamba2")
    blockport.convert(source.folder, native := tmp_path / "native", to="blockport")
    assert sum(map(torch.numel, weights_of(native).values())) == source.model.num_parameters()
    assert [block.shared for block in blockport.inspect(native).blocks.values()] == [True, False, True]
    ours = blockport.load(native)
    assert ours.decoder[0].input_block.body is ours.decoder[3].input_block.body

    with record_activations(ours) as activations:
        logits_of(ours)
    assert not torch.equal(*(activations[f"decoder.{index}.input_block.body.norm_2"] for index in (0, 3)))

    model = pretrained(native)
    assert_close(logits_of(model), source.logits)
    model.save_pretrained(tmp_path / "again")
    assert_same_bits(weights_of(tmp_path / "again"), weights_of(native))


def under_last_layer(tensors):
    return {name.replace("layers.0.shared", "layers.3.shared"): tensor.clone() for name, tensor in tensors.items()}


@pytest.mark.parametrize("stored", [under_last_layer, lambda tensors: tensors | under_last_layer(tensors)])
def test_zamba2s_transformer_is_found_under_any_of_its_layers(stored, saved, tmp_path):
    source = saved("zamba2")
    folder = edited(source.folder, tmp_path / "in", tensors=stored)
    assert blockport.convert(folder, tmp_path / "out", to="hf", verify=True).verified
    assert_same_bits(weights_of(tmp_path / "out"), weights_of(source.folder))


def test_an_untied_zamba2_keeps_copies_that_differ(tmp_path):
    """transformers 5 shares nothing in such a model."""
    model = build("zamba2", tie_word_embeddings=False)
    model.save_pretrained(tmp_path / "in")
    report = blockport.convert(tmp_path / "in", tmp_path / "out", to="hf")
    assert any("copies of a shared transformer differ" in warning for warning in report.warnings)
    assert report.dropped
    assert_loads_as(tmp_path / "in", logits_of(model))
    assert_close(logits_of(pretrained(tmp_path / "out")), logits_of(model))


def test_an_untied_zamba2_is_exported_with_a_copy_in_each_layer(saved, tmp_path):
    def with_head(tensors):
        return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}

    folder = edited(saved("zamba2").folder, tmp_path / "in", tensors=with_head, tie_word_embeddings=False)
    blockport.convert(folder, tmp_path / "out", to="hf")
    assert_close(logits_of(pretrained(tmp_path / "out")), saved("zamba2").logits)
    assert read_checkpoint(tmp_path / "out").config == read_checkpoint(folder).config


def test_zamba2_refuses_shared_blocks_that_do_not_take_turns(saved, tmp_path):
    config = read_checkpoint(saved("zamba2").folder).config.model_dump()
    with pytest.raises(blockport.UnsupportedTargetError, match="take turns"):
        blockport.init(
            {**config, "block_pattern": ["hybrid_0", "hybrid_0", "hybrid_1"]}, tmp_path / "a", to="hf:zamba2"
        )
