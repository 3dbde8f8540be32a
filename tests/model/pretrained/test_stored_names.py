"""Programs and optimizers that know the model by the names and the order of its checkpoint work in transformers."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import blockport

IDS = torch.tensor([[3, 1, 4, 1, 5]])
load = AutoModelForCausalLM.from_pretrained


def test_parameters_keep_the_order_that_saved_optimizers_rely_on(small):
    model = load(small)
    stored = {parameter: name for name, parameter in model.language_model.named_parameters()}
    parts = ["embeddings", "head", "prediction_heads", "decoder", "prediction_blocks"]
    expected = sorted(stored.values(), key=lambda name: parts.index(name.partition(".")[0]))
    assert [stored[parameter] for parameter in model.parameters()] == expected


def test_stored_names_reach_the_live_parameters(small):
    model = load(small)
    model.resize_token_embeddings(40, mean_resizing=False)
    state = model.state_dict()
    for name, parameter in model.language_model.named_parameters():
        assert model.get_parameter(name) is parameter
        assert state[name].data_ptr() == parameter.data_ptr()
    with pytest.raises(KeyError):
        state["head.final_norm.bias.weight"]
    model.head.requires_grad_(False)
    model.embeddings.word_embeddings_weight.requires_grad_(False)
    assert not any(module.weight.requires_grad for module in (model.embed_tokens, model.final_norm, model.lm_head))


def test_either_model_loads_the_state_dict_of_the_other(small, tmp_path):
    model, native, other = load(small), blockport.load(small), load(small)
    for parameter in model.parameters():
        parameter.data.mul_(1.5)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    native.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    other.load_state_dict(native.state_dict())
    assert_close([native(IDS), other(IDS).logits], [model(IDS).logits] * 2)


def test_a_device_map_may_use_the_stored_names_and_offload_every_layer(hybrid, tmp_path):
    places = {"embeddings": "cpu", "head": "cpu", "decoder": "disk"}
    model = load(hybrid, device_map=places, offload_folder=tmp_path)
    assert_close(model(IDS).logits, blockport.load(hybrid)(IDS))
