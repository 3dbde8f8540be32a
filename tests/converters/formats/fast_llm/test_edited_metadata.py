"""A metadata.yaml that was changed after saving no longer agrees with the copy in the weight files' headers."""

import pytest
from safetensors.torch import save_file

import blockport
from blockport.converters.formats.reading import read_checkpoint
from support.checkpoints import EXAMPLE, fixtures
from support.editing import copy, edit_config, edit_metadata, stored


def edits(folder, **options):
    return [each for each in read_checkpoint(folder, **options).log.warnings if "changed after" in each]


def test_a_conversion_names_each_edited_setting_with_both_values(tmp_path):
    with edit_config(copy(EXAMPLE, tmp_path / "in")) as config:
        config["transformer"]["rotary"]["theta"] = 900
        config["transformer"]["window_size"] = 3

    report = blockport.convert(tmp_path / "in", tmp_path / "out", to="fast-llm")

    (warning,) = (each for each in report.warnings if "changed after" in each)
    assert "transformer.rotary.theta is 900, but was 300" in warning
    assert "transformer.window_size is 3, but was not set" in warning
    assert edits(tmp_path / "out") == []


def test_an_edit_beside_flat_shards_is_noticed(tmp_path):
    saved = next(each for each in fixtures("distributed") if each.name.startswith("current/v04-distributed"))
    with edit_config(copy(saved.checkpoint, tmp_path / "in")) as config:
        config["head"]["normalization"]["epsilon"] = 0.25
    (warning,) = edits(tmp_path / "in")
    assert "head.normalization.epsilon is 0.25, but was " in warning


def test_saving_the_file_again_with_a_remark_is_no_edit(tmp_path):
    with edit_metadata(copy(EXAMPLE, tmp_path / "in")) as document:
        document["metadata"]["remark"] = "the best run"
        document["config"]["base_model"] = dict(reversed(document["config"]["base_model"].items()))
    assert edits(tmp_path / "in") == []


@pytest.mark.parametrize("header", [None, {"fast_llm_version": "0.2.0", "config": "{unclosed: ["}])
def test_a_missing_or_damaged_copy_is_no_obstacle(header, tmp_path):
    save_file(stored(EXAMPLE), copy(EXAMPLE, tmp_path / "in") / "model_0.safetensors", header)
    assert edits(tmp_path / "in") == []
