"""The vision encoder, against transformers' Pixtral and Mistral 3, and through each way to run a model."""

import json
import re
import runpy

import pytest
import torch
import transformers
import yaml
from torch.testing import assert_close

import blockport
from blockport.converters.formats.reading import read_checkpoint
from blockport.converters.operations.inspection import short_config
from blockport.converters.rewrites.scales import fold_embedding_scale
from blockport.converters.runtime.weights import load_model
from blockport.errors import ConfigError, UnsupportedTargetError, UsageError
from blockport.model.context import Context
from blockport.model.layers.vision import Images
from blockport.transformers import BlockportForCausalLM
from support.checkpoints import ROOT
from support.editing import images_of, perturbed
from support.vision import IMAGE_TOKEN, vision_config, vision_inputs, write_vision


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = vision_config(merger={"normalization": {"type": "rms_norm"}})
    config["vision_encoder"]["blocks"]["image"]["share_weights"] = True
    return perturbed(config, tmp_path_factory.mktemp("vision") / "model")


@pytest.fixture(scope="module")
def model(folder):
    return blockport.load(folder).requires_grad_(False)


def features(model, pixel_values, image_sizes, input_ids):
    return model.vision_encoder(Images(pixel_values, image_sizes).unpadded(), Context.start(input_ids))


def test_the_encoder_and_merger_compute_what_mistral_3_does(tmp_path):
    norm = {"type": "rms_norm"}
    config = vision_config(
        hidden_size=16,
        add_linear_biases=False,
        embeddings={"patch_height": 2, "patch_width": 2, "normalization": norm},
        merger={"normalization": norm},
        adapter={"intermediate_size": 16, "activation": "gelu_exact"},
    )
    config["vision_encoder"]["blocks"]["image"]["mixer"]["head_groups"] = 2
    ours = blockport.load(perturbed(config, tmp_path / "model"))
    sizes = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    theirs = transformers.Mistral3Model(
        transformers.Mistral3Config(
            vision_config={**sizes, "patch_size": 2, "image_size": 32, "rope_theta": 50.0, "hidden_act": "silu"},
            text_config={**sizes, "num_key_value_heads": 2, "vocab_size": 48, "rms_norm_eps": 1e-5},
        )
    ).eval()
    own, state = ours.vision_encoder.state_dict(), {}
    for index in range(2):
        gate, up = own[f"encoder.{index}.mlp.layer_1.weight"].chunk(2)
        names = {"attention_norm": "norm_1", "ffn_norm": "norm_2", "feed_forward.down_proj": "mlp.layer_2"}
        names |= {
            f"attention.{a}_proj": f"mixer.{b}" for a, b in zip("qkvo", ("query", "key", "value", "dense"), strict=True)
        }
        layer = {name: own[f"encoder.{index}.{native}.weight"] for name, native in names.items()}
        layer |= {"feed_forward.gate_proj": gate, "feed_forward.up_proj": up}
        state |= {f"transformer.layers.{index}.{name}.weight": tensor for name, tensor in layer.items()}
    state["patch_conv.weight"] = own["embeddings.patch_embeddings.weight"].view(16, 3, 2, 2)
    theirs.vision_tower.load_state_dict(state | {"ln_pre.weight": own["embeddings.normalization.weight"]})
    names = {"norm": "merger.normalization", "patch_merger.merging_layer": "merger.merging_layer"}
    names |= {"linear_1": "adapter.layer_1", "linear_2": "adapter.layer_2"}
    theirs.multi_modal_projector.load_state_dict({f"{a}.weight": own[f"{b}.weight"] for a, b in names.items()})

    inputs = vision_inputs(ours.config)
    hidden = theirs.vision_tower(**images_of(inputs)).last_hidden_state
    assert_close(features(ours, **inputs), theirs.multi_modal_projector(hidden[0], inputs["image_sizes"]))


def test_no_image_sees_another_or_its_padding(model):
    inputs = vision_inputs(model.config)
    pairs = zip(inputs["pixel_values"], inputs["image_sizes"], strict=True)
    alone = [features(model, image[None, :, :h, :w], None, inputs["input_ids"]) for image, (h, w) in pairs]
    assert_close(features(model, **inputs), torch.cat(alone))


def test_generation_reads_the_images_of_every_row(model, folder):
    inputs = vision_inputs(model.config)
    row, images = inputs["input_ids"][0].tolist(), images_of(inputs)
    prompts = [row[:7], row[7:]]
    new = model.generate(prompts, 3, **images)
    for prompt, tokens, part in zip(prompts, new, (slice(1), slice(1, None)), strict=True):
        logits = model(torch.tensor([prompt + tokens]), **{name: each[part] for name, each in images.items()})
        assert logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == tokens
    wrapped = BlockportForCausalLM.from_pretrained(folder)
    for use_cache in (True, False):
        output = wrapped.generate(**inputs, max_new_tokens=3, use_cache=use_cache)
        assert output[:, -3:].tolist() == model.generate([row], 3, **images)


