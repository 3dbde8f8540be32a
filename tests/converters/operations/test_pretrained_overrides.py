"""The overrides in a training config must reach every block of its pretrained model."""

import json

import pytest
import yaml

import blockport
from support.checkpoints import EXAMPLE, fixture
from support.editing import metadata

FROZEN = {"transformer": {"mlp_lr_scale": 0}}
KEY = "model.base_model.transformer.mlp_lr_scale"


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """Its layers are a Mamba, an attention and a Mamba."""
    folder = tmp_path_factory.mktemp("pretrained") / "hybrid"
    blockport.convert(EXAMPLE, folder, to="fast-llm")
    return folder


def migrate(base_model, section=None, **options):
    config = {"pretrained": section or {"path": "gone", "format": "distributed"}, "model": {"base_model": base_model}}
    return blockport.migrate_config(config, to="fast-llm", **options)


def merge(base, update):
    merged = {
        key: merge(base.get(key, {}), value) if isinstance(value, dict) else value for key, value in update.items()
    }
    return base | merged


def layers(report, folder):
    """Return each layer's block as Fast-LLM 0.4 builds it, which ignores `block` in a pattern."""
    decoder = merge(metadata(folder)["config"]["base_model"], report.config["model"]["base_model"])["decoder"]
    if decoder["type"] == "fixed":
        return [decoder["block"]] * decoder["num_blocks"]
    return [decoder["blocks"][name] for name in (decoder["pattern"] * decoder["num_blocks"])[: decoder["num_blocks"]]]


@pytest.mark.parametrize("base_model", [FROZEN, {"decoder": {"block": {"mlp": {"lr_scale": 0}}}}], ids=["0.2", "0.4"])
def test_frozen_mlps_stay_frozen_in_a_hybrid(hybrid, base_model):
    report = migrate(base_model, pretrained=hybrid, strict=True)
    assert report.config["pretrained"] == {"path": str(hybrid), "format": "fast_llm"}
    assert [block["mlp"]["lr_scale"] for block in layers(report, hybrid)] == [0, 0, 0]
    assert migrate(base_model, {"path": str(hybrid)}).config["model"] == report.config["model"]
    again = blockport.migrate_config(report.config, to="fast-llm", strict=True)
    assert (again.config, again.changes) == (report.config, [])


def test_an_old_checkpoint_gives_its_future_blocks_and_is_left_to_convert(hybrid):
    report = migrate(FROZEN, {"path": str(EXAMPLE)})
    assert [block["mlp"]["lr_scale"] for block in layers(report, hybrid)] == [0, 0, 0]
    assert list(report.obsolete_keys) == ["pretrained.path"]


def test_without_the_checkpoint_each_override_is_left_to_do():
    report = migrate(FROZEN | {"ssm": {"mamba_lr_scale": 0.5}, "embeddings_lr_scale": 0})
    assert report.obsolete_keys.keys() == {KEY, "model.base_model.ssm.mamba_lr_scale", "pretrained.path"}
    assert all("--pretrained" in advice for advice in report.obsolete_keys.values())
    assert migrate(FROZEN, {"path": "gone", "format": "llama"}).obsolete_keys == {}


def test_each_mixer_gets_only_its_own_overrides(hybrid):
    stated = {"transformer": {"attention_lr_scale": 0.1, "rotary": {"theta": 9.0}}, "ssm": {"mamba_lr_scale": 0.5}}
    report = migrate(stated, pretrained=hybrid)
    assert {
        name: block["mixer"] for name, block in report.config["model"]["base_model"]["decoder"]["blocks"].items()
    } == {
        "mamba_2": {"type": "mamba", "lr_scale": 0.5},
        "attention": {"type": "attention", "lr_scale": 0.1, "rotary": {"type": "default", "theta": 9.0}},
    }
    assert {change.source for change in report.changes if change.source and change.source.startswith("model")} == {
        f"model.base_model.{key}"
        for key in ("transformer.attention_lr_scale", "transformer.rotary.theta", "ssm.mamba_lr_scale")
    }


def test_layers_that_differ_get_whole_copies_of_their_block(hybrid):
    report = migrate({"transformer": {"per_layer_lr_scale": [1, 0, None, 2]}}, pretrained=hybrid, strict=True)
    first, second, third = layers(report, hybrid)
    assert [block["lr_scale"] for block in (first, second, third)] == [0, None, 2]
    assert first | {"lr_scale": 2} == third
    assert third["mixer"]["d_inner"] == 48


