"""Parity in the vision encoder: bytes first, then block by block with images, and against recorded logits."""

import json
import runpy

import pytest
import torch
from safetensors.torch import load_file, save_file

import blockport
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.parity import against_transformers
from blockport.converters.parity.bytes_first import Request, compare_checkpoints
from blockport.errors import CheckpointError
from support.editing import copy, images_of, perturbed
from support.judges import replaying_judge
from support.pretend_cuda import pretend_cuda
from support.vision import vision_config, vision_fixtures, vision_inputs, write_vision

RECORDED = vision_fixtures("fast_llm")[-1]
(LLAVA,) = vision_fixtures("llava")
MIXER = "vision_encoder.blocks.image.mixer"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_vision(tmp_path_factory.mktemp("vision") / "model", merger={"normalization": {"type": "rms_norm"}})


def altered(source, folder, tensors=(), settings=()):
    copy(source, folder)
    (file,) = folder.glob("*.safetensors")
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, change in dict(tensors).items():
        stored[name] = change(stored[name])
    save_file(stored, file)
    config = json.loads((folder / "config.json").read_text())
    for path, value in dict(settings).items():
        *parents, key = path.split(".")
        section = config
        for parent in parents:
            section = section[parent]
        section[key] = value
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def logits_check(first, second, **options):
    return blockport.verify(first, second, **options).checks["logits"]


def test_equal_bytes_settle_both_stacks_and_a_full_run_shows_images(source, tmp_path):
    check = blockport.convert(source, tmp_path / "copy", to="blockport", verify=True).checks["logits"]
    assert check.identical
    assert "the vision encoder with its 2" in check.detail
    assert [each.label for each in check.blocks] == ["vision 0", "vision 1", "0", "1"]
    check = logits_check(source, tmp_path / "copy", full_run=True)
    assert (check.status, check.identical) == ("passed", False)
    assert "images of unequal sizes" in check.inputs
    assert all(each.tolerance for each in check.blocks)


@pytest.mark.parametrize(
    ("name", "block", "sublayer"),
    [
        ("embeddings.patch_embeddings.weight", None, "patches"),
        ("encoder.0.mixer.key.weight", 0, "mixer"),
        ("encoder.1.mlp.layer_2.bias", 1, "mlp"),
        ("merger.merging_layer.weight", None, "merger"),
        ("adapter.layer_1.weight", None, "adapter"),
    ],
)
def test_swapped_rows_are_placed(source, tmp_path, name, block, sublayer):
    name = f"vision_encoder.{name}"
    check = logits_check(source, altered(source, tmp_path / "other", {name: lambda each: each.roll(1, 0)}))
    assert (check.status, check.stack, check.first_block) == ("failed", "vision_encoder", block)
    assert (check.sublayer, check.tensors) == (sublayer, [name])
    assert "of the vision encoder" in check.detail
    assert [each.label for each in check.blocks if not each.passed] == [f"vision {block}"] * (block is not None)


@pytest.mark.parametrize(
    ("path", "value", "sublayer"),
    [
        (f"{MIXER}.causal", True, "mixer"),
        (f"{MIXER}.rotary.type", "default", "mixer"),
        (f"{MIXER}.rotary.theta", 51.0, "mixer"),
        (f"{MIXER}.rotary.shared_frequencies", True, "mixer"),
        ("vision_encoder.embeddings.normalization.epsilon", 1e-3, "patches"),
        ("vision_encoder.merger.normalization.epsilon", 1e-6, "merger"),
        ("vision_encoder.adapter.activation", "gelu_exact", "adapter"),
        ("vision_encoder.image_token_index", 46, "patches"),
        ("vision_encoder.normalization.scale", 1.0, "patches"),
    ],
)
def test_a_changed_setting_is_placed(source, tmp_path, path, value, sublayer):
    check = logits_check(source, altered(source, tmp_path / "other", settings={path: value}))
    assert (check.status, check.stack, check.sublayer) == ("failed", "vision_encoder", sublayer)
    assert path.rpartition(".")[2] in check.detail


def test_an_embedding_scale_must_reach_the_adapter_too(source, tmp_path):
    half = {"embeddings.word_embeddings_weight": lambda each: each / 2}
    scale = {"embeddings.embedding_scale": 2.0}
    check = logits_check(source, altered(source, tmp_path / "words", half, scale))
    assert (check.status, check.sublayer) == ("failed", "adapter")
    half |= {f"vision_encoder.adapter.layer_2.{leaf}": lambda each: each / 2 for leaf in ("weight", "bias")}
    assert logits_check(source, altered(source, tmp_path / "both", half, scale)).status == "passed"


