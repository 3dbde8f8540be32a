"""Which type `hf` picks, the rewrites on the way, and what travels beside the model."""

import copy
import json
from contextlib import nullcontext

import pytest
import torch
import transformers
from safetensors.torch import load_file

import blockport
import blockport.transformers
from blockport.converters.formats.reading import read_checkpoint
from support.checkpoints import EXAMPLE, fixtures
from support.hub_models import (
    VOCABULARY,
    assert_close,
    assert_loads_as,
    assert_same_bits,
    build,
    config_of,
    edited,
    logits_of,
    perturb,
    pretrained,
    weights_of,
    write_tokenizer,
)

NORM = {"type": "rms_norm", "epsilon": 0.02}
ATTENTION = {"type": "attention", "heads": 4, "head_groups": 2, "rotary": {"type": "default", "theta": 300.0}}
SSD = {"type": "ssd", "head_size": 8, "state_size": 7, "normalization": NORM}
MAMBA = {"type": "mamba", "state_size": 7}
GLU = {"intermediate_size": 40, "gated": True}
BIASED = {"bias": {"enabled": True}}
NO_ROTARY = {"rotary": {"type": "none"}}


def block(mixer=ATTENTION, mlp=GLU, **changes):
    return {"mixer": mixer, "mlp": mlp, "normalization": NORM, **changes}


def attention(**changes):
    return block({**ATTENTION, **changes})


def save(folder, *blocks, dtype=torch.float32, **changes):
    named = {f"b{index}": each for index, each in enumerate(blocks)}
    config = {
        "hidden_size": 32,
        "embeddings": {"vocab_size": VOCABULARY},
        "add_linear_biases": False,
        "blocks": named,
        "block_pattern": list(named),
        "num_blocks": 3,
        "head": {"normalization": NORM},
        **changes,
    }
    torch.manual_seed(0)
    model = perturb(blockport.ModelConfig.parse(copy.deepcopy(config)).get_layer()).to(dtype)
    blockport.save(model, folder)
    return logits_of(model.float())


CENTRED = {**NORM, "zero_centered": True}
SCALED_HEAD = {"head": {"normalization": NORM, "logits_scale_factor": 0.3}}
CHOICES = {
    "plain": ("llama", [attention()], {}),
    "one window": ("mistral", [attention(window_size=5)], {}),
    "width not a multiple of the heads": ("mistral", [attention(heads=6, head_size=8)], {}),
    "some windows": ("qwen2", [attention(window_size=5), attention()], {}),
    "some windows and head norms": (
        "qwen3",
        [attention(query_norm=NORM, key_norm=NORM, window_size=size, softmax_scale=0.7) for size in (None, 5)],
        {},
    ),
    "one bias": ("llama", [attention(), attention(key_layer=BIASED)], {}),
    "score scales": ("llama", [attention(softmax_scale=0.9, query_layer=BIASED), attention()], {}),
    "zero-centred": ("llama", [block(normalization=CENTRED)], {"head": {"normalization": CENTRED}}),
    "logit scale": ("llama", [attention()], SCALED_HEAD),
    "residual scales": ("llama", [block(residual_scale=0.4), block()], {}),
    "tied embedding scale": (
        "llama",
        [attention()],
        {"embeddings": {"vocab_size": VOCABULARY, "embedding_scale": 1.7}, "tied_embedding_weight": True},
    ),
    "shared block": ("llama", [block(share_weights=True)], {}),
    "experts": ("mixtral", [block(mlp={**GLU, "type": "moe", "experts": 4, "experts_per_token": 2})], {}),
    "no rotary": ("jamba", [attention(**NO_ROTARY)], {}),
    "mamba": ("mamba", [block({**MAMBA, "d_inner": 40}, None)], {}),
    "half rotated": ("bamba", [block(SSD), attention(rotary={"type": "default", "rotated_share": 0.5})], {}),
    "hybrid": ("granitemoehybrid", [block(SSD), attention()], {}),
    "odd inner width": (
        "nemotron_h",
        [block(each, {"intermediate_size": 40}) for each in ({**SSD, "d_inner": 40}, {**ATTENTION, **NO_ROTARY})],
        {},
    ),
}


@pytest.mark.parametrize("case", CHOICES)
def test_hf_picks_the_simplest_exact_type(case, tmp_path):
    model_type, blocks, changes = CHOICES[case]
    expected = save(tmp_path / "source", *blocks, **changes)
    blockport.convert(tmp_path / "source", tmp_path / "out", to="hf")
    assert config_of(tmp_path / "out")["model_type"] == model_type
    assert_close(logits_of(pretrained(tmp_path / "out")), expected)


