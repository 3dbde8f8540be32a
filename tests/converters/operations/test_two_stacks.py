"""`inspect` and `diff` keep a vision encoder's blocks apart from the decoder's."""

import pytest

import blockport
from blockport.cli.render.diff import render_diff
from blockport.cli.render.inspection import render_inspection
from blockport.converters.operations.diff.settings import of_configs
from support.editing import perturbed
from support.vision import vision_config, write_vision


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_vision(tmp_path_factory.mktemp("stacks") / "model")


def test_inspect_lists_both(source):
    report = blockport.inspect(source)
    assert (report.layout, report.vision_encoder.layout) == (["text"] * 2, ["image"] * 2)
    assert report.vision_encoder.parameters == sum(
        each.numel() for each in blockport.load(source).vision_encoder.parameters()
    )
    assert "image x2; hidden size 12, patches of 4 by 2" in render_inspection(report)


def test_diff_places_a_change_in_the_encoder(source, tmp_path):
    model = blockport.load(source).requires_grad_(False)
    model.vision_encoder.encoder["1"].mlp.layer_2.weight.mul_(2)
    blockport.save(model, tmp_path / "weights")
    report = blockport.diff(source, tmp_path / "weights")
    assert [(each.stack, each.block) for each in report.blocks] == [("vision_encoder", 1)]
    assert "vision encoder 1 image" in render_diff(report, everything=False)
    assert not blockport.diff(source, tmp_path / "weights", text_only=True).differs

    config = vision_config(image_token_index=5)
    config["vision_encoder"]["blocks"]["image"]["mixer"]["rotary"]["theta"] = 9.0
    other = perturbed(config, tmp_path / "settings")
    expected = {("vision_encoder.image_token_index", ()), ("vision_encoder.mixer.rotary.theta", (0, 1))}
    for found in (blockport.diff(source, other).settings, of_configs(model.config, blockport.load(other).config)):
        assert {(each.setting, tuple(each.blocks)) for each in found} == expected

    deeper = blockport.diff(source, write_vision(tmp_path / "deeper", num_blocks=3))
    assert ("vision_encoder.num_blocks", "changed") in {(each.setting, each.kind) for each in deeper.settings}


def test_a_missing_encoder_is_one_setting(source, tmp_path):
    blockport.convert(source, tmp_path / "text", to="blockport", text_only=True)
    report = blockport.diff(source, tmp_path / "text")
    assert [(each.setting, each.first, each.second) for each in report.settings] == [("vision_encoder", True, None)]
    assert set(report.tensor_counts) == {"only_first"}
