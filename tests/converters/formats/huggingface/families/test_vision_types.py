"""llava, mistral3 and apriel2, against Fast-LLM's recorded logits and against transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import blockport
from blockport.errors import BlockportError, UnsupportedTargetError
from support.editing import assert_recorded, assert_same_bits, copy, perturbed, stored
from support.vision import save_theirs, vision_config, vision_fixtures, vision_inputs

EXPORTS = vision_fixtures("llava", "apriel2")
[LLAVA] = [each for each in EXPORTS if each.folder.name == "hf-llava"]
NORMALIZATION = {"scale": 256.0, "mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6]}


def document(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def change(folder, path, value, name="config.json"):
    section = whole = document(folder, name)
    *parents, last = path.split(".")
    for parent in parents:
        section = section[parent]
    section[last] = value
    (folder / name).write_text(json.dumps(whole))


def without_metadata(source, folder):
    folder.mkdir()
    (folder / "config.json").write_bytes((source / "config.json").read_bytes())
    save_file(stored(source), folder / "model.safetensors")
    return folder


def run_theirs(folder, inputs):
    model, loading = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    return model.requires_grad_(False)(**inputs).logits


def pixtral_like(**encoder):
    config = vision_config(
        hidden_size=16,
        embeddings={"patch_height": 2, "patch_width": 2, "normalization": {"type": "rms_norm"}},
        adapter={"intermediate_size": 16},
        **encoder,
    )
    config["vision_encoder"]["blocks"]["image"]["mixer"]["head_groups"] = 2
    return config | {"add_linear_biases": False}


@pytest.mark.parametrize("fixture", EXPORTS, ids=str)
def test_an_export_of_fast_llm_keeps_its_logits_and_bits(fixture, tmp_path):
    kind = fixture.about["format"]
    assert_recorded(fixture.checkpoint, fixture.expected)
    blockport.convert(fixture.checkpoint, tmp_path / "trainer", to="fast-llm")
    blockport.convert(tmp_path / "trainer", tmp_path / "back", to=f"hf:{kind}")
    assert_recorded(tmp_path / "back", fixture.expected)
    assert_same_bits(stored(tmp_path / "back"), stored(fixture.checkpoint))
    assert_recorded(without_metadata(fixture.checkpoint, tmp_path / "plain"), fixture.expected)


@pytest.mark.parametrize("fixture", vision_fixtures("fast_llm", "distributed", "llava", "apriel2"), ids=str)
def test_every_vision_type_that_fits_keeps_the_logits(fixture, tmp_path):
    fits = blockport.inspect(fixture.checkpoint).targets
    assert "--text-only" in fits["hf:llama"].obstacles[0]
    for target in (name for name, fit in fits.items() if fit.fits and name.startswith("hf")):
        blockport.convert(fixture.checkpoint, output := tmp_path / target, to=target)
        assert_recorded(output, fixture.expected)
        if target == "hf:llava":
            inputs = load_file(fixture.folder / "expected.safetensors")
            expected = inputs.pop("logits")
            assert_close(run_theirs(output, inputs), expected.reshape(-1, *expected.shape[-2:]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "text", "options"),
    [
        ("llava", "qwen2", {"multimodal_projector_bias": False, "tie_word_embeddings": True}),
        ("llava", "qwen3", {"save_original_format": False}),
        ("mistral3", "mistral", {"spatial_merge_size": 3, "tie_word_embeddings": False}),
    ],
)
def test_what_transformers_saved_goes_in_and_out(kind, text, options, tmp_path):
    tower = {"model_type": "pixtral", "patch_size": 2, "image_size": 48, "rope_theta": 70.0}
    whole = {"vision_feature_layer": -1, **({"vision_feature_select_strategy": "full"} if kind == "llava" else {})}
    theirs = save_theirs(source := tmp_path / "theirs", kind, {"model_type": text}, tower, **whole, **options)
    ours = blockport.load(source).requires_grad_(False)
    inputs = vision_inputs(ours.config)
    assert_close(ours(**inputs), expected := theirs(**inputs).logits, atol=1e-4, rtol=0)
    blockport.convert(source, tmp_path / "native", to="blockport")
    blockport.convert(tmp_path / "native", tmp_path / "back", to="hf")
    written = document(tmp_path / "back")
    assert (written["model_type"], written["text_config"]["model_type"]) == (kind, text)
    assert written["vision_config"]["image_size"] == 48
    assert document(tmp_path / "back", "preprocessor_config.json")["size"] == {"longest_edge": 48}
    assert_close(run_theirs(tmp_path / "back", inputs), expected)


def test_scales_are_folded_for_llava_and_what_it_lacks_is_named(tmp_path):
    config = pixtral_like()
    config["embeddings"]["embedding_scale"] = 3.0
    ours = blockport.load(perturbed(config, tmp_path / "scaled")).requires_grad_(False)
    blockport.convert(tmp_path / "scaled", tmp_path / "llava", to="hf:llava")
    inputs = vision_inputs(ours.config)
    assert_close(run_theirs(tmp_path / "llava", inputs), ours(**inputs), atol=1e-4, rtol=0)

    config["vision_encoder"]["blocks"]["image"]["mixer"]["causal"] = True
    for changed, words in ((config, "image.mixer.causal is true"), (pixtral_like(image_token_index=48), "vocabulary")):
        with pytest.raises(UnsupportedTargetError, match=words):
            blockport.convert(perturbed(changed, tmp_path / words), tmp_path / "out", to="hf:llava")


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("vision_feature_layer", -2),
        ("vision_feature_select_strategy", "default"),
        ("vision_config.model_type", "siglip_vision_model"),
        ("vision_config.num_channels", 1),
        ("vision_config.head_dim", 4),
        ("vision_config.hidden_act", "quick_gelu"),
        ("vision_config.rope_parameters", {"rope_type": "yarn"}),
    ],
)
def test_an_encoder_that_would_differ_is_refused_by_its_key(path, value, tmp_path):
    change(folder := without_metadata(LLAVA.checkpoint, tmp_path / "changed"), path, value)
    with pytest.raises(BlockportError, match=rf"json: {path}.*--text-only"):
        blockport.inspect(folder)


def test_llava_hybrid_ssm_is_an_apriel_hybrid_with_llavas_encoder(tmp_path):
    config = pixtral_like()
    biased = {"bias": {"enabled": True}}
    mixer = {"type": "mamba_2", "d_inner": 16, "d_xb": 8, "state_size": 4, "dt_layer": biased}
    config["blocks"]["ssm"] = config["blocks"]["text"] | {"mixer": mixer | {"convolution_layer": biased}}
    source = perturbed(config | {"block_pattern": ["text", "ssm"]}, tmp_path / "source")
    blockport.convert(source, tmp_path / "text", to="hf:apriel_hybrid_ssm", text_only=True)
    blockport.convert(perturbed(pixtral_like(), tmp_path / "other"), folder := tmp_path / "whole", to="hf:llava")
    tensors = {name: each for name, each in stored(folder).items() if not name.startswith("language_model.")}
    tensors |= {f"language_model.{name}": each for name, each in stored(tmp_path / "text").items()}
    save_file(tensors, folder / "model.safetensors")
    change(folder, "text_config", document(tmp_path / "text") | {"model_type": "llama"})
    change(folder, "model_type", "llava_hybrid_ssm")

    expected = blockport.load(source)
    expected.vision_encoder = blockport.load(tmp_path / "other").vision_encoder
    inputs = vision_inputs(expected.config)
    assert_close(blockport.load(folder)(**inputs), expected(**inputs))


def test_the_normalisation_moves_between_config_and_processor(tmp_path):
    source = perturbed(pixtral_like(normalization=NORMALIZATION), tmp_path / "source")
    blockport.convert(source, llava := tmp_path / "llava", to="hf:llava")
    written = document(llava, "preprocessor_config.json")
    assert [1 / written["rescale_factor"], written["image_mean"], written["image_std"]] == [*NORMALIZATION.values()]

    # transformers 5 nests the image settings in the processor's file, and prefers those.
    nested = {"image_processor": written | {"image_mean": 0.5, "do_rescale": False}, "patch_size": 2}
    (llava / "processor_config.json").write_text(json.dumps(nested))
    blockport.convert(llava, native := tmp_path / "native", to="blockport")
    assert document(native)["vision_encoder"]["normalization"] == NORMALIZATION | {"scale": 1, "mean": [0.5] * 3}
    assert document(native, "processor_config.json") == nested

    change(native, "vision_encoder.normalization", NORMALIZATION)
    report = blockport.convert(native, tmp_path / "again", to="hf:llava")
    assert any("got the config's values" in warning for warning in report.warnings)
    assert blockport.load(tmp_path / "again").config.vision_encoder.normalization.model_dump() == NORMALIZATION

    change(broken := copy(llava, tmp_path / "broken"), "image_processor.image_std", [1, 0], "processor_config.json")
    with pytest.raises(BlockportError, match=r"processor_config\.json: expected 3 numbers"):
        blockport.inspect(broken)


def test_an_adapter_of_both_stacks_is_merged(tmp_path):
    peft = pytest.importorskip("peft")
    model = transformers.AutoModelForImageTextToText.from_pretrained(LLAVA.checkpoint)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "linear_2"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    ours = blockport.load(LLAVA.checkpoint, adapter=tmp_path / "adapter")
    inputs = vision_inputs(ours.config)
    assert_close(ours(**inputs), model(**inputs).logits, atol=1e-4, rtol=0)


def test_a_tokenizer_names_the_image_token_and_brings_its_own_processor(tmp_path):
    (tokenizer := tmp_path / "tokenizer").mkdir()
    (tokenizer / "vocab.json").write_text(json.dumps({"[IMG_END]": 46, "<image>": 47}))
    source = perturbed(pixtral_like(), tmp_path / "source")
    blockport.convert(source, tmp_path / "made", to="hf", tokenizer=tokenizer)
    made = document(tmp_path / "made", "processor_config.json")
    assert [made[f"image_{name}"] for name in ("token", "break_token", "end_token")] == ["<image>", "", "[IMG_END]"]

    (tokenizer / "processor_config.json").write_text(json.dumps(own := made | {"image_end_token": ""}))
    blockport.convert(source, tmp_path / "given", to="hf", tokenizer=tokenizer)
    assert document(tmp_path / "given", "processor_config.json") == own


@pytest.mark.parametrize("target", ["blockport", "fast-llm", "hf:llava"])
def test_a_processor_that_does_not_fit_the_model_is_named(target, tmp_path):
    (tokenizer := tmp_path / "tokenizer").mkdir()
    (tokenizer / "vocab.json").write_text(json.dumps({"[IMG]": 46, "<image>": 47}))
    source = perturbed(pixtral_like(normalization=NORMALIZATION), tmp_path / "source")
    blockport.convert(source, fitting := tmp_path / "fitting", to="hf:llava", tokenizer=tokenizer)

    def warnings(tokenizer):
        return " ".join(
            blockport.convert(source, tmp_path / "out", to=target, tokenizer=tokenizer, dry_run=True).warnings
        )

    assert "does not fit" not in warnings(fitting)
    for number, (name, key, value, words) in enumerate(
        [
            ("preprocessor_config.json", "image_mean", 0.5, "normalises images otherwise"),
            ("preprocessor_config.json", "patch_size.width", 4, "has a patch_size"),
            ("processor_config.json", "patch_size", 14, "has a patch_size of 14"),
            ("processor_config.json", "spatial_merge_size", 2, "spatial_merge_size of 2"),
            ("processor_config.json", "image_token", "[IMG]", "is not token 47"),
        ]
    ):
        change(changed := copy(fitting, tmp_path / str(number)), key, value, name)
        assert warnings(changed).count(words) == 1


def test_an_export_has_positions_for_the_largest_image_of_its_processor(tmp_path):
    source = perturbed(pixtral_like(), tmp_path / "source")
    (source / "preprocessor_config.json").write_text(json.dumps({"size": {"longest_edge": 1539}}))
    blockport.convert(source, tmp_path / "llava", to="hf:llava")
    assert document(tmp_path / "llava")["vision_config"]["image_size"] == 1540


def test_a_processor_that_contradicts_the_metadata_of_training_is_named(tmp_path):
    folder = copy(LLAVA.checkpoint, tmp_path / "export")
    for settings, warns in (({}, False), ({"image_mean": 0.5}, True)):
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
        assert any("that training did" in each for each in blockport.inspect(folder).warnings) == warns


@pytest.mark.parametrize("text_only", [False, True])
def test_a_trainers_state_dict_is_read_with_its_encoder(text_only, tmp_path):
    in_memory = transformers.AutoModelForImageTextToText.from_pretrained(LLAVA.checkpoint).state_dict()
    (tmp_path / "config.json").write_text(json.dumps(document(LLAVA.checkpoint)))
    for state in (in_memory, {"model": in_memory, "step": 3}, {"model": stored(LLAVA.checkpoint), "step": 3}):
        torch.save(state, tmp_path / "state.pt")
        assert not blockport.diff(tmp_path, LLAVA.checkpoint, text_only=text_only).differs
