"""Fresh checkpoints, saved models, and random stacks of blocks in every format."""

import json
import random

import pytest
import torch
import yaml

import blockport
from support.checkpoints import EXAMPLE, ROOT
from support.editing import assert_same_bits, assert_same_logits, base_model, perturbed, stored
from support.random_configs import random_config

HYBRID = ROOT / "examples" / "hybrid.yaml"
SMALL = {
    "hidden_size": 16,
    "embeddings": {"vocab_size": 48},
    "blocks": {
        "ssm": {"mixer": {"type": "mamba_2", "state_size": 4}},
        "global": {"share_weights": True, "mixer": {"type": "attention", "heads": 2}, "mlp": {}},
    },
    "block_pattern": ["ssm", "global"],
    "num_blocks": 4,
}


def test_the_example_config_initialises_runs_and_stores_its_shared_block_once(tmp_path):
    blockport.init(HYBRID, tmp_path / "fresh", seed=1)
    names = json.loads((tmp_path / "fresh" / "model.safetensors.index.json").read_text())["weight_map"]
    assert sorted({int(name.split(".")[1]) for name in names if name.startswith("decoder")}) == [
        0,
        1,
        2,
        3,
        4,
        5,
        6,
        8,
        9,
        10,
    ]
    model = blockport.load(tmp_path / "fresh")
    assert model.decoder[3] is model.decoder[7] is model.decoder[11]
    assert not model.training
    logits = model(torch.arange(10)[None])
    assert logits.shape == (1, 10, 32000)
    assert logits.isfinite().all()


def test_the_seed_alone_decides_the_bytes(tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(SMALL))
    blockport.init(SMALL, tmp_path / "a", seed=1)
    blockport.init(tmp_path / "config.yaml", tmp_path / "b", seed=1, max_shard_size=1000)
    blockport.init(tmp_path / "a" / "config.json", tmp_path / "c", seed=2)
    a, c = stored(tmp_path / "a"), stored(tmp_path / "c")
    assert_same_bits(a, stored(tmp_path / "b"))
    assert not torch.equal(a["decoder.1.mixer.key.weight"], c["decoder.1.mixer.key.weight"])
    assert not torch.equal(a["decoder.1.mixer.key.weight"], a["decoder.1.mixer.value.weight"])
    assert torch.allclose(a["decoder.0.mixer.A_log"].exp(), torch.arange(1.0, 5).expand(32, 4))


def test_a_stored_config_is_versioned_and_spells_everything_out(tmp_path):
    blockport.init(SMALL, tmp_path / "fresh")
    path = tmp_path / "fresh" / "config.json"
    config = json.loads(path.read_text())
    assert (config["model_type"], config["format_version"]) == ("blockport", 1)
    mixer = config["blocks"]["ssm"]["mixer"]
    assert (mixer["d_inner"], mixer["convolution_layer"]["activation"], mixer["dt_layer"]["bias"]["enabled"]) == (
        32,
        "silu",
        True,
    )
    path.write_text(json.dumps({**config, "format_version": 2}))
    with pytest.raises(blockport.ConfigError, match="newer blockport"):
        blockport.inspect(tmp_path / "fresh")


def test_a_format_without_sharing_unrolls_the_block_and_says_so(tmp_path):
    source = perturbed(SMALL, tmp_path / "source")
    report = blockport.convert(source, tmp_path / "out", to="fast-llm")
    tensors = stored(tmp_path / "out")
    assert torch.equal(tensors["decoder.1.mixer.query.weight/weights"], tensors["decoder.3.mixer.query.weight/weights"])
    assert any("`global` was unrolled into 2" in warning for warning in report.warnings)
    assert any("`ssm` has no MLP" in note for note in report.notes)
    assert_same_logits(source, tmp_path / "out")


def test_one_fused_bias_is_filled_with_zeros(tmp_path):
    mixer = {"type": "attention", "heads": 2, "value_layer": {"bias": {"enabled": True, "lr_scale": 0.5}}}
    config = {**SMALL, "add_linear_biases": False, "blocks": {"a": {"mixer": mixer, "mlp": {}}}, "block_pattern": ["a"]}
    source = perturbed(config, tmp_path / "source")
    report = blockport.convert(source, tmp_path / "out", to="fast-llm")
    expected = torch.cat([torch.zeros(16), stored(source)["decoder.0.mixer.value.bias"]])
    assert torch.equal(stored(tmp_path / "out")["decoder.0.mixer.key_value.bias/weights"], expected)
    assert base_model(tmp_path / "out")["decoder"]["blocks"]["a"]["mixer"]["key_layer"]["bias"]["enabled"]
    assert any("value_layer" in warning for warning in report.warnings)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_models_reload_bit_for_bit_and_keep_their_logits_in_every_target_that_fits(seed, tmp_path):
    rng = random.Random(seed)
    source = perturbed(
        random_config(rng), tmp_path / "source", seed, dtype := rng.choice([torch.float32, torch.bfloat16])
    )
    model = blockport.load(source, dtype=dtype)
    assert_same_bits(model.state_dict(), stored(source))
    blockport.save(model, tmp_path / "again", max_shard_size=rng.choice([500, 10**6]))
    assert_same_bits(stored(tmp_path / "again"), stored(source))
    assert (tmp_path / "again" / "config.json").read_bytes() == (source / "config.json").read_bytes()

    for target, fit in blockport.inspect(source).targets.items():
        if fit.fits and target.startswith("fast-llm"):
            blockport.convert(source, tmp_path / target, to=target)
            assert_same_logits(source, tmp_path / target)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dtype": "bfloat16"}, "torch.dtype"), ({"device": "tpu9"}, "tpu9"), ({"backend": "magic"}, "magic")],
)
def test_load_refuses_bad_options(options, message):
    with pytest.raises(blockport.UsageError, match=message):
        blockport.load(EXAMPLE, **options)