def test_a_cast_passes_and_a_missing_encoder_or_block_does_not(source, tmp_path):
    check = blockport.convert(source, tmp_path / "cast", to="blockport", dtype="bfloat16", verify=True).checks["logits"]
    assert (check.status, check.drift.dtypes) == ("passed", ["bfloat16"])
    text = perturbed(vision_config() | {"vision_encoder": None}, tmp_path / "text")
    assert logits_check(source, text).detail == "Only the first has a vision encoder."
    model = blockport.load(source)
    del model.vision_encoder.encoder["1"]
    config = model.config.replace(vision_encoder=model.config.vision_encoder.replace(num_blocks=1))
    shallow = config.get_layer()
    shallow.load_state_dict(model.state_dict())
    blockport.save(shallow, tmp_path / "shallow")
    check = logits_check(source, tmp_path / "shallow")
    assert (check.status, check.stack, check.first_block) == ("failed", "vision_encoder", 1)


def test_a_recording_with_images_vouches_for_the_encoder(tmp_path):
    judge = replaying_judge(tmp_path / "judge", RECORDED.expected)
    report = blockport.convert(
        RECORDED.checkpoint, tmp_path / "out", to="fast-llm", reference=RECORDED.expected, judge=judge
    )
    check = report.checks["independent"]
    assert [each.status for each in check.witnesses] == ["passed", "passed"]
    assert "and its images" in check.inputs

    blockport.convert(RECORDED.checkpoint, tmp_path / "native", to="blockport")
    nudge = {"vision_encoder.encoder.1.mixer.query.weight": lambda each: each * 1.01}
    wrong = altered(tmp_path / "native", tmp_path / "wrong", nudge)
    assert blockport.verify(wrong, reference=RECORDED.expected).checks["independent"].status == "failed"


def test_a_recording_without_images_says_so_and_one_with_too_few_is_refused(source, tmp_path):
    ids = torch.arange(20)[None]
    save_file({"input_ids": ids, "logits": blockport.load(source)(ids).detach()}, tmp_path / "text.safetensors")
    check = blockport.verify(source, reference=tmp_path / "text.safetensors").checks["independent"]
    assert "The vision encoder, since the recording has no images." in check.not_exercised
    recorded = load_file(RECORDED.expected)
    recorded |= {name: recorded[name][:1] for name in ("pixel_values", "image_sizes")}
    save_file(recorded, tmp_path / "few.safetensors")
    with pytest.raises(CheckpointError, match=r"few\.safetensors: The images need"):
        blockport.verify(RECORDED.checkpoint, reference=tmp_path / "few.safetensors")


def test_the_recording_script_gets_images_or_chooses_its_own(tmp_path):
    model = blockport.load(RECORDED.checkpoint)
    settings = {"vocab_size": 96, "image_token_index": 95, "embeddings": {"patch_height": 4, "patch_width": 4}}
    for arguments in ([RECORDED.checkpoint], []):
        (tmp_path / "script.py").write_text(blockport.recording_script(*arguments))
        script = runpy.run_path(str(tmp_path / "script.py"))
        tokens, sizes = script["choose_inputs"](settings)
        assert len({tuple(size) for size in sizes}) == 2
        assert model(torch.tensor([tokens]), **script["draw_images"](sizes)).isfinite().all()


@pytest.mark.parametrize(
    ("name", "block", "sublayer"),
    [
        ("embeddings.patch_embeddings.weight", None, "patches"),
        ("encoder.1.mixer.key.weight", 1, "block"),
        ("adapter.layer_2.weight", None, "adapter"),
    ],
)
def test_transformers_places_a_tensor_that_we_misread(name, block, sublayer):
    checkpoint, name = read_checkpoint(LLAVA.checkpoint), f"vision_encoder.{name}"
    rows = range(checkpoint.tensors[name].shape[0])
    misread = checkpoint.replace(tensors=checkpoint.tensors | {name: checkpoint.tensors[name].take([*rows[1:], 0])})
    check = compare_checkpoints(misread, None, Request()).checks["independent"]
    assert (check.status, check.stack, check.first_block, check.sublayer) == (
        "failed",
        "vision_encoder",
        block,
        sublayer,
    )
    assert [each.label for each in check.blocks if not each.passed] == [f"vision {block}"] * (block is not None)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="The pretend device cannot stand beside a real one.")
def test_images_reach_the_device(source, monkeypatch):
    monkeypatch.setattr(against_transformers, "WHOLE_MODEL_BYTES", 0)
    with pretend_cuda():
        assert logits_check(source, source, full_run=True, device="cuda").status == "passed"
        check = blockport.verify(LLAVA.checkpoint, reference=LLAVA.expected, device="cuda").checks["independent"]
        model = blockport.load(source, device="cuda")
        inputs = vision_inputs(model.config)
        assert len(model.generate(inputs["input_ids"], 2, **images_of(inputs))[0]) == 2
    assert [each.status for each in check.witnesses] == ["passed", "passed"]
