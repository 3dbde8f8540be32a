"""Whatever `AutoTokenizer` loads can be named as the tokenizer, and replaces the model's own whole."""

import base64
import json
import shutil

import pytest
import transformers

import blockport
from blockport.converters.io.source import LocalSource
from blockport.converters.runtime.text import load_tokenizer
from support.hub_models import build, config_of, write_tokenizer

SIZE = 400
TEXT = "ab ba"


def write(folder, **files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder


def pieces(size):
    words = [f"p{index}".encode() for index in range(size)]
    return b"".join(bytes([10, len(word) + 2, 10, len(word)]) + word for word in words)


def ranks(size):
    return b"".join(base64.b64encode(index.to_bytes(2)) + b" %d\n" % index for index in range(size))


def tekken(size):
    return {"config": {"default_vocab_size": size, "default_num_special_tokens": 20}, "vocab": []}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers") / "model"
    build("llama", vocab_size=SIZE, tokenizer_class="TokenizersBackend").save_pretrained(folder)
    return write_tokenizer(folder)


def assert_same_tokenizer(output, source):
    theirs = transformers.AutoTokenizer.from_pretrained(source)
    for found in (transformers.AutoTokenizer.from_pretrained(output), load_tokenizer(LocalSource(output))):
        assert (type(found), found(TEXT)["input_ids"]) == (type(theirs), theirs(TEXT)["input_ids"])


def test_a_tokenizer_of_bytes_has_no_vocabulary_file(model, saved, tmp_path):
    transformers.ByT5Tokenizer().save_pretrained(source := tmp_path / "bytes")
    report = blockport.convert(model, tmp_path / "out", to="hf", tokenizer=source)
    assert_same_tokenizer(tmp_path / "out", source)
    assert "384 tokens" in " ".join(report.notes)
    assert (config_of(tmp_path / "out")["eos_token_id"], "tokenizer_class" in config_of(tmp_path / "out")) == (1, False)
    assert not blockport.convert(tmp_path / "out", tmp_path / "again", to="hf").warnings
    with pytest.raises(blockport.UsageError, match="found 384"):
        blockport.convert(saved("llama").folder, tmp_path / "small", to="hf", tokenizer=source)


def test_a_tokenizer_whose_class_follows_from_its_model(model, tmp_path):
    vocabulary = {word: index for index, word in enumerate(["a", "b", "Ġ", "ab", "Ġb", "<|endoftext|>"])}
    files = {"vocab.json": vocabulary, "merges.txt": "#version: 0.2\na b\nĠ b\n".encode()}
    source = write(tmp_path / "gpt2", **files, **{"config.json": {"model_type": "gpt2"}})
    blockport.convert(model, tmp_path / "out", to="hf", tokenizer=source)
    assert_same_tokenizer(tmp_path / "out", source)
    report = blockport.convert(model, tmp_path / "bare", to="hf", tokenizer=write(tmp_path / "files", **files))
    assert "names no class" in " ".join(report.warnings)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("spiece.model", pieces),
        ("sentencepiece.bpe.model", pieces),
        ("tokenizer.model.v3", pieces),
        ("tokenizer.model", ranks),
        ("qwen.tiktoken", ranks),
        ("tekken.json", tekken),
    ],
)
def test_each_kind_of_vocabulary_is_measured_and_replaced(name, content, model, tmp_path):
    with pytest.raises(blockport.UsageError, match=f"found {SIZE + 1}"):
        blockport.convert(
            model, tmp_path / "out", to="hf", tokenizer=write(tmp_path / "big", **{name: content(SIZE + 1)})
        )
    report = blockport.convert(
        model, tmp_path / "out", to="hf", tokenizer=write(tmp_path / "t", **{name: content(SIZE)})
    )
    assert report.side_files == [name]
    assert "no tokenizer" not in " ".join(report.warnings)
    back = blockport.convert(tmp_path / "out", tmp_path / "back", to="hf", tokenizer=model)
    assert [item.name for item in back.dropped] == [name]


def test_a_tokenizer_with_code_of_its_own(model, tmp_path):
    files = {
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["world.WorldTokenizer", None]}},
        "world.py": b"raise SystemExit",
        "world_vocab_v2.txt": b"1 'a' 1",
    }
    source = write(tmp_path / "own", **files, **{"train.py": b""})
    report = blockport.convert(model, tmp_path / "out", to="hf", tokenizer=source)
    assert sorted(report.side_files) == sorted(files)
    assert "knows its size" in " ".join(report.warnings)
    shutil.copy(source / "train.py", tmp_path / "out")
    back = blockport.convert(tmp_path / "out", tmp_path / "back", to="hf", tokenizer=model)
    assert (sorted(item.name for item in back.dropped), "train.py" in back.side_files) == (sorted(files), True)
