"""A model that is loaded and saved keeps what its checkpoint held beside the weights."""

import copy
import json
import shutil

import pytest
import torch
import transformers

import blockport
import blockport.transformers
from support.checkpoints import EXAMPLE
from support.editing import assert_same_bits, stored
from support.hub_models import pretrained, write_tokenizer


@pytest.fixture
def source(tmp_path):
    tokenizer = write_tokenizer(tmp_path / "tokenizer", 96)
    blockport.convert(EXAMPLE, folder := tmp_path / "source", to="blockport", tokenizer=tokenizer, context_length=128)
    (folder / "notes").mkdir()
    (folder / "notes" / "LICENSE").write_text("Terms")
    return folder


def assert_whole(folder, eos=95):
    config = json.loads((folder / "config.json").read_text())
    assert [config.get(key) for key in ("bos_token_id", "eos_token_id", "max_position_embeddings")] == [1, eos, 128]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer("w5 w9")["input_ids"] == [5, 9]
    assert tokenizer.chat_template
    assert (folder / "notes" / "LICENSE").read_text() == "Terms"


@pytest.mark.parametrize("target", ["blockport", "fast-llm", "hf"])
def test_everything_comes_along_even_if_the_source_is_gone(target, source, tmp_path):
    model = copy.deepcopy(blockport.load(source)).to(torch.bfloat16)
    shutil.rmtree(source)
    assert blockport.save(model, tmp_path / "saved", to=target).dropped == []
    blockport.save(blockport.load(tmp_path / "saved"), tmp_path / "again")
    assert_whole(tmp_path / "again")


def test_a_model_may_replace_its_own_folder(source):
    model = blockport.load(source)
    with pytest.raises(blockport.OutputError, match="--overwrite"):
        blockport.save(model, source)
    for _ in range(2):
        with torch.no_grad():
            model.embeddings.word_embeddings_weight.add_(1)
        report = blockport.save(model, source, overwrite=True)
        assert_whole(source)
        assert_same_bits(stored(source), model.state_dict())
        assert "tokenizer.json" in report.replaced


def test_a_file_too_large_to_hold_is_named(source, tmp_path):
    with (source / "events.log").open("wb") as file:
        file.truncate(1 << 30)
    report = blockport.save(blockport.load(source), tmp_path / "saved")
    assert [item.name for item in report.dropped] == ["events.log"]
    assert any("events.log" in warning and f"Copy it from {source}" in warning for warning in report.warnings)
    assert_whole(tmp_path / "saved")


def test_through_transformers(source, tmp_path):
    model = pretrained(source)
    model.config.eos_token_id = 7
    blockport.save(model.language_model, tmp_path / "saved")
    assert_whole(tmp_path / "saved", eos=7)

    model.save_pretrained(tmp_path / "theirs")
    config = pretrained(tmp_path / "theirs").config
    assert (config.bos_token_id, config.eos_token_id, config.max_position_embeddings) == (1, 7, 128)
