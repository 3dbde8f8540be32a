"""Fast-LLM's `multimodal` checkpoints and configs, against the logits that Fast-LLM computed with images."""

import pytest

import blockport
from blockport.errors import AmbiguousCheckpointError, ConfigError, UnsupportedTargetError
from support.checkpoints import ROOT
from support.editing import (
    assert_recorded,
    assert_same_bits,
    base_model,
    copy,
    edit_config,
    edit_metadata,
    edit_tensors,
    metadata,
    perturbed,
    stored,
)
from support.vision import VisionFixture, vision_config, vision_fixtures

OLD = VisionFixture(str(ROOT / "tests" / "fixtures-vision" / "late-0.3" / "first-rotary"))
NAMED = vision_fixtures("fast_llm")[-1]


@pytest.mark.parametrize("fixture", vision_fixtures("fast_llm", "distributed"), ids=str)
def test_it_gives_the_recorded_logits_as_loaded_and_through_the_native_format(fixture, tmp_path):
    assert_recorded(fixture.checkpoint, fixture.expected)
    blockport.convert(fixture.checkpoint, tmp_path / "native", to="blockport")
    blockport.convert(tmp_path / "native", tmp_path / "again", to="fast-llm")
    assert_recorded(tmp_path / "again", fixture.expected)
    assert metadata(tmp_path / "again")["model"] == "multimodal"
    before, after = base_model(fixture.checkpoint), base_model(tmp_path / "again")
    assert after["image_token_index"] == before["image_token_index"]
    assert after["vision_encoder"]["normalization"].items() >= before["vision_encoder"]["normalization"].items()
    if fixture.about["format"] == "fast_llm":
        assert_same_bits(stored(tmp_path / "again"), stored(fixture.checkpoint))


def test_the_first_two_dimensional_rotary_needs_a_date_and_fits_only_the_native_format(tmp_path):
    with pytest.raises(AmbiguousCheckpointError, match=r"same frequencies.*2025-12-04"):
        blockport.load(OLD.checkpoint)
    blockport.convert(OLD.checkpoint, tmp_path / "native", to="blockport", code_date="2025-12-01")
    assert_recorded(tmp_path / "native", OLD.expected)
    with pytest.raises(UnsupportedTargetError, match="shared_frequencies"):
        blockport.convert(tmp_path / "native", tmp_path / "new", to="fast-llm")
    assert blockport.inspect(OLD.checkpoint, code_date="2025-12-04").targets["fast-llm"].fits


def test_a_patch_convolution_dates_the_checkpoint_and_is_read_as_a_linear_layer(tmp_path):
    source = copy(OLD.checkpoint, tmp_path / "source")
    with edit_config(source) as config:
        vision = config["vision_encoder"]
        patches = vision["patch_convolution"] = vision.pop("embeddings")
        patches["convolution"] = patches.pop("patch_embeddings")
        del vision["encoder"]["blocks"]["x"]["mixer"]["cross_document_attention"]
    with edit_tensors(source) as tensors:
        for name in [name for name in tensors if name.startswith("vision_encoder.embeddings.")]:
            old = name.replace(".embeddings.", ".patch_convolution.").replace("patch_embeddings", "convolution")
            tensor = tensors.pop(name)
            tensors[old] = tensor.unflatten(1, (3, patches["patch_height"], -1)) if tensor.dim() == 2 else tensor
    assert_recorded(source, OLD.expected)
    assert any("attend to the other images" in text for text in blockport.inspect(source).warnings)


def test_a_training_checkpoint_keeps_the_encoders_moments(tmp_path):
    source = copy(NAMED.checkpoint, tmp_path / "source")
    with edit_tensors(source) as tensors:
        for name, tensor in list(tensors.items()):
            tensors |= {
                name.replace("/weights", "/exp_avgs"): -tensor,
                name.replace("/weights", "/exp_avgs_sq"): tensor**2,
            }
    with edit_metadata(source) as document:
        document["shards"] += ["exp_avgs", "exp_avgs_sq"]
        document["metadata"] |= {"completed_steps": 3, "optimizer": {"current_step": 3}}
    blockport.convert(source, tmp_path / "resume", to="fast-llm-resume")
    blockport.convert(tmp_path / "resume", tmp_path / "again", to="fast-llm", keep_optimizer=True)
    assert_same_bits(stored(tmp_path / "again"), stored(source))


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        ({"merger": {}}, "vision_encoder sets merger"),
        ({"adapter": {"activation": "gelu_exact"}}, "adapter has activation `gelu_exact`"),
        ({"blocks": {"half": {"mlp": {}}}}, "block `half` lacks a mixer or an MLP"),
        ({"blocks": {"one": {"mixer": {"type": "attention"}, "mlp": {}, "share_weights": True}}}, "share_weights"),
    ],
)
def test_an_encoder_that_fast_llm_lacks_is_refused(tmp_path, encoder, message):
    with pytest.raises(UnsupportedTargetError, match=message):
        blockport.convert(perturbed(vision_config(**encoder), tmp_path / "native"), tmp_path / "out", to="fast-llm")


def test_a_config_migrates_to_0_4_and_to_the_native_format_and_back():
    old = {"type": "multimodal", "base_model": base_model(OLD.checkpoint)}
    new = blockport.migrate_config(old, to="fast-llm")
    assert new.config["type"] == "multimodal"
    assert "triton" not in new.text
    assert "cross_document_attention" not in new.text
    assert blockport.migrate_config(new.config, to="fast-llm").changes == []
    native = blockport.migrate_config(old, to="blockport").config
    assert native["vision_encoder"]["block_pattern"] == ["y", "x"]
    back = blockport.migrate_config(native, to="fast-llm").config
    assert back["base_model"]["vision_encoder"] == new.config["base_model"]["vision_encoder"]
    with pytest.raises(ConfigError, match=r"keys of late 0\.3 or 0\.4"):
        blockport.migrate_config({"type": "multimodal", "base_model": {"transformer": {}}}, to="fast-llm")


def test_a_config_that_freezes_a_pretrained_encoder_still_freezes_all_of_it():
    stated = {"encoder": {"lr_scale": 0.0}, "patch_convolution": {"lr_scale": 0.0}}
    config = {
        "pretrained": {"path": str(NAMED.checkpoint), "format": "fast_llm"},
        "model": {"type": "multimodal", "base_model": {"vision_encoder": stated}},
    }
    migrated = {"encoder": {"lr_scale": 0.0}, "embeddings": {"lr_scale": 0.0}}
    expected = {"type": "multimodal", "base_model": {"vision_encoder": migrated}}
    assert blockport.migrate_config(config, to="fast-llm", gpus=1).config["model"] == expected
