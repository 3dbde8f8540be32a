"""A message names the true cause, and a refusal ends with what to do."""

import os
import re

import pytest

import blockport
from support.checkpoints import EXAMPLE, fixture
from support.editing import assert_recorded, copy


def refusal(source, **options):
    with pytest.raises(blockport.BlockportError) as caught:
        blockport.convert(source, source.parent / "out", **{"to": "blockport", "dry_run": True} | options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "to", "cut_after"),
    [
        ("legacy/jul_m2", None, ": model_0"),
        ("legacy/jul_m2", None, "layers.1.mixer.D/weights:"),
        ("legacy/jul_m2", None, "layers.1.mix"),
        ("legacy/jul_m2", None, "add_bias_linear: true\n"),
        ("legacy/with_optimizer", None, "shards:\n- weights\n"),
        ("legacy/with_optimizer", None, "- exp_avgs\n"),
        ("current/v04-distributed-tp2", None, "  distributed:\n"),
        ("legacy/jul_m2", "fast-llm", ": model_0"),
        ("legacy/jul_m2", "fast-llm", ": model_0.safetensors\n"),
    ],
)
def test_metadata_that_is_cut_short_is_called_so_and_the_remedy_works(name, to, cut_after, tmp_path):
    source = tmp_path / "source"
    if to:
        blockport.convert(fixture(name).checkpoint, source, to=to, max_shard_size="50kB")
    else:
        copy(fixture(name).checkpoint, source)
    path = source / "metadata.yaml"
    os.truncate(path, path.read_text().index(cut_after) + len(cut_after))
    assert re.fullmatch(rf"{re.escape(str(path))} is cut short: .* Copy it again, or move it away, .*", refusal(source))
    path.unlink()
    assert_recorded(source, fixture(name).expected)


def test_metadata_that_is_cut_short_but_still_reads_gets_a_warning(tmp_path):
    path = copy(EXAMPLE, tmp_path / "source") / "metadata.yaml"
    os.truncate(path, path.read_text().index("\nshards:") + 1)
    assert any("is cut short" in warning for warning in blockport.inspect(path.parent).warnings)


def test_a_missing_shard_is_not_blamed_on_the_metadata(tmp_path):
    blockport.convert(EXAMPLE, tmp_path / "source", to="fast-llm", max_shard_size="50kB")
    (tmp_path / "source" / "model_1.safetensors").unlink()
    assert "model_1.safetensors: expected this file, but it is missing. Copy" in refusal(tmp_path / "source")


@pytest.mark.parametrize("file", ["optimizer.pt", "optimizer.bin", "global_step5/mp_rank_00_model_states.pt"])
def test_another_trainers_optimizer_state_is_named_and_not_denied(file, tmp_path):
    source = copy(fixture("legacy/hf_starcoder2").checkpoint, tmp_path / "checkpoint-5")
    (source / file).parent.mkdir(exist_ok=True)
    (source / file).touch()
    cause = f"cannot read the optimizer state in {file.partition('/')[0]}"
    for options in ({"to": "fast-llm", "keep_optimizer": True}, {"to": "fast-llm-resume"}):
        assert f"{cause}. Convert the weights alone" in refusal(source, **options)
    assert cause in blockport.inspect(source).targets["fast-llm-resume"].obstacles[0]


def test_a_missing_rank_says_where_to_look(tmp_path):
    source = copy(fixture("current/v04-distributed-tp2").checkpoint, tmp_path / "source")
    (source / "rank_1.safetensors").unlink()
    assert refusal(source).endswith("Gather all rank files in this folder, or use another step.")


@pytest.mark.parametrize("given", ["run", "run/checkpoint"])
def test_a_run_folder_points_to_its_last_finished_step(given, tmp_path):
    steps = tmp_path / "run" / "checkpoint"
    for step in ("900", "1000"):
        (copy(EXAMPLE, steps / step) / "ok").touch()
    copy(EXAMPLE, steps / "1100")
    advice = f"Name one, such as {steps / '1000'}, or convert them all with `blockport batch`."
    assert refusal(tmp_path / given).endswith(advice)


@pytest.mark.parametrize("with_config", [False, True])
def test_an_adapter_is_called_one(with_config, tmp_path):
    source = copy(fixture("legacy/hf_starcoder2").checkpoint, tmp_path / "source")
    for path in source.iterdir():
        if not (with_config and path.name == "config.json"):
            path.unlink()
    (source / "adapter_model.safetensors").touch()
    assert refusal(source).endswith("Convert that model, and name this adapter with --adapter.")


def test_mamba_1_is_called_so_and_the_way_out_names_its_price(tmp_path):
    message = refusal(copy(fixture("legacy/hybrid_m").checkpoint, tmp_path / "source"), to="fast-llm")
    assert "its mixer is a Mamba 1 " in message
    assert message.endswith(
        "Users of the hf output will need blockport installed, unless it is standalone. Choose one of these formats."
    )


def test_fewer_tensors_in_the_output_do_not_read_as_a_loss(tmp_path):
    blockport.convert(EXAMPLE, tmp_path / "native", to="blockport")
    report = blockport.convert(tmp_path / "native", tmp_path / "out", to="fast-llm", dry_run=True)
    before, after = blockport.inspect(tmp_path / "native").tensors, len(report.tensor_moves)
    assert before > after
    assert report.checks["tensors"].detail == (
        f"Every byte of the {before} source tensors is in the output. "
        f"Joined or split as the target stores them, they make {after} tensors."
    )


def test_advice_on_optimizer_state_names_only_what_was_asked_for(tmp_path):
    source = fixture("legacy/hf_starcoder2").checkpoint
    with pytest.raises(blockport.UsageError, match="alone: choose a target other than fast-llm-resume.$"):
        blockport.edit(source, tmp_path / "out", to="fast-llm-resume", drop_blocks="1")
    assert refusal(source, to="fast-llm", keep_optimizer=True).endswith("alone: leave out --keep-optimizer.")


def test_an_edit_blames_the_source_for_its_nan(tmp_path):
    model = blockport.load(fixture("legacy/hf_starcoder2").checkpoint)
    model.state_dict()["decoder.0.mlp.layer_1.weight"][0, 0] = float("nan")
    blockport.save(model, tmp_path / "source")
    with pytest.raises(blockport.VerificationError, match=r"nothing was written\. The source holds NaN"):
        blockport.edit(tmp_path / "source", tmp_path / "out", drop_blocks="1")
