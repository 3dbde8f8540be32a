"""A damaged checkpoint gets one message that names the file, what was expected and what was found."""

import json
import os
import random
import struct

import pytest
import torch

import blockport
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS, fixture
from support.editing import assert_recorded, copy, edit_config, edit_metadata, edit_tensors

WEIGHTS, METADATA = "model_0.safetensors", "metadata.yaml"
D = "layers.1.mixer.D/weights"


@pytest.fixture
def source(tmp_path):
    return copy(EXAMPLE, tmp_path / "source")


def assert_refused(source, file, message):
    with pytest.raises(blockport.BlockportError, match=message) as caught:
        blockport.convert(source, source.parent / "out", to="blockport")
    assert str(source / file) in str(caught.value)
    assert "\n" not in str(caught.value)
    assert os.listdir(source.parent) == [source.name]


def edit_header(source, change):
    data = (source / WEIGHTS).read_bytes()
    (length,) = struct.unpack("<Q", data[:8])
    header = json.loads(data[8 : 8 + length])
    text = (change(header) or json.dumps(header)).encode()
    (source / WEIGHTS).write_bytes(struct.pack("<Q", len(text)) + text + data[8 + length :])


@pytest.mark.parametrize(
    ("size", "message"),
    [
        (0, "found only 0 bytes"),
        (100, r"expected a header of [\d,]+ bytes, found a file of 100"),
        (141_000, "expected 141,744 bytes, found 141,000; it is truncated"),
        (150_000, "expected 141,744 bytes, found 150,000"),
    ],
)
def test_a_shard_of_the_wrong_length(source, size, message):
    os.truncate(source / WEIGHTS, size)
    assert_refused(source, WEIGHTS, message)


def test_a_missing_shard(source):
    (source / WEIGHTS).unlink()
    assert_refused(source, WEIGHTS, "missing")


def test_a_git_lfs_pointer(source):
    (source / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    assert_refused(source, WEIGHTS, "git lfs pull")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: "{not json", "expected a JSON header"),
        (lambda header: "[" * 100_000, "expected a JSON header"),
        (lambda header: "[]", "lists tensors"),
        (lambda header: json.dumps(header)[:-1] + f', "{D}": {json.dumps(header[D])}}}', "each name once"),
        (lambda header: header[D].update(dtype="F4"), "known element type"),
        (lambda header: header[D].update(shape=[-48]), "a shape and two offsets"),
        (lambda header: header[D].update(shape=[2**40, 2**40]), "bytes for layers.1.mixer.D"),
        (lambda header: header[D].update(data_offsets=[0, 192]), "overlaps"),
        (lambda header: header.update(__metadata__={"a": 1}), "maps names to text"),
        (lambda header: header.update(__metadata__=[]), "maps names to text"),
        (lambda header: header.update(__metadata__={"a": "\ud800"}), "maps names to text"),
        (lambda header: header[D].update(extra=float("nan")), "expected a JSON header"),
        (lambda header: header[D].update(dtype="I32"), "found int32"),
    ],
)
def test_a_malformed_header(source, change, message):
    edit_header(source, change)
    assert_refused(source, WEIGHTS, message)


def test_an_unknown_tensor(source):
    with edit_tensors(source) as tensors:
        tensors["layers.1.mixer.norm.weight/weights"] = torch.ones(48)
    assert_refused(source, WEIGHTS, r"found layers\.1\.mixer\.norm\.weight")


def test_a_misshapen_tensor(source):
    with edit_tensors(source) as tensors:
        tensors["layers.2.mlp.layer_2.weight/weights"] = torch.ones(32, 40)
    assert_refused(source, WEIGHTS, r"layers\.2\.mlp\.layer_2\.weight of shape \[40, 32\], found \[32, 40\]")


def test_a_missing_tensor_is_named_as_the_source_spells_it(source):
    with edit_tensors(source) as tensors:
        del tensors["layers.3.mixer.conv1d_bias/weights"]
    assert_refused(source, METADATA, r"expected layers\.3\.mixer\.conv1d_bias of shape \[48\]")


def test_a_stored_head_in_a_tied_model(source):
    with edit_config(source) as config:
        config["tie_word_embeddings"] = True
    assert_refused(source, WEIGHTS, r"found layers\.4\.output_weights")


