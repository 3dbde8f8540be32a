"""The model takes the inputs, and has the modules and Auto classes, that users of transformers expect."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import blockport
from blockport.model.recording import record_activations
from support.hybrids import VOCABULARY

IDS = torch.tensor([[5, 9, 3, 2, 7, 8], [4, 3, 17, 1, 6, 2]])
load = AutoModelForCausalLM.from_pretrained


def test_embeddings_in_place_of_ids(small):
    model = load(small)
    words = model.get_input_embeddings()(IDS)
    assert torch.equal(model(inputs_embeds=words).logits, blockport.load(small)(IDS))
    options = {"max_new_tokens": 9, "do_sample": False, "attention_mask": torch.ones_like(IDS)}
    assert torch.equal(model.generate(inputs_embeds=words, **options), model.generate(IDS, **options)[:, 6:])


def test_hidden_states_and_the_bare_model(small, tmp_path):
    ours, bare = blockport.load(small), AutoModel.from_pretrained(small)
    with record_activations(ours) as recorded:
        logits = ours(IDS)
    expected = tuple(recorded[name] for name in ("embeddings", "decoder.0", "head.final_norm"))
    assert_close(load(small)(IDS, output_hidden_states=True).hidden_states, expected)
    assert_close(bare(IDS).last_hidden_state, expected[-1])
    assert bare(IDS).hidden_states is None
    bare.save_pretrained(tmp_path)
    assert torch.equal(blockport.load(tmp_path)(IDS), logits)


@pytest.mark.parametrize("auto", [AutoModelForCausalLM, AutoModel])
@pytest.mark.parametrize("size", [20, 40])
def test_a_resized_vocabulary_is_saved(small, tmp_path, auto, size):
    model, ours, kept = auto.from_pretrained(small), blockport.load(small), min(size, VOCABULARY)
    model.resize_token_embeddings(size, mean_resizing=False)
    model.save_pretrained(tmp_path)
    resized = blockport.load(tmp_path)
    assert resized.config.tied_embedding_weight == ours.config.tied_embedding_weight
    assert resized(torch.tensor([[size - 1]])).shape == (1, 1, size)
    assert_close(resized(IDS)[..., :kept], ours(IDS)[..., :kept])
    assert_close(model.language_model(IDS), resized(IDS))


def test_a_matrix_of_another_size_is_never_left_without_values(small):
    with pytest.raises(blockport.CheckpointError, match="resize_token_embeddings"):
        load(small, vocab_size=40, ignore_mismatched_sizes=True)


def test_a_model_is_placed_on_devices_and_saved_from_the_disk(small, tmp_path):
    expected = blockport.load(small)(IDS)
    assert torch.equal(load(small, device_map="auto")(IDS).logits, expected)
    places = {name: "cpu" if name == "decoder" else "disk" for name, _ in load(small).named_children()}
    model = load(small, device_map=places, offload_folder=tmp_path / "offloaded")
    assert model.embed_tokens.weight.is_meta
    assert torch.equal(model(IDS).logits, expected)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(blockport.load(tmp_path / "saved")(IDS), expected)


def test_the_classifier_scores_the_last_token_on_either_side_of_padding(small):
    model = AutoModelForSequenceClassification.from_pretrained(small, num_labels=3, pad_token_id=0)
    padded = torch.tensor([[5, 9, 3, 0, 0], [0, 0, 5, 9, 3]])
    expected = model.score(AutoModel.from_pretrained(small)(IDS[:1, :3]).last_hidden_state[:, -1]).expand(2, -1)
    assert expected.abs().min() > 0
    assert_close(model(padded).logits, expected)
    assert_close(model(inputs_embeds=model.embed_tokens(padded), attention_mask=padded > 0).logits, expected)
    with pytest.raises(blockport.UsageError, match="Do not pack"):
        model(IDS, position_ids=torch.arange(6)[None] % 3)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "exactly one"),
        ({"input_ids": IDS, "inputs_embeds": torch.zeros(2, 6, 8)}, "exactly one"),
        ({"inputs_embeds": torch.zeros(2, 6, 7)}, r"\[batch, time, 8\]"),
        ({"input_ids": IDS, "position_ids": torch.arange(5)[None]}, "one position for each token"),
        ({"input_ids": IDS, "position_ids": 2 * torch.arange(6)[None]}, "restart at 0"),
        ({"input_ids": IDS, "position_ids": torch.arange(6)[None] % 3, "use_cache": True}, "use_cache=False"),
        ({"input_ids": IDS, "output_attentions": True}, "output_attentions"),
    ],
)
def test_bad_inputs_are_refused(small, inputs, message):
    with pytest.raises(blockport.UsageError, match=message):
        load(small)(**inputs)