@pytest.mark.parametrize(
    ("blocks", "changes", "cause"),
    [
        ([attention(window_size=5), attention(window_size=7)], {}, "blocks.b1.mixer.window_size is 7"),
        ([attention(), attention(head_groups=1)], {}, "blocks.b1.mixer.head_groups is 1"),
        ([attention(), block(MAMBA)], {}, "jamba: "),
        ([attention()], {"head": {"normalization": NORM, "final_logit_softcap": 3.0}}, "final_logit_softcap is 3"),
        ([attention()], {"prediction_blocks": ["b0"]}, "prediction_heads is 2"),
        ([block(post_mixer_normalization=NORM)], {}, "post_mixer_normalization"),
    ],
)
def test_without_an_exact_type_the_native_format_is_written_and_the_cause_named(blocks, changes, cause, tmp_path):
    expected = save(tmp_path / "source", *blocks, **changes)
    report = blockport.convert(tmp_path / "source", tmp_path / "out", to="hf")
    assert config_of(tmp_path / "out")["model_type"] == "blockport"
    assert any(cause in warning for warning in report.warnings), report.warnings
    assert_loads_as(tmp_path / "out", expected)


@pytest.mark.parametrize("source", [each for each in fixtures("fast_llm") if "/v04" in each.name], ids=str)
def test_fast_llm_models_give_their_recorded_logits_in_transformers(source, tmp_path):
    blockport.convert(source.checkpoint, tmp_path / "out", to="hf")
    recorded = load_file(source.expected)
    assert_close(logits_of(pretrained(tmp_path / "out"), recorded["input_ids"]), recorded["logits"])


def test_a_named_type_is_exact_or_refused(saved, tmp_path):
    with pytest.raises(blockport.UnsupportedTargetError, match=r"window_size is 5, where llama has none.*hf:mistral"):
        blockport.convert(saved("mistral").folder, tmp_path / "out", to="hf:llama")
    with pytest.raises(blockport.UnsupportedTargetError, match=r"bias\.enabled is true, where mistral has false"):
        blockport.convert(saved("llama/biases-tied-gelu").folder, tmp_path / "out", to="hf:mistral")
    with pytest.raises(blockport.UnsupportedTargetError, match="dt_norm"):
        blockport.convert(saved("falcon_mamba").folder, tmp_path / "out", to="hf:mamba")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("model_type", ["mistral", "qwen2", "granitemoehybrid"])
def test_a_llama_as_another_type(model_type, tmp_path):
    expected = save(tmp_path / "source", attention())
    blockport.convert(tmp_path / "source", tmp_path / "out", to=f"hf:{model_type}")
    assert_close(logits_of(pretrained(tmp_path / "out")), expected)


def test_inspect_shows_the_types_that_fit(saved):
    targets = blockport.inspect(saved("mistral").folder).targets
    assert targets["hf"].model_type == "mistral"
    assert targets["hf:qwen2"].fits
    assert "window_size" in targets["hf:llama"].obstacles[0]


@pytest.mark.parametrize(("scale", "rounds"), [(0.3, True), (0.5, False)])
def test_a_fold_that_rounds_in_the_stored_type_says_so(scale, rounds, tmp_path):
    head = {"normalization": NORM, "logits_scale_factor": scale}
    expected = save(tmp_path / "source", attention(), dtype=torch.bfloat16, head=head)
    report = blockport.convert(tmp_path / "source", tmp_path / "out", to="hf")
    assert any("rounds in bfloat16" in warning for warning in report.warnings) == rounds
    assert config_of(tmp_path / "out")["dtype"] == config_of(tmp_path / "out")["torch_dtype"] == "bfloat16"
    assert_close(logits_of(pretrained(tmp_path / "out")), expected)


def test_shards_and_a_cast(saved, tmp_path):
    blockport.convert(saved("llama").folder, tmp_path / "out", to="hf", max_shard_size="50KB", dtype="float16")
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 2
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same_bits(
        model.state_dict(), {name: each.half() for name, each in weights_of(saved("llama").folder).items()}
    )


