"""The native format through the Auto classes."""

import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file

import blockport
import blockport.transformers
from support.checkpoints import EXAMPLE, EXAMPLE_LOGITS, ROOT
from support.hub_models import (
    assert_close,
    assert_same_bits,
    edited,
    logits_of,
    pretrained,
    weights_of,
    write_tokenizer,
)

PROMPTS = [[5, 9, 33, 2, 71, 8], [40, 3, 17]]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    tokenizer = write_tokenizer(folder / "tokenizer", 96)
    blockport.convert(EXAMPLE, folder / "hf", to="hf", tokenizer=tokenizer, context_length=128)
    return folder / "hf"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared") / "model"
    blockport.init(ROOT / "examples" / "tiny-shared-hybrid.yaml", folder)
    return folder


def test_the_example_gives_its_recorded_logits(example):
    recorded, model = load_file(EXAMPLE_LOGITS), pretrained(example)
    assert_close(logits_of(model, recorded["input_ids"]), recorded["logits"])
    assert (model.config.max_position_embeddings, model.generation_config.eos_token_id) == (128, 95)


@pytest.mark.slow
@pytest.mark.parametrize("version", [5, 4])
def test_remote_code_needs_no_import(version, example, with_transformers, tmp_path):
    environment = with_transformers(version) | {"HF_HOME": str(tmp_path)}
    script = """
import sys
if "transformers-4" in sys.argv:
    sys.modules["kernels"] = None  # Its current release does not import beside version 4.
import torch, transformers
from safetensors.torch import load_file
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
recorded = load_file(sys.argv[2])
assert (model(recorded["input_ids"]).logits - recorded["logits"]).abs().max() < 1e-4
assert model.generate(recorded["input_ids"], max_new_tokens=2, min_new_tokens=2).size(1) > recorded["input_ids"].size(1)
model.save_pretrained(sys.argv[3])
"""
    command = [sys.executable, "-c", script, example, EXAMPLE_LOGITS, tmp_path / "saved", f"transformers-{version}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert blockport.inspect(tmp_path / "saved").side_files == ["generation_config.json"]


def test_shared_blocks_stay_shared_and_are_saved_once(shared, tmp_path):
    model, ours = pretrained(shared), blockport.load(shared)
    assert any(use.path != use.owner for use in ours.config.uses())
    assert model.num_parameters() == sum(parameter.numel() for parameter in ours.parameters())
    ids = torch.tensor(PROMPTS[:1]) % ours.config.embeddings.vocab_size
    assert torch.equal(logits_of(model, ids), logits_of(ours, ids))
    model.save_pretrained(tmp_path)
    assert_same_bits(weights_of(tmp_path), weights_of(shared))
    assert torch.equal(logits_of(blockport.load(tmp_path), ids), logits_of(ours, ids))


def test_generate_with_padding_matches_ours(example):
    ids = torch.tensor([[0] * (6 - len(prompt)) + prompt for prompt in PROMPTS])
    expected = blockport.load(example).generate(PROMPTS, max_new_tokens=8)
    for use_cache in (True, False):
        options = {"max_new_tokens": 8, "do_sample": False, "use_cache": use_cache, "eos_token_id": None}
        assert pretrained(example).generate(ids, attention_mask=(ids > 0).long(), **options)[:, 6:].tolist() == expected


def test_beams_reorder_the_cache(example):
    model, ids = pretrained(example), torch.tensor(PROMPTS[:1])
    cached, plain = (
        model.generate(ids, max_new_tokens=8, num_beams=3, num_return_sequences=3, use_cache=use)
        for use in (True, False)
    )
    assert torch.equal(cached, plain)


def test_pipeline(example):
    (answer,) = transformers.pipeline("text-generation", str(example))("w5 w9 w33", max_new_tokens=4, do_sample=False)
    (tokens,) = blockport.load(example).generate([[5, 9, 33]], max_new_tokens=4)
    assert answer["generated_text"].removeprefix("w5 w9 w33").split() == [f"w{token}" for token in tokens]


def test_loss_and_gradients(example):
    model, ids = pretrained(example).train(), torch.tensor(PROMPTS[:1])
    loss = model(ids, labels=ids).loss
    assert_close(loss, blockport.load(example).loss(ids))
    loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_accumulated_losses_add_up_to_that_of_the_whole_batch(example):
    model, ids = pretrained(example), torch.tensor([PROMPTS[0], PROMPTS[0][::-1]])
    labels = ids.masked_fill(ids == 71, -100)
    count = (labels[:, 1:] != -100).sum()
    shares = [model(ids[[row]], labels=labels[[row]], num_items_in_batch=count).loss for row in range(2)]
    assert_close(sum(shares), model(ids, labels=labels).loss)


def test_a_missing_tensor_is_refused(example, tmp_path):
    lacking = edited(example, tmp_path / "model", tensors=lambda tensors: dict(list(tensors.items())[1:]))
    with pytest.raises(blockport.CheckpointError, match="no such tensor"):
        transformers.AutoModelForCausalLM.from_pretrained(lacking)
