"""Each rewrite keeps the logits, each inverse undoes its rewrite, and rewrites follow what a config declares."""

import pytest
import torch

import blockport
from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.core.output import UnfitError
from blockport.converters.core.report import Origin
from blockport.converters.core.settings import is_training_only, trace_native
from blockport.converters.rewrites import biases, blocks, rotary, scales, sharing, spelling
from blockport.converters.runtime.weights import from_torch, load_model, to_torch
from blockport.model.config import MambaConfig, ModelConfig

CENTRED = {"type": "rms_norm", "zero_centered": True}
ATTENTION = {"type": "attention", "heads": 2, "head_groups": 1, "softmax_scale": 0.7, "rotary": {"type": "default"}}
EXPERTS = {"type": "moe", "experts": 3, "experts_per_token": 2, "routing": "softmax", "normalize_weights": True}
CONFIG = {
    "hidden_size": 16,
    "embeddings": {"vocab_size": 11, "embedding_scale": 1.7},
    "tied_embedding_weight": True,
    "add_linear_biases": False,
    "blocks": {
        "shared": {"mixer": ATTENTION, "mlp": {**EXPERTS, "latent_size": 8}, "share_weights": True},
        "normed": {"mixer": {**ATTENTION, "query_norm": CENTRED}, "post_mixer_normalization": CENTRED},
        "ssm": {"mixer": {"type": "mamba"}},
        "dropout": {"mlp": {}},
        "unused": {"mlp": {}},
    },
    "block_pattern": ["shared", "normed", "ssm", "dropout", "shared"],
    "head": {"normalization": CENTRED, "logits_scale_factor": 0.3},
}
MIXERS = [("blocks", "shared", "mixer"), ("blocks", "normed", "mixer")]
REWRITES = {
    "unshare": sharing.unshare,
    "untie": sharing.untie,
    "drop_unused_blocks": blocks.drop_unused_blocks,
    "add_fillers": lambda checkpoint: blocks.add_fillers(checkpoint, "target"),
    "split_blocks": blocks.split_blocks,
    "add_zero_biases": lambda checkpoint: biases.add_zero_biases(
        checkpoint, [(*MIXERS[0], "key_layer", "bias")], "why"
    ),
    "fold_logit_scale": scales.fold_logit_scale,
    "fold_embedding_scale": scales.fold_embedding_scale,
    "fold_residual_scales": scales.fold_residual_scales,
    "fold_score_scales": lambda checkpoint: scales.fold_score_scales(checkpoint, dict.fromkeys(MIXERS, 0.2)),
    "fold_zero_centring": scales.fold_zero_centring,
    "zero_centre_norms": scales.zero_centre_norms,
    "to_implicit_spelling": lambda checkpoint: spelling.to_implicit_spelling(checkpoint, "target"),
}


@pytest.fixture
def source():
    scaled = {name: {**block, "residual_scale": 0.6} for name, block in CONFIG["blocks"].items()}
    config = ModelConfig.parse({**CONFIG, "blocks": scaled}).resolve()
    torch.manual_seed(0)
    tensors = {name: from_torch(name, 0.3 * torch.randn(spec.shape)) for name, spec in config.tensors().items()}
    return Checkpoint(Origin(path="model", format="blockport", era="1"), config, tensors, trace_native(config, "model"))


def logits(checkpoint):
    with torch.no_grad():
        return load_model(checkpoint, "cpu", None, None)(torch.arange(11)[None])


@pytest.mark.parametrize("name", REWRITES)
def test_a_rewrite_changes_the_config_and_keeps_the_logits(name, source):
    rewritten = REWRITES[name](source)
    assert rewritten.config != source.config
    assert rewritten.tensors.keys() == rewritten.config.tensors().keys()
    torch.testing.assert_close(logits(rewritten), logits(source), atol=1e-5, rtol=0)


def test_dropping_fillers_undoes_adding_them(source):
    source = blocks.drop_unused_blocks(source)
    restored = blocks.drop_fillers(blocks.add_fillers(source, "target"))
    assert (restored.config, restored.tensors) == (source.config, source.tensors)


def test_the_canonical_spelling_undoes_the_implicit_one(source):
    implicit = spelling.to_implicit_spelling(source, "target").config
    ours, theirs = (spelling.to_canonical_spelling(each).blocks["shared"] for each in (source.config, implicit))
    assert theirs.mlp == ours.mlp == source.config.blocks["shared"].mlp
    assert theirs.mixer.softmax_scale == pytest.approx(0.7)
    assert theirs.mixer.replace(softmax_scale=0.7) == ours.mixer


def test_deinterleaving_puts_the_even_rows_of_each_head_first(source):
    tensors = rotary.deinterleave_rotary(source.tensors, source.config, lambda block, _: block == "normed")
    changed = {name for name in tensors if tensors[name] != source.tensors[name]}
    # A norm's weight has an entry for each row of a head, so it must move with the rows.
    assert changed == {f"decoder.1.mixer.{layer}.weight" for layer in ("query", "key", "query_norm")}
    for name in changed:
        stored = to_torch(source.tensors[name])
        pairs = stored.view(-1, 4, 2, *stored.shape[1:])
        assert torch.equal(to_torch(tensors[name]), pairs.transpose(1, 2).reshape(stored.shape))


def test_a_residual_scale_is_not_folded_into_a_mixer_that_declares_no_output_layer(source, monkeypatch):
    monkeypatch.setattr(MambaConfig, "output_modules", ())
    with pytest.raises(UnfitError, match="output_modules"):
        scales.fold_residual_scales(source)


def test_a_block_is_not_taken_for_a_training_option_of_the_same_name(source):
    assert is_training_only(source.config, ("blocks", "dropout", "dropout"))
    assert not is_training_only(source.config, ("blocks", "dropout", "residual_scale"))
    assert source.trace.get("blocks.dropout.residual_scale") == 0.6


def test_the_report_says_why_a_rewrite_changed_a_setting(tmp_path):
    mixer = {"type": "mamba", "add_linear_biases": True, "output_layer": {"bias": {"enabled": False}}}
    config = {"hidden_size": 16, "embeddings": {"vocab_size": 11}, "blocks": {"a": {"mixer": mixer, "mlp": {}}}}
    report = blockport.init(config, tmp_path / "out", to="fast-llm-0.3")
    changes = [each for each in report.config_changes if each.source == "blocks.a.mixer.add_linear_biases"]
    assert any(each.new is False and "takes its output bias from this" in each.reason for each in changes), changes
