"""The configs of published models convert, and agree with transformers once their sizes are shrunk."""

import json
import math

import pytest
import torch
import transformers
from safetensors.torch import save_file

import blockport
import blockport.transformers
from blockport.converters.formats.huggingface.families import STOCK
from blockport.converters.formats.huggingface.reader import family_of
from blockport.converters.formats.huggingface.templates.keys import parse_keys
from blockport.converters.formats.huggingface.templates.tensors import HubTable
from support.checkpoints import FIXTURES, ROOT
from support.hub_models import (
    VOCABULARY,
    assert_close,
    assert_loads_as,
    assert_same_bits,
    config_of,
    logits_of,
    perturb,
    pretrained,
    weights_of,
)

FOLDERS = [shared / "public" / "hub-configs" for shared in (FIXTURES.parent, ROOT.parent / "shared")]
PUBLISHED = {path.stem: path for folder in FOLDERS for path in sorted(folder.glob("*.json"))}
SIZES = {
    **dict.fromkeys(("hidden_size", "n_embd", "d_model"), 32),
    **dict.fromkeys(("num_attention_heads", "n_head"), 4),
    **dict.fromkeys(("head_dim", "attention_head_dim"), 16),
    **dict.fromkeys(("state_size", "ssm_state_size", "mamba_d_state"), 7),
    **dict.fromkeys(("chunk_size", "mamba_chunk_size", "mamba_n_heads", "mamba_num_heads", "mamba_d_head"), 8),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 3),
    **dict.fromkeys(("num_key_value_heads", "num_experts_per_tok", "n_groups"), 2),
    **dict.fromkeys(("sliding_window", "time_step_rank", "mamba_dt_rank", "mamba_head_dim"), 5),
    **dict.fromkeys(("shared_intermediate_size", "moe_shared_expert_intermediate_size"), 28),
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), VOCABULARY - 1),
    "vocab_size": VOCABULARY,
    "intermediate_size": 64,
    "moe_intermediate_size": 20,
    "moe_latent_size": 12,
}
LAYOUTS = ("hybrid_override_pattern", "layers_block_type", "layer_types", "hybrid_block_layout")
RESPELLED = {"transformers_version", "_name_or_path", "auto_map", "dtype", "torch_dtype"}
RESPELLED |= {"rope_scaling", "time_step_limit", "layers_block_type"}


def shrunk(document):
    """Make every size small. A size that is 0 or null stays so, and the first layers hold every kind."""
    depth = 9 if {"attn_layer_period", *LAYOUTS} & document.keys() else 2
    sizes = {**SIZES, "num_hidden_layers": depth, "n_layer": depth}
    document = document | {name: size for name, size in sizes.items() if document.get(name)}
    if "d_xb" in document.get("ssm_cfg", {}):
        document["ssm_cfg"] = document["ssm_cfg"] | {"d_inner": 48, "d_xb": 16, "d_state": 8, "dt_rank": 5}
    return document | {name: document[name][:depth] for name in LAYOUTS if name in document}


def with_random_weights(document, folder):
    """Write a folder of a type that transformers lacks. The tensor names are blockport's, so they prove nothing."""
    family = family_of(document, folder)
    config, _ = family.read(parse_keys(document, "config.json"))
    links = HubTable(config, family.spellings[0]).links
    save_file({name: 0.2 * torch.randn(link.shape) for name, link in links.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_is_read_at_its_full_size(name):
    document = json.loads(PUBLISHED[name].read_text())
    config, _ = family_of(document, name).read(parse_keys(document, name))
    assert config.hidden_size in (document.get(key) for key in ("hidden_size", "n_embd", "d_model"))


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_shrunk_config_converts_and_agrees_with_transformers(name, tmp_path):
    document = shrunk(json.loads(PUBLISHED[name].read_text()))
    (source := tmp_path / "source").mkdir()
    (source / "config.json").write_text(json.dumps(document))
    torch.manual_seed(0)
    if stock := document.get("model_type") in STOCK:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if document.get("time_step_limit") == [0, 1e308]:
            config.time_step_limit = (0.0, math.inf)  # In transformers, clamping to so large a number raises.
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
        perturb(model).save_pretrained(source)
        (source / "config.json").write_text(json.dumps(document))
    else:
        with_random_weights(document, source)
        model = blockport.load(source)
    expected = logits_of(model)

    blockport.convert(source, tmp_path / "native", to="blockport")
    assert_loads_as(tmp_path / "native", expected)
    blockport.convert(tmp_path / "native", back := tmp_path / "back", to="hf")
    assert_close(logits_of(pretrained(back)), expected)
    if stock:
        assert_same_bits(weights_of(back), weights_of(source))
        kept = {key: value for key, value in document.items() if key not in RESPELLED and value is not None}
        kept |= {"model_type": config.model_type, "architectures": [type(model).__name__]}
        if "num_nextn_predict_layers" in kept:
            kept["num_nextn_predict_layers"] = 0  # An export has no extra heads, and promises none.
        assert {key: config_of(back).get(key) for key in kept} == kept
