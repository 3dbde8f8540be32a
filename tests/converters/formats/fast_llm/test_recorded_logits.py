"""Every checkpoint that Fast-LLM wrote gives the logits that Fast-LLM computed: as loaded, and in each target."""

import pytest

import blockport
from support.checkpoints import fixtures
from support.editing import assert_recorded, assert_same_bits, stored

FAST_LLM = fixtures("fast_llm", "state_dict", "distributed")
TARGETS = ("blockport", "fast-llm", "fast-llm-0.3", "fast-llm-0.2-split")


def unable(fixture, inspection):
    """The targets that must refuse, judged from the architecture and not by the writers."""
    config = blockport.load(fixture.checkpoint).config
    blocks = config.blocks.values()
    mixers = {block.mixer for block in inspection.blocks.values()}
    attention = [block.mixer for block in blocks if block.mixer.type == "attention"]
    ssms = [block.mixer for block in blocks if block.mixer.type in ("mamba", "mamba_2", "discrete_mamba_2")]
    odd_heads = any(name != config.layout[-1] for name in config.prediction_blocks)
    crashes_old = (
        any(getattr(block.mlp, "shared_experts", 0) for block in blocks)
        or any(ssm.convolution_layer.activation == "gelu" for ssm in ssms)
        or any(ssm.type == "mamba" and ssm.d_inner % ssm.state_size for ssm in ssms)
    )
    only_0_4 = mixers & {"gdn", "kda", "stochastic"} or any(
        block.mlp.type == "hybrid_moe" or block.post_mlp_normalization for block in blocks
    )
    refusing = {
        "fast-llm": mixers & {"mamba", "discrete_mamba_2"} or odd_heads,
        "fast-llm-0.3": crashes_old or only_0_4 or odd_heads or len({each.window_size for each in attention}) > 1,
    }
    if fixture.name.startswith("legacy"):
        refusing["fast-llm-0.2-split"] = crashes_old or len(ssms) > 1 or "discrete_mamba_2" in mixers
    return refusing


@pytest.mark.parametrize("fixture", FAST_LLM, ids=str)
def test_recorded_logits_as_loaded_and_in_every_target_that_fits(fixture, tmp_path):
    assert_recorded(fixture.checkpoint, fixture.expected)
    inspection = blockport.inspect(fixture.checkpoint)
    assert not [each for each in inspection.warnings if "changed after the weights were saved" in each]
    for target, refuses in unable(fixture, inspection).items():
        assert inspection.targets[target].fits == (not refuses), inspection.targets[target]
    for target in TARGETS:
        if inspection.targets[target].fits:
            report = blockport.convert(fixture.checkpoint, tmp_path / target, to=target)
            assert report.checks["tensors"].status == "passed"
            assert_recorded(tmp_path / target, fixture.expected)
        else:
            with pytest.raises(blockport.UnsupportedTargetError, match="Formats that fit: blockport"):
                blockport.convert(fixture.checkpoint, tmp_path / target, to=target)
            assert not (tmp_path / target).exists()


@pytest.mark.parametrize("fixture", [each for each in FAST_LLM if (each.folder / "reference").is_dir()], ids=str)
def test_reassembled_tensors_equal_the_named_ones_bit_for_bit(fixture, tmp_path):
    blockport.convert(fixture.checkpoint, tmp_path / "ours", to="blockport")
    blockport.convert(fixture.folder / "reference", tmp_path / "theirs", to="blockport")
    assert_same_bits(stored(tmp_path / "ours"), stored(tmp_path / "theirs"))


@pytest.mark.parametrize(
    "fixture",
    [each for each in fixtures("fast_llm") if each.name.startswith("current/v04")],
    ids=str,
)
def test_a_trip_through_the_native_format_gives_fast_llms_own_tensors_back(fixture, tmp_path):
    blockport.convert(fixture.checkpoint, tmp_path / "native", to="blockport")
    blockport.convert(tmp_path / "native", tmp_path / "back", to="fast-llm")
    assert_same_bits(stored(tmp_path / "back"), stored(fixture.checkpoint))