def test_transformers_and_standalone_code_run_and_save_it(model, folder, tmp_path):
    blockport.convert(folder, tmp_path / "alone", to="blockport", standalone=True)
    code = runpy.run_path(str(tmp_path / "alone" / "modeling_blockport.py"))
    inputs = vision_inputs(model.config)
    for index, kind in enumerate((BlockportForCausalLM, code["BlockportForCausalLM"])):
        wrapped = kind.from_pretrained(tmp_path / "alone")
        assert_close(wrapped(**inputs).logits, model(**inputs))
        wrapped.save_pretrained(tmp_path / str(index))
        assert_close(blockport.load(tmp_path / str(index))(**inputs), model(**inputs))


@pytest.mark.parametrize("token", [None, 1000])
def test_the_image_token_need_not_be_a_word_and_every_weight_learns(token):
    model = blockport.ModelConfig.parse(vision_config(image_token_index=token)).get_layer()
    inputs = vision_inputs(model.config)
    model.loss(**inputs).backward()
    assert [name for name, each in model.named_parameters() if each.grad is None] == []
    assert [name for name, _ in model.named_parameters()] == list(model.config.tensors())
    assert len(model.generate(inputs["input_ids"], 2, **images_of(inputs))[0]) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": torch.tensor([[1, IMAGE_TOKEN]])}, r"need 10 image tokens \(\[4, 2, 4\]\).* 1 times"),
        ({"pixel_values": torch.zeros(3, 8, 8)}, "pixel_values must be a tensor of shape"),
        ({"pixel_values": torch.zeros(3, 3, 17, 18, dtype=torch.uint8)}, "normalised floats"),
        ({"pixel_values": None}, "without pixel_values"),
        ({"image_sizes": [(8, 18)]}, "for each of the 3 images"),
        ({"image_sizes": [(8, 18), (8, 19), (8, 18)]}, "width of at most 18"),
        ({"image_sizes": [(8, 18), (4, 18), (8, 18)]}, "4 by 18 pixels is too small"),
    ],
)
def test_wrong_images_are_refused(model, change, message):
    with pytest.raises(UsageError, match=message):
        model(**vision_inputs(model.config) | change)


def test_a_text_model_refuses_images_and_is_stored_without_the_key(model, tmp_path):
    config = vision_config()
    seeing = config.pop("vision_encoder")["blocks"]
    with pytest.raises(UsageError, match="no vision encoder"):
        blockport.load(perturbed(config, tmp_path / "text"))(**vision_inputs(model.config))
    stored = (tmp_path / "text" / "config.json").read_text()
    assert '"vision_encoder"' not in stored
    assert '"causal"' not in stored
    with pytest.raises(ConfigError, match="only in a block of `vision_encoder`"):
        blockport.ModelConfig.parse(config | {"blocks": seeing})


def test_the_embedding_scale_is_folded_into_the_adapter_too(tmp_path):
    config = vision_config() | {"embeddings": {"vocab_size": 48, "embedding_scale": 3.0}}
    source = read_checkpoint(perturbed(config, tmp_path / "model"))
    before, after = (load_model(each, "cpu", None, None) for each in (source, fold_embedding_scale(source)))
    assert after.config.embeddings.embedding_scale == 1
    assert_close(after(**vision_inputs(source.config)), before(**vision_inputs(source.config)))


def test_a_text_format_refuses_it_and_an_edit_carries_it(tmp_path):
    folder = write_vision(tmp_path / "model")
    for target in ("hf:llama", "fast-llm-0.3"):
        with pytest.raises(UnsupportedTargetError, match="vision encoder"):
            blockport.convert(folder, tmp_path / "text", to=target)
    blockport.edit(folder, tmp_path / "edited", drop_blocks=[1])
    before, after = blockport.load(folder), blockport.load(tmp_path / "edited")
    assert_close(after.vision_encoder.state_dict(), before.vision_encoder.state_dict(), rtol=0, atol=0)
    text = {key: value for key, value in vision_config().items() if key != "vision_encoder"}
    (tmp_path / "text.json").write_text(json.dumps(text))
    with pytest.raises(UsageError, match="the config has none"):
        blockport.edit(folder, tmp_path / "lost", config=tmp_path / "text.json")
    blockport.edit(folder, tmp_path / "alone", config=tmp_path / "text.json", text_only=True)
    assert blockport.inspect(tmp_path / "alone").vision_encoder is None
    assert not blockport.diff(folder, tmp_path / "alone", text_only=True).differs


def test_the_manuals_example_runs():
    page = (ROOT / "docs" / "vision.md").read_text()
    config, code = (re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1] for language in ("yaml", "python"))
    example = {"model": blockport.ModelConfig.parse(yaml.safe_load(config)).get_layer()}
    exec(code, example)
    assert example["logits"].shape == (1, 14, 1000)
    assert len(example["new_tokens"][0]) == 8


def test_an_edit_says_that_it_changes_how_images_are_read(tmp_path):
    config = short_config(source := write_vision(tmp_path / "source"))
    assert "query_layer" not in config["vision_encoder"]["blocks"]["image"]["mixer"]

    def warnings(**options):
        return " ".join(blockport.edit(source, tmp_path / "edited", dry_run=True, **options).warnings)

    assert warnings(config=config) == warnings(drop_blocks=[1]) == ""
    assert "image token, 47, is no longer" in warnings(vocab_size=47)
    config["vision_encoder"]["num_blocks"] += 1
    assert "changes the vision encoder" in warnings(config=config)