@pytest.mark.parametrize(
    ("name", "via"),
    [
        *(("llama", via) for via in ("blockport", "fast-llm", "fast-llm-0.3", "fast-llm-0.2-split", "hf:mistral")),
        *((name, "fast-llm") for name in ("gpt2", "qwen3", "mixtral", "starcoder2")),
        ("mamba/plain", "fast-llm-0.3"),
    ],
)
def test_what_the_model_does_not_use_survives_other_formats(name, via, saved, tmp_path):
    extra = {
        "bos_token_id": 7,
        "eos_token_id": [8, 9],
        "pad_token_id": 3,
        "my.key": {"a": [1, None]},
        "use_cache": False,
    }
    source = write_tokenizer(edited(saved(name).folder, tmp_path / "source", **extra))
    blockport.convert(source, tmp_path / "between", to=via)
    report = blockport.convert(tmp_path / "between", tmp_path / "back", to=f"hf:{name.partition('/')[0]}")
    assert not report.warnings
    before, after = config_of(source), config_of(tmp_path / "back")
    kept = (*extra, "max_position_embeddings", "n_positions", "initializer_range")
    assert [after.get(key) for key in kept] == [before.get(key) for key in kept]
    for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        assert (tmp_path / "back" / file).read_bytes() == (source / file).read_bytes()
    assert_same_bits(weights_of(tmp_path / "back"), weights_of(source))


def test_fast_llm_settings_survive_a_hugging_face_folder(tmp_path):
    blockport.convert(EXAMPLE, tmp_path / "hf", to="hf:apriel_hybrid_ssm")
    assert read_checkpoint(tmp_path / "hf").carried["fast_llm"] == read_checkpoint(EXAMPLE).carried["fast_llm"]


def test_the_report_follows_each_key(saved, tmp_path):
    report = blockport.convert(saved("mistral").folder, tmp_path / "out", to="fast-llm")
    changes = {change.source: change for change in report.config_changes}
    assert changes["sliding_window"].target == "decoder.block.mixer.window_size"
    assert changes["rope_parameters.rope_theta"].target == "decoder.block.mixer.rotary.theta"
    assert "carried" in changes["max_position_embeddings"].reason


def test_an_export_without_tokenizer_or_context_length_warns(tmp_path):
    save(tmp_path / "source", attention())
    warnings = " ".join(blockport.convert(tmp_path / "source", tmp_path / "bare", to="hf").warnings)
    assert "--tokenizer" in warnings
    assert "--context-length" in warnings
    assert config_of(tmp_path / "bare")["eos_token_id"] is None

    tokenizer = write_tokenizer(tmp_path / "tokenizer")
    blockport.convert(tmp_path / "source", tmp_path / "fast", to="fast-llm", tokenizer=tokenizer, context_length=777)
    assert not blockport.convert(tmp_path / "fast", tmp_path / "whole", to="hf").warnings
    config = config_of(tmp_path / "whole")
    assert (config["max_position_embeddings"], config["bos_token_id"], config["eos_token_id"]) == (777, 1, 96)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "whole")("w5 w9")["input_ids"] == [5, 9]


def test_a_tokenizer_must_fit_the_vocabulary(saved, tmp_path):
    source = saved("llama").folder
    with pytest.raises(blockport.UsageError, match="at most 97 tokens, as the model has, found 98"):
        blockport.convert(source, tmp_path / "out", to="hf", tokenizer=write_tokenizer(tmp_path / "large", 98))
    with pytest.raises(blockport.UsageError, match="expected a tokenizer"):
        blockport.convert(source, tmp_path / "out", to="hf", tokenizer=source)
    report = blockport.convert(source, tmp_path / "out", to="hf", tokenizer=write_tokenizer(tmp_path / "small", 40))
    assert any("40 tokens" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("tokenizer.model", b"".join(b"\x0a\x05\x0a\x03%03d" % index for index in range(120)) + b"\x12\x00"),
        ("vocab.txt", b"\n".join(b"%d" % index for index in range(120))),
        ("vocab.json", json.dumps({"a": 0, "b": 119}).encode()),
    ],
    ids=["sentencepiece", "lines", "json"],
)
def test_other_vocabulary_files_are_counted(file, content, saved, tmp_path):
    (tmp_path / file).write_bytes(content)
    with pytest.raises(blockport.UsageError, match="found 120"):
        blockport.convert(saved("llama").folder, tmp_path / "out", to="hf", tokenizer=tmp_path)


def test_a_learned_position_table_fixes_the_context_length(saved, tmp_path):
    with pytest.raises(blockport.UsageError, match="33, so it cannot be 64"):
        blockport.convert(saved("gpt2").folder, tmp_path / "out", to="hf", context_length=64)


