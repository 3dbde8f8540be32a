"""The folders of the original `mamba_ssm` package."""

import json

import pytest
import torch
from torch.nn import functional as F

import blockport
from support.hub_models import INPUT_IDS, assert_close, assert_loads_as, build, config_of, logits_of, pretrained

SSM = {
    "mamba": {"d_state": 7, "d_conv": 3, "dt_rank": 5, "bias": True},
    "mamba2": {"layer": "Mamba2", "d_state": 7, "d_conv": 3, "headdim": 16, "ngroups": 2, "chunk_size": 8},
}
ATTENTION = {"causal": True, "num_heads": 4, "num_heads_kv": 2, "head_dim": 10, "rotary_emb_dim": 6, "d_conv": 3}


def twin(name):
    """The same model in transformers, whose config has the padded vocabulary."""
    return build(name, vocab_size=104, layer_norm_epsilon=1e-5, tie_word_embeddings=True)


def save(folder, name, state, **settings):
    folder.mkdir()
    config = {"d_model": 48, "n_layer": 3, "vocab_size": 97, "ssm_cfg": SSM[name], **settings}
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(
        {key.replace("embeddings.", "embedding."): each for key, each in state.items()}, folder / "pytorch_model.bin"
    )
    return folder


@pytest.mark.parametrize("name", SSM)
def test_a_pure_model_becomes_its_stock_type(name, tmp_path):
    model = twin(name)
    source = save(tmp_path / "source", name, model.state_dict())
    assert_loads_as(source, logits_of(model))
    blockport.convert(source, tmp_path / "out", to="hf")
    assert (config_of(tmp_path / "out")["model_type"], config_of(tmp_path / "out")["vocab_size"]) == (name, 104)
    assert_close(logits_of(pretrained(tmp_path / "out")), logits_of(model))


def attend(x, weights, interleaved):
    qkv = F.linear(x, weights["in_proj.weight"], weights["in_proj.bias"]).mT
    qkv = F.conv1d(qkv, weights["conv1d.weight"], weights["conv1d.bias"], padding=2, groups=80)[..., :-2].mT
    q, k, v = (part.unflatten(2, (-1, 10)).transpose(1, 2).clone() for part in qkv.split([40, 20, 20], -1))
    angles = torch.arange(x.size(1))[:, None] * 1e4 ** (-torch.arange(0, 6, 2) / 6)
    first, second = ([0, 2, 4], [1, 3, 5]) if interleaved else ([0, 1, 2], [3, 4, 5])
    for each in (q, k):
        turned = torch.complex(each[..., first], each[..., second]) * torch.polar(torch.ones(()), angles)
        each[..., first], each[..., second] = turned.real, turned.imag
    y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return F.linear(y.transpose(1, 2).flatten(2), weights["out_proj.weight"], weights["out_proj.bias"])


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_hybrid_with_attention_and_mlps(interleaved, tmp_path):
    model = twin("mamba2")
    shapes = {"in_proj": (80, 48), "conv1d": (80, 1, 3), "out_proj": (48, 40)}
    mixer = {f"{name}.weight": 0.2 * torch.randn(shape) for name, shape in shapes.items()}
    mixer |= {f"{name}.bias": 0.2 * torch.randn(shape[0]) for name, shape in shapes.items()}
    state = {name: tensor for name, tensor in model.state_dict().items() if ".1.mixer." not in name}
    state |= {f"backbone.layers.1.mixer.{name}": tensor for name, tensor in mixer.items()}
    with torch.no_grad():
        hidden = model.backbone.embeddings(INPUT_IDS)
        for index, layer in enumerate(model.backbone.layers):
            x = layer.norm(hidden)
            hidden = hidden + (attend(x, mixer, interleaved) if index == 1 else layer.mixer(x))
            mlp = {
                "norm2": 1 + torch.randn(48) / 5,
                "mlp.fc1": torch.randn(256, 48) / 7,
                "mlp.fc2": torch.randn(48, 128) / 9,
            }
            state |= {f"backbone.layers.{index}.{name}.weight": tensor for name, tensor in mlp.items()}
            up, gate = F.linear(F.rms_norm(hidden, [48], mlp["norm2"], 1e-5), mlp["mlp.fc1"]).chunk(2, -1)
            hidden = hidden + F.linear(up * F.silu(gate), mlp["mlp.fc2"])
        expected = model.lm_head(model.backbone.norm_f(hidden))

    attention = {**ATTENTION, "rotary_emb_interleaved": interleaved}
    source = save(tmp_path / "source", "mamba2", state, d_intermediate=50, attn_layer_idx=[1], attn_cfg=attention)
    blockport.convert(source, tmp_path / "out", to="blockport")
    assert_loads_as(tmp_path / "out", expected)
    ours, prompt = blockport.load(source), INPUT_IDS[0].tolist()
    (tokens,) = ours.generate([prompt], max_new_tokens=5)
    assert logits_of(ours, torch.tensor([prompt + tokens]))[0, -6:-1].argmax(-1).tolist() == tokens
    with pytest.raises(blockport.UnsupportedTargetError, match="convolution_layer"):
        blockport.convert(source, tmp_path / "fast", to="fast-llm")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ssm_cfg": {"layer": "Mamba3"}}, "found 'Mamba3'"),
        ({"ssm_cfg": {**SSM["mamba2"], "D_has_hdim": True}}, "D_has_hdim"),
        ({"ssm_cfg": {**SSM["mamba2"], "d_ssm": 32}}, "d_ssm"),
        ({"ssm_cfg": {**SSM["mamba2"], "novel": 1}}, "ssm_cfg.novel"),
        ({"attn_layer_idx": [1], "attn_cfg": {"num_heads": 4}}, "causal: expected true"),
        ({"attn_layer_idx": [1], "attn_cfg": {**ATTENTION, "mlp_dim": 256}}, "mlp_dim"),
    ],
)
def test_options_without_a_counterpart_are_refused(settings, message, tmp_path):
    with pytest.raises(blockport.ConfigError, match=message):
        blockport.inspect(save(tmp_path / "source", "mamba2", {}, **settings))