@pytest.mark.parametrize("name", ["../model_0.safetensors", "/etc/hostname", "a\\b", ".."])
def test_an_index_that_points_outside_its_folder(source, name):
    with edit_metadata(source) as document:
        document["metadata"]["state_index"][D] = name
    assert_refused(source, METADATA, "in its own folder")


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "found nothing"),
        (b"config: [1, 2\nmodel: gpt", "expected YAML, found a fault on line 2"),
        (b"- a list", "expected keys and values"),
        (b"model: gpt\nshards: [weights]", "config.base_model"),
        (b"config: 7", "`config` to be a section"),
        (b"model: gpt\nformat: x\nmodel: gpt", "`model` on line 3 repeats the one on line 1"),
        (b"config: !!python/object/apply:os.getpid []", "expected YAML"),
        (b"config: &loop [*loop]", "no finished anchor"),
        (BOMB.encode(), "aliases expand"),
        (b"a: &a " + b"x" * 100_000 + b"\nb: [" + b"*a," * 1000 + b"]", "aliases expand"),
        (b"- 1\n" * 300_001, "more than 300,000 values"),
        (b"config: 0x" + b"9" * 5000, "over 100 digits"),
        (b"config: " + b"1" * 200_000 + b"x", "`config` to be a section"),
        (b'{"config": "\\ud800"}', "half of a surrogate pair"),
        (b'{"config": [' + b"[]," * 2_100_000 + b"1]}", "at most 4,000,000 values"),
        (b"[" * 500, "levels of nesting"),
        (bytes(range(256)), "expected text|expected YAML"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_broken_metadata(source, text, message):
    (source / METADATA).write_bytes(text)
    assert_refused(source, METADATA, message)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("transformer.num_layers", 10**9, r"transformer\.num_layers: expected a number from 0 to 1,024"),
        ("transformer.num_experts", 65536, "at most 65,536 experts in all, found 196,608"),
        ("transformer.hidden_size", "wide", r"transformer\.hidden_size: expected a whole number, found 'wide'"),
        ("transformer.head_groups", 3, r"transformer\.num_attention_heads: .*multiple of head_groups \(3\)"),
        ("transformer.hiden_size", 1, r"transformer\.hiden_size: unknown key.*`hidden_size`"),
        ("transformer.rotary.type", "alibi", r"transformer\.rotary\.type: expected one of none, default"),
        ("transformer.add_linear_biases", "some", "only_attn_qkv, found 'some'"),
        ("transformer.normalization", "rms", r"transformer\.normalization: expected a section"),
        ("ssm.conv_kernel_dimension", 0, r"ssm\.conv_kernel_dimension: should be greater than 0"),
        ("ssm.d_state", 8, r"ssm\.d_state: unknown key"),
        ("hybrid_block_layout", ["t", "m3", "t"], "expected entries from t, m, m2, m2d"),
        ("hybrid_block_layout", ["t", "m2"], "2 entries do not divide the 3 layers"),
    ],
)
def test_a_bad_setting_is_named_as_the_source_spells_it(source, path, value, message):
    *sections, key = path.split(".")
    with edit_config(source) as section:
        for name in sections:
            section = section[name]
        section[key] = value
    assert_refused(source, METADATA, message)


@pytest.mark.parametrize(
    ("key", "value"), [("fast_llm_version", "0.5.0"), ("model", "diffusion"), ("shards", ["grads"])]
)
def test_a_checkpoint_from_beyond_what_we_know(source, key, value):
    with edit_metadata(source) as document:
        document[key] = value
    assert_refused(source, METADATA, "found .*(0.5.0|diffusion|grads)")


@pytest.mark.parametrize("name", ["nothing", "source/metadata.yaml", "."])
def test_something_that_is_no_checkpoint(source, name):
    with pytest.raises(blockport.CheckpointError, match="expected a checkpoint"):
        blockport.inspect(source.parent / name)


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("legacy/jul_m2", METADATA),
        ("legacy/sep24_state_dict", "state_dict.safetensors.index.json"),
        ("current/v04-distributed-tp2", METADATA),
    ],
)
def test_lost_metadata_is_recovered_from_the_headers(name, lost, tmp_path):
    source = copy(fixture(name).checkpoint, tmp_path / "source")
    (source / lost).unlink()
    assert_recorded(source, fixture(name).expected)
    assert any("metadata file is missing" in note for note in blockport.inspect(source).notes)


def test_our_own_outputs_can_be_recovered_too(tmp_path):
    blockport.convert(EXAMPLE, tmp_path / "out", to="fast-llm", max_shard_size="50kB")
    (tmp_path / "out" / METADATA).unlink()
    assert_recorded(tmp_path / "out", EXAMPLE_LOGITS)


def test_metadata_that_is_lost_for_good(source):
    with edit_tensors(source):
        pass  # The library writes no copy into the header.
    (source / METADATA).unlink()
    assert_refused(source, METADATA, "holds no copy")


ODD_VALUES = [None, True, 0, -1, 2.5, 10**30, float("nan"), "", "m2", [], [None], [[1]], {}, {"type": []}, {1: 2}]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["legacy/hybrid_mtp", "legacy/lora_key_value", "current/v03-pattern-windows", "current/v04-distributed-tp2"]
)
def test_no_value_anywhere_in_the_metadata_gives_a_traceback(name, tmp_path):
    source = copy(fixture(name).checkpoint, tmp_path / "source")
    original = (source / METADATA).read_bytes()
    rng, refusals = random.Random(0), 0

    def places(section):
        for key, value in section.items():
            yield section, key
            if isinstance(value, dict) and key != "state_index":
                yield from places(value)

    for _ in range(80):
        (source / METADATA).write_bytes(original)
        with edit_metadata(source) as document:
            section, key = rng.choice(list(places(document)))
            section[key] = rng.choice(ODD_VALUES)
        try:
            blockport.inspect(source)
        except blockport.BlockportError:
            refusals += 1
    assert refusals > 40