def test_a_tied_head_is_copied_for_a_type_that_cannot_tie(tmp_path):
    blocks = block({**SSD, "d_inner": 40}, None), block({**ATTENTION, **NO_ROTARY}, None)
    expected = save(tmp_path / "source", *blocks, tied_embedding_weight=True)
    report = blockport.convert(tmp_path / "source", tmp_path / "out", to="hf", verify=True)
    assert config_of(tmp_path / "out")["model_type"] == "nemotron_h"
    assert any("cannot tie" in warning for warning in report.warnings)
    assert_close(logits_of(pretrained(tmp_path / "out")), expected)


@pytest.mark.parametrize("head_is_stored", [True, False])
def test_a_nemotron_that_says_it_is_tied_converts(head_is_stored, saved, tmp_path):
    def tie(tensors):
        del tensors["lm_head.weight"]
        (words,) = (tensor for name, tensor in tensors.items() if ".embedding" in name)
        return {**tensors, "lm_head.weight": words.clone()} if head_is_stored else tensors

    source = edited(saved("nemotron_h").folder, tmp_path / "source", tensors=tie, tie_word_embeddings=True)
    assert blockport.convert(source, tmp_path / "out", to="hf", verify=True).verified
    assert_loads_as(source, logits_of(pretrained(tmp_path / "out")))


@pytest.mark.parametrize(
    ("model_type", "blocks"),
    [
        ("bamba", [block(SSD)]),
        ("granitemoehybrid", [block(SSD)]),
        ("nemotron_h", [block(SSD, None)]),
        ("nemotron_h", [block(None, {"intermediate_size": 40}), block({**ATTENTION, **NO_ROTARY}, None)]),
    ],
)
def test_a_layout_that_transformers_cannot_cache_runs_and_generates(model_type, blocks, tmp_path):
    expected = save(tmp_path / "source", *blocks)
    report = blockport.convert(tmp_path / "source", tmp_path / "out", to=f"hf:{model_type}")
    assert any("use_cache=False" in warning for warning in report.warnings)
    model = pretrained(tmp_path / "out")
    assert_close(logits_of(model), expected)
    tokens = model.generate(torch.tensor([[5, 9]]), max_new_tokens=3, do_sample=False)[:, 2:].tolist()
    assert tokens == blockport.load(tmp_path / "source").generate([[5, 9]], max_new_tokens=3)


@pytest.mark.parametrize(
    ("only", "setting"),
    [(block({**SSD, "max_step_size": 0.01}, None), "time_step_limit"), (attention(window_size=1), "a window of one")],
)
def test_a_setting_that_cached_generation_ignores_is_warned_of(only, setting, tmp_path):
    save(tmp_path / "source", only)
    report = blockport.convert(tmp_path / "source", tmp_path / "out", to="hf")
    assert any(f"ignores {setting}" in warning for warning in report.warnings)


def test_an_unused_infinity_stays_a_number(tmp_path):
    save(tmp_path / "native", attention())
    blockport.convert(tmp_path / "native", tmp_path / "granite", to="hf:granitemoehybrid")
    source = edited(tmp_path / "granite", tmp_path / "source", time_step_limit=[0.0, float("inf")])
    blockport.convert(source, tmp_path / "between", to="blockport")
    blockport.convert(tmp_path / "between", tmp_path / "out", to="hf")
    json.loads((tmp_path / "out" / "config.json").read_text(), parse_constant=pytest.fail)
    assert tuple(pretrained(tmp_path / "out").config.time_step_limit) == (0.0, float("inf"))


@pytest.mark.parametrize(
    ("width", "dtype", "runs"), [(20, "float32", True), (20, "bfloat16", False), (22, "float32", False)]
)
def test_a_warning_comes_exactly_when_transformers_default_cannot_run_the_experts(width, dtype, runs, tmp_path):
    build("mixtral", intermediate_size=width).save_pretrained(tmp_path / "source")
    report = blockport.convert(tmp_path / "source", tmp_path / "out", to="hf", dtype=dtype)
    assert ('experts_implementation="eager"' not in " ".join(report.warnings)) == runs
    load = transformers.AutoModelForCausalLM.from_pretrained
    with nullcontext() if runs else pytest.raises(RuntimeError, match="multiple of 16 bytes"):
        logits_of(load(tmp_path / "out"))
    assert logits_of(load(tmp_path / "out", experts_implementation="eager")).isfinite().all()
