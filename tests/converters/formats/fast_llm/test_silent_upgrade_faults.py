"""The ways in which Fast-LLM's own upgrades change a model without an error, and what we do instead."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

import blockport
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS, TOLERANCE, fixture
from support.editing import (
    assert_recorded,
    assert_same_logits,
    base_model,
    copy,
    edit_config,
    edit_metadata,
    edit_tensors,
    error_against,
    logits,
    metadata,
    perturbed,
    stored,
)


@pytest.fixture
def convert(tmp_path):
    def run(source, to, **options):
        source = fixture(source).checkpoint if isinstance(source, str) else source
        return blockport.convert(source, tmp_path / to, to=to, **options), tmp_path / to

    return run


@pytest.fixture
def editable(tmp_path):
    return lambda name: copy(fixture(name).checkpoint, tmp_path / "source")


def mentions(texts, *words):
    return any(all(word in text for word in words) for text in texts)


@pytest.mark.parametrize(("target", "prefix"), [("fast-llm", "decoder.0"), ("fast-llm-0.2-split", "layers.1")])
def test_the_dt_bias_counts_twice_everywhere_so_it_is_copied_as_it_is(convert, target, prefix):
    _, out = convert(EXAMPLE, target)
    ours, theirs = f"{prefix}.mixer.dt_proj.bias/weights", "layers.1.mixer.dt_proj_bias/weights"
    assert torch.equal(stored(out)[ours], stored(EXAMPLE)[theirs])


def test_ssm_biases_keep_their_old_owner(convert):
    _, out = convert("legacy/jul_m2", "fast-llm-0.2-split")
    config = base_model(out)
    assert config["transformer"]["add_linear_biases"] is False
    assert all(config["ssm"][name]["bias"]["enabled"] for name in ("z_layer", "dt_input_layer", "output_layer"))
    assert (config["ssm"]["type"], config["ssm"]["convolution_layer"]["kernel_size"]) == ("mamba_2", 3)
    assert not {"add_bias_linear", "conv_kernel_dimension", "expansion_factor", "normalization"} & config["ssm"].keys()


def test_julys_dt_rows_are_split_off(convert):
    report, out = convert("legacy/jul_m2", "fast-llm")
    fused = stored(fixture("legacy/jul_m2").checkpoint)["layers.1.mixer.in_proj.weight/weights"]
    assert torch.equal(stored(out)["decoder.0.mixer.dt_in_proj.weight/weights"], fused[-5:])
    assert mentions(report.notes, "ssm.normalization")


def test_the_word_nowhere_means_no_biases(tmp_path):
    source = copy(EXAMPLE, tmp_path / "source")
    with edit_config(source) as config:
        config["transformer"]["add_linear_biases"] = "nowhere"
    assert_recorded(source, EXAMPLE_LOGITS)


def test_only_attn_qkv_becomes_single_switches(convert, editable):
    source = editable("legacy/rope_interleaved")
    with edit_config(source) as config, edit_tensors(source) as tensors:
        config["transformer"]["add_linear_biases"] = "only_attn_qkv"
        for name in [name for name in tensors if "bias" in name and ("mlp" in name or "dense" in name)]:
            del tensors[name]
    with edit_metadata(source) as document:
        document["metadata"]["state_index"] = dict.fromkeys(tensors, "model_0.safetensors")
    _, out = convert(source, "fast-llm")
    mixer = base_model(out)["decoder"]["block"]["mixer"]
    assert (mixer["add_linear_biases"], mixer["key_layer"]["bias"]["enabled"]) == (False, True)
    assert_same_logits(source, out)


def test_the_discrete_mixers_activation_is_carried(convert, editable):
    source = editable("legacy/jul_m2d_one_group")
    with edit_config(source) as config:
        config["ssm"]["activation_type"] = "identity"
    assert error_against(source, fixture("legacy/jul_m2d_one_group").expected) > 0.1
    _, out = convert(source, "fast-llm-0.3")
    assert (
        base_model(out)["decoder"]["blocks"]["discrete_mamba_2"]["mixer"]["convolution_layer"]["activation"]
        == "identity"
    )
    assert stored(out)["layers.2.mixer.D/weights"].shape == (4,)
    assert_same_logits(source, out)


def test_the_other_mixers_ignored_the_activation(tmp_path):
    source = copy(EXAMPLE, tmp_path / "source")
    with edit_config(source) as config:
        config["ssm"] |= {"activation_type": "identity", "expansion_factor": 7}
    assert_recorded(source, EXAMPLE_LOGITS)


def test_m2_once_meant_the_discrete_mixer():
    report = blockport.inspect(fixture("legacy/apr_m2_means_discrete").checkpoint)
    assert report.layout == ["discrete_mamba_2", "attention", "mamba"]
    assert "April" in report.era


def test_max_window_layers_counts_from_one_and_needs_flash_attention(editable):
    source, expected = editable("legacy/window_max_layers_flash"), fixture("legacy/window_max_layers_flash").expected
    report = blockport.inspect(source)
    assert report.layout == ["attention"] * 2 + ["windowed_attention"] * 2
    assert mentions(report.warnings, "max_window_layers", "flash")
    with edit_config(source) as config:
        config["transformer"]["use_flash_attention"] = False
    assert error_against(source, expected, "logits_masked_path") < TOLERANCE
    assert mentions(blockport.inspect(source).warnings, "every block has the window")


def test_interleaved_rotary_rows_are_reordered(convert):
    report, out = convert("legacy/rope_interleaved", "fast-llm")
    old = stored(fixture("legacy/rope_interleaved").checkpoint)["layers.1.self_attn.key_value.bias/weights"]
    new = stored(out)["decoder.0.mixer.key_value.bias/weights"]
    assert torch.equal(new[:8], old[[0, 2, 4, 6, 1, 3, 5, 7]])
    assert torch.equal(new[16:], old[16:])
    assert "triton" not in str(base_model(out))
    assert mentions(report.notes, "reordered")


def test_a_logit_scale_is_folded_for_0_4_without_rounding(convert, editable):
    source = editable("legacy/logits_scale")
    with edit_tensors(source) as tensors:
        tensors.update({name: tensor.bfloat16() for name, tensor in tensors.items()})
    report, out = convert(source, "fast-llm")
    assert base_model(out)["head"]["logits_scale_factor"] == 1
    assert [name for name, tensor in stored(out).items() if tensor.dtype != torch.bfloat16] == [
        "head.final_norm.weight/weights"
    ]
    assert mentions(report.notes, "logit scale", "0.37")
    assert_same_logits(source, out)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "norm", [{"type": "layer_norm", "zero_centered": True}, {"type": "fixed_rms_norm"}, {"type": "none"}], ids=str
)
def test_a_logit_scale_is_folded_whatever_the_final_norm(convert, norm, tied, tmp_path):
    config = {
        "hidden_size": 16,
        "embeddings": {"vocab_size": 48},
        "tied_embedding_weight": tied,
        "blocks": {"a": {"mixer": {"type": "attention", "heads": 2}, "mlp": {}}},
        "prediction_blocks": ["a"],
        "head": {"logits_scale_factor": 0.3, "final_logit_softcap": 2.0, "normalization": norm},
    }
    source = perturbed(config, tmp_path / "source")
    assert_same_logits(source, convert(source, "fast-llm")[1])


def test_0_4s_logit_scale_reaches_only_the_loss_and_survives_a_trip(convert, editable):
    source = editable("current/v04-kda")
    with edit_config(source) as config:
        config["head"]["logits_scale_factor"] = 0.5
    assert_recorded(source, fixture("current/v04-kda").expected)
    _, out = convert(convert(source, "blockport")[1], "fast-llm")
    assert base_model(out)["head"]["logits_scale_factor"] == 0.5
    assert_recorded(out, fixture("current/v04-kda").expected)


def test_0_3_0_has_one_rotary_table_and_in_float32_one_window(editable):
    source = editable("current/v03-pattern-windows")

    def settings():
        mixers = [block.mixer for block in blockport.load(source).config.blocks.values()]
        return [(mixer.rotary.theta, mixer.window_size) for mixer in mixers]

    assert settings() == [(900, 13), (900, 13)]
    assert mentions(blockport.inspect(source).warnings, "`a`", "rotary", "Saving sorts")
    with edit_metadata(source) as document:
        document["config"]["distributed"]["compute_dtype"] = "bfloat16"
    assert settings() == [(900, 5), (900, 13)]
    with edit_config(source) as config:
        config["decoder"]["blocks"] = dict(reversed(config["decoder"]["blocks"].items()))
    assert settings() == [(50, 13), (50, 5)]


def test_defaults_that_flipped_are_written_out(convert):
    _, out = convert("legacy/logits_scale", "fast-llm")
    config = base_model(out)
    assert config["tied_embedding_weight"] is True
    assert config["head"]["normalization"]["type"] == "rms_norm"
    assert config["decoder"]["block"]["mixer"]["head_size"] == 8
    assert metadata(out)["fast_llm_version"] == "0.4.0"


def test_state_never_runs_across_the_rows_of_a_batch():
    input_ids = load_file(EXAMPLE_LOGITS)["input_ids"]
    assert (logits(EXAMPLE, input_ids)[1:] - logits(EXAMPLE, input_ids[1:])).abs().max() < 1e-5


def test_legacy_shared_experts_carry_a_warning_and_fit_only_code_that_runs_them(convert):
    report, _ = convert("legacy/moe_shared_experts", "fast-llm")
    assert mentions(report.warnings, "Shared experts never ran")
    with pytest.raises(
        blockport.UnsupportedTargetError, match="`attention` has shared experts.*fit: blockport, fast-llm"
    ):
        convert("legacy/moe_shared_experts", "fast-llm-0.3")


def test_mamba_1_is_refused_by_0_4_with_the_formats_that_fit(convert):
    with pytest.raises(
        blockport.UnsupportedTargetError, match="block `mamba`.*fit: blockport, fast-llm-0.3, fast-llm-0.2"
    ):
        convert("legacy/hybrid_m", "fast-llm")


def test_lora_is_merged_by_the_tensors(convert):
    report, out = convert("legacy/lora_key_value", "fast-llm")
    assert mentions(report.notes, "Merged 4 LoRA adapters")
    assert "lora" not in str(base_model(out)) + str(list(stored(out)))
    assert len(next(move for move in report.tensor_moves if "query.weight" in move.target).sources) == 3


def test_the_2024_rotary_scale_is_a_logarithm():
    folder = fixture("legacy/sep24_state_dict").checkpoint
    old = json.loads((folder / "state_dict.safetensors.index.json").read_text())["metadata"]["model_config"]
    theta = blockport.load(folder).config.blocks["attention"].mixer.rotary.theta
    assert theta == pytest.approx(math.exp(-old["rotary_embedding_scale"]))
    assert blockport.inspect(folder).format == "state_dict"


def make_late_0_3(source):
    with edit_metadata(source) as document:
        document["fast_llm_version"] = "0.3.0"
        document["config"]["base_model"]["head"]["type"] = "language_model_head"


def test_the_kda_gate_of_late_0_3_needs_a_date(editable):
    source, expected = editable("current/v04-kda"), fixture("current/v04-kda").expected
    make_late_0_3(source)
    assert_recorded(source, expected)
    with edit_config(source) as config:
        del config["decoder"]["block"]["mixer"]["normalization"]["activation"]
    with pytest.raises(blockport.AmbiguousCheckpointError, match="kda.*2025-12-11.*--code-date"):
        blockport.inspect(source)
    assert_recorded(source, expected, code_date="2025-12-09")
    assert error_against(source, expected, code_date="2025-12-12") > 0.1


def test_the_logit_scale_of_late_0_3_needs_a_date_unless_a_key_tells(editable):
    source, expected = editable("current/v04-kda"), load_file(fixture("current/v04-kda").expected)
    make_late_0_3(source)
    with edit_config(source) as config:
        config["head"]["logits_scale_factor"] = 0.5

    def scale(**options):
        return float(logits(source, expected["input_ids"], **options).std() / expected["logits"].std())

    with pytest.raises(blockport.AmbiguousCheckpointError, match="logits_scale_factor.*2026-01-22"):
        scale()
    assert (scale(code_date="2026-01-10"), scale(code_date="2026-02-01")) == pytest.approx((0.5, 1))
    with edit_config(source) as config:
        config["head"]["logit_z_loss"] = 0.1
    assert scale() == pytest.approx(0.5)


@pytest.mark.parametrize(("name", "mixer"), [("legacy/hybrid_m", "mamba"), ("legacy/jul_m2", "mamba_2")])
def test_in_late_0_3_the_tensors_say_what_mamba_means(convert, name, mixer):
    _, source = convert(name, "fast-llm-0.3")
    with edit_tensors(source) as tensors:
        renames = {
            "layers.0.": "embeddings.",
            "layers.4.": "head.",
            **{f"layers.{n + 1}.": f"decoder.{n}." for n in range(3)},
        }
        for key in list(tensors):
            tensors[renames[key[:9]] + key[9:]] = tensors.pop(key)
    with edit_config(source) as config:
        config |= {"embeddings": config.pop("embeddings_layer"), "head": config.pop("output_layer")}
        config |= {
            "hidden_size": config["embeddings"].pop("hidden_size"),
            "tied_embedding_weight": config["head"].pop("tied_weight"),
        }
        config["decoder"]["blocks"][mixer]["mixer"]["type"] = "mamba"
    make_late_0_3(source)
    assert blockport.inspect(source).blocks[mixer].mixer == mixer
    assert_recorded(source, fixture(name).expected)


def test_late_0_3s_prediction_heads_each_own_a_block(convert, tmp_path):
    block = {"mixer": {"type": "attention", "heads": 2}, "mlp": {}}
    config = {"hidden_size": 16, "embeddings": {"vocab_size": 48}, "blocks": {"a": block}, "num_blocks": 2}
    native = perturbed({**config, "prediction_blocks": ["a"]}, tmp_path / "native")
    _, source = convert(native, "fast-llm")
    renames = {
        "head.": "head.heads.0.",
        "decoder.1.": "head.blocks.0.",
        "multi_token_prediction.blocks.0.": "head.blocks.1.",
        "multi_token_prediction.heads.0.": "head.heads.1.",
    }
    with edit_tensors(source) as tensors:
        for key in list(tensors):
            if old := next((old for old in renames if key.startswith(old)), None):
                tensors[renames[old] + key.removeprefix(old)] = tensors.pop(key)
    with edit_metadata(source) as document:
        document["fast_llm_version"], config = "0.3.0", document["config"]["base_model"]
        config["decoder"]["num_blocks"], heads = 1, config["head"].pop("prediction_heads")
        block = config["decoder"]["blocks"]["a"]
        config["head"] = {
            "type": "multi_token_prediction",
            "prediction_heads": heads,
            "block": block,
            "head": config["head"],
        }
    assert_same_logits(source, native)


def test_a_fused_layer_obeys_its_first_part_alone(editable):
    source = editable("current/v04-gdn")
    with edit_config(source) as config:
        config["decoder"]["blocks"]["a"]["mixer"]["value_layer"] = {"bias": {"enabled": True}}
    assert_recorded(source, fixture("current/v04-gdn").expected)


def test_a_checkpoint_that_names_a_teacher_converts_to_one_that_runs_alone(convert, tmp_path):
    source = copy(EXAMPLE, tmp_path / "source")
    with edit_config(source) as config:
        config |= {"distillation_model": "teacher", "logit_z_loss": 0.01}
    report, out = convert(source, "fast-llm")
    assert base_model(out)["head"]["losses"] == {
        "z_loss": {"type": "z_loss", "weight": 0.01},
        "cross_entropy": {"type": "label"},
    }
    assert mentions(
        [change.reason for change in report.config_changes if change.source == "distillation_model"], "reference"
    )
