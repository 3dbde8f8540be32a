"""`text_only` takes the language model out of a vision-language model, and transformers agrees with the result."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.testing import assert_close
from typer.testing import CliRunner

import blockport
from blockport.cli.main import app
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.operations.convert import write_checkpoint
from blockport.converters.operations.destination import Folder
from blockport.converters.operations.options import ConvertOptions
from blockport.errors import BlockportError, UnsupportedTargetError
from support.editing import assert_same_bits, logits, stored
from support.vision import save_theirs, vision_fixtures, write_vision

IDS = torch.randint(1, 40, (2, 11), generator=torch.Generator().manual_seed(0))
CLIP = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
SIGLIP = CLIP | {"model_type": "siglip_vision_model"}
QWEN_TOWER = {"depth": 1, "num_heads": 2, "patch_size": 2, "out_hidden_size": 16, "deepstack_visual_indexes": [0]}
AXES = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": AXES["rope_parameters"] | {"partial_rotary_factor": 1.0},
    **{f"linear_{name}": 4 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")},
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4, "shared_expert_intermediate_size": 4}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
GEMMA4 = WINDOWS | {"hidden_size_per_layer_input": 0, "global_head_dim": 16, "final_logit_softcapping": 3.0}
MODELS = {
    "llava": ("llama", {"model_type": "llama"}, CLIP),
    "gemma3": ("gemma3_text", WINDOWS, SIGLIP),
    "qwen3_5": ("qwen3_5_text", DELTA, QWEN_TOWER),
    "qwen2_5_vl": ("qwen2", AXES, QWEN_TOWER),
    "llava_next": ("mistral", {"model_type": "mistral", "sliding_window": 4}, CLIP),
    "llava_onevision": ("qwen2", {"model_type": "qwen2"}, SIGLIP),
    "mistral3": ("mistral", {"model_type": "mistral"}, {"model_type": "pixtral", "patch_size": 2}),
    "gemma4": ("gemma4_text", GEMMA4, {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA | EXPERTS, QWEN_TOWER),
    "qwen2_vl": ("qwen2", AXES, QWEN_TOWER | {"embed_dim": 16}),
    "qwen3_vl": ("qwen3", AXES, QWEN_TOWER),
    "idefics3": ("llama", {"model_type": "llama"}, {"image_size": 8, "patch_size": 4}),
    "internvl": ("qwen2", {"model_type": "qwen2"}, {"image_size": [8, 8], "patch_size": [4, 4]}),
    "lfm2_vl": ("lfm2", {"layer_types": ["conv", "full_attention"]}, {"patch_size": 2, "num_patches": 4}),
}
CASES = [
    pytest.param(kind, original, marks=[pytest.mark.slow] * (index > 3 or original == (kind == "gemma3")))
    for index, kind in enumerate(MODELS)
    for original in (True, False)
]


def run_alone(folder):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    return model.requires_grad_(False)(IDS).logits


@pytest.mark.parametrize(("kind", "original_names"), CASES)
def test_the_language_model_computes_what_the_whole_does_for_text(kind, original_names, tmp_path):
    text_type, text, tower = MODELS[kind]
    whole = save_theirs(source := tmp_path / "whole", kind, text, tower, original_names)
    (source / "preprocessor_config.json").write_text("{}")
    if kind != "mistral3":
        with pytest.raises(BlockportError, match="alone.*--text-only"):
            blockport.convert(source, tmp_path / "text", to="hf")

    report = blockport.convert(source, tmp_path / "text", to="hf", text_only=True)
    assert json.loads((tmp_path / "text" / "config.json").read_text())["model_type"] == text_type
    assert_close(run_alone(tmp_path / "text"), expected := whole(input_ids=IDS).logits, atol=1e-4, rtol=0)
    assert_close(logits(source, IDS, text_only=True)[:, :, 0], expected, atol=1e-4, rtol=0)
    left = {name for name in stored(source) if not any(part in name for part in ("language", "text_model", "lm_head"))}
    left -= {name for name in left if name.startswith(("model.layers.", "model.norm.", "model.embed_tokens."))}
    assert {item.name for item in report.dropped} == {*left, "preprocessor_config.json"}
    assert any(f"({len(left)} tensors" in note for note in report.notes)
    assert not (tmp_path / "text" / "preprocessor_config.json").exists()


def test_the_flat_config_of_qwen2_vl_and_an_unknown_wrapper(tmp_path):
    whole = save_theirs(source := tmp_path / "whole", "qwen2_5_vl", *MODELS["qwen2_5_vl"][1:])
    nested = json.loads((source / "config.json").read_text())
    text = nested.pop("text_config")
    flat = {name: value for name, value in (text | nested).items() if name not in ("rope_parameters", "rms_norm_eps")}
    flat["rope_scaling"] = {"type": "mrope", "mrope_section": [2, 1, 1]}
    unknown = {"model_type": "novel", "text_config": text | {"model_type": "qwen2"}}
    for document, warns in ((flat, False), (unknown, True)):
        (source / "config.json").write_text(json.dumps(document))
        assert_close(logits(source, IDS, text_only=True)[:, :, 0], whole(input_ids=IDS).logits, atol=1e-4, rtol=0)
        assert any("novel is unknown" in each for each in blockport.inspect(source, text_only=True).warnings) == warns

    save_file(stored(source) | {"model.layers.0.cross_attn.weight": torch.ones(2)}, source / "model.safetensors")
    with pytest.raises(BlockportError, match="cross_attn"):
        blockport.inspect(source, text_only=True)
    (source / "config.json").write_text(json.dumps(unknown | {"text_config": text | {"model_type": "other"}}))
    with pytest.raises(BlockportError, match=r"text_config\.model_type among"):
        blockport.inspect(source, text_only=True)


@pytest.mark.parametrize("fixture", vision_fixtures("fast_llm", "distributed", "llava", "apriel2"), ids=str)
def test_fast_llms_checkpoints_and_exports_lose_only_their_encoder(fixture, tmp_path):
    report = blockport.convert(fixture.checkpoint, tmp_path / "text", to="fast-llm", text_only=True)
    assert_close(logits(tmp_path / "text", IDS), logits(fixture.checkpoint, IDS))
    assert blockport.inspect(tmp_path / "text").vision_encoder is None
    assert any("left behind vision_" in note or "vision_tower" in note for note in report.notes)
    assert not blockport.verify(fixture.checkpoint, tmp_path / "text", text_only=True).failed


def test_the_language_model_keeps_its_adam_moments(tmp_path):
    checkpoint = read_checkpoint(write_vision(tmp_path / "source"))
    moments = {
        moment: {name: tensor.affine(factor) for name, tensor in checkpoint.tensors.items()}
        for moment, factor in (("exp_avgs", 2), ("exp_avgs_sq", 3))
    }
    options = ConvertOptions(to="fast-llm", keep_optimizer=True)
    write_checkpoint(checkpoint.replace(moments=moments), Folder(tmp_path / "whole", False), options)
    blockport.convert(tmp_path / "whole", tmp_path / "text", to="fast-llm", keep_optimizer=True, text_only=True)
    kept = {name: tensor for name, tensor in stored(tmp_path / "whole").items() if "vision_encoder" not in name}
    assert any("exp_avgs_sq" in name for name in kept)
    assert_same_bits(stored(tmp_path / "text"), kept)


@pytest.mark.parametrize("command", ["convert", pytest.param("batch", marks=pytest.mark.slow)])
def test_the_commands_take_the_flag(command, tmp_path):
    source = write_vision(tmp_path / "runs" / "model")
    with pytest.raises(UnsupportedTargetError, match="--text-only"):
        blockport.convert(source, tmp_path / "out", to="fast-llm-0.3")
    folders = (source, tmp_path / "out" / "model") if command == "convert" else (source.parent, tmp_path / "out")
    result = CliRunner().invoke(app, [command, *map(str, folders), "--to", "fast-llm-0.3", "--text-only"])
    assert result.exit_code == 0, result.output
    assert_close(logits(tmp_path / "out" / "model", IDS), logits(source, IDS))