def test_a_fixed_decoder_is_copied_when_it_becomes_a_pattern(tmp_path):
    blockport.convert(fixture("legacy/moe_shared_experts").checkpoint, tmp_path / "moe", to="fast-llm")
    own = metadata(tmp_path / "moe")["config"]["base_model"]["decoder"]
    scales = [0] + [2] * (own["num_blocks"] - 1)
    report = migrate({"transformer": {"per_layer_lr_scale": [1, *scales]}}, pretrained=tmp_path / "moe")
    assert layers(report, tmp_path / "moe") == [own["block"] | {"lr_scale": scale} for scale in scales]
    # The old scale never reached the router.
    mlp = migrate(FROZEN, pretrained=tmp_path / "moe").config["model"]["base_model"]["decoder"]["block"]["mlp"]
    assert mlp == {"type": "moe", "layer_1": {"lr_scale": 0}, "layer_2": {"lr_scale": 0}}


def test_a_layer_that_becomes_a_mamba_gets_the_settings_that_it_had_in_0_2(hybrid, tmp_path):
    found = layers(migrate({"hybrid_block_layout": ["m2"]}, pretrained=hybrid, strict=True), hybrid)
    assert found[1] == found[0]

    blockport.convert(fixture("legacy/rope_interleaved").checkpoint, tmp_path / "plain", to="fast-llm")
    stated = {"hybrid_block_layout": ["m2"], "ssm": {"d_xb": 16}}
    mixer = layers(migrate(stated, pretrained=tmp_path / "plain", strict=True), tmp_path / "plain")[0]["mixer"]
    hidden_size = metadata(tmp_path / "plain")["config"]["base_model"]["hidden_size"]
    assert (mixer["d_xb"], mixer["d_inner"], mixer["add_linear_biases"]) == (16, 2 * hidden_size, False)


@pytest.mark.parametrize(
    "decoder",
    [
        {"blocks": {"mamba_2": {"mixer": {"lr_scale": 0}}}},
        {"blocks": {"m2": {"mixer": {"lr_scale": 0}}}},
        {"blocks": {"a": {"mixer": {"lr_scale": 0}}}, "pattern": ["a", "b"]},
    ],
)
def test_an_override_of_a_named_block_reaches_that_block_alone(hybrid, decoder):
    report = migrate({"decoder": {"type": "pattern", **decoder}}, pretrained=hybrid, strict=True)
    found = [(block["mixer"]["type"], block["mixer"].get("lr_scale")) for block in layers(report, hybrid)]
    assert found == [("mamba", 0), ("attention", None), ("mamba", 0)]


def test_a_block_that_the_checkpoint_lacks_is_left_to_do(hybrid):
    report = migrate({"decoder": {"type": "pattern", "blocks": {"ssm": {"lr_scale": 0}}}}, pretrained=hybrid)
    assert "mamba_2, attention" in report.obsolete_keys["model.base_model.decoder.blocks.ssm.lr_scale"]


def test_a_hugging_face_folder_gives_its_format_from_its_config_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2", "num_hidden_layers": 2}))
    report = migrate(FROZEN, pretrained=tmp_path, strict=True)
    assert report.config["pretrained"]["format"] == "qwen2"
    assert report.config["model"]["base_model"] == {"decoder": {"block": {"mlp": {"lr_scale": 0}}}}


def test_a_training_checkpoint_gives_the_number_of_gpus():
    folder = fixture("current/v04-distributed-tp2").checkpoint
    report = blockport.migrate_config({"batch": {"batch_size": 8}}, to="fast-llm", pretrained=folder)
    assert (report.gpus, report.config["pretrained"]["format"]) == (2, "distributed")
    assert yaml.safe_load(report.text)["data"]["micro_batch_size"] == 4 * 2048


def test_pretrained_must_be_a_checkpoint_for_a_training_config(hybrid, tmp_path):
    with pytest.raises(blockport.CheckpointError, match="no such path"):
        migrate(FROZEN, pretrained=tmp_path / "absent")
    with pytest.raises(blockport.UsageError, match="--pretrained applies only"):
        blockport.migrate_config(FROZEN, to="fast-llm", pretrained=hybrid)
