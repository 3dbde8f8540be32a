"""A model config resolves its defaults, and a mistake in it is named by its path."""

import math

import numpy as np
import pytest
import torch

from blockport.errors import ConfigError
from blockport.model.config import ModelConfig, ParameterConfig


def resolved(block, **options):
    data = {"hidden_size": 16, "embeddings": {"vocab_size": 11}, "blocks": {"a": block}, **options}
    return ModelConfig.parse(data).resolve()


def biases(config):
    names = (name.removeprefix("decoder.0.") for name in config.tensors() if "norm" not in name)
    return {name.removesuffix(".bias") for name in names if name.endswith(".bias")}


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"mixer": {"type": "attention", "window_sise": 4}}, r"blocks\.a\.mixer\.window_sise: .*`window_size`"),
        ({"mixer": {"type": "mamba", "d_xb": 4}}, r"mixer\.d_xb: type `mamba` has no `d_xb`, .* to `mamba_2`"),
        ({"mixer": {"type": "mamba", "conv_kernel_dimension": 4}}, r"convolution_layer\.kernel_size.*migrate-config"),
        ({"mixer": {"heads": 4}}, r"mixer\.type: expected one of .*attention.*found none"),
        ({"mixer": {"type": "mamba", "x_projection_layer": {"bias": {}}}}, r"x_projection_layer\.bias: unknown key"),
        ({"mixer": {"type": "attention", "heads": 4, "head_groups": 3}}, r"heads \(4\) must be a multiple"),
        ({"mixer": {"type": "ssd", "head_size": 5}}, r"d_inner \(32\) must be a multiple of head_size \(5\)"),
        ({"mixer": {"type": "attention", "heads": "4"}}, r"mixer\.heads: should be a valid integer, found '4'"),
        ({"mlp": {"type": "moe", "experts": 3, "shared_experts": 2, "experts_per_token": 2}}, "experts_per_token"),
        ({}, r"blocks\.a: a block needs"),
    ],
)
def test_errors_give_the_path_and_the_remedy(block, message):
    with pytest.raises(ConfigError, match=message):
        resolved(block)


def test_an_unknown_block_name_is_refused():
    with pytest.raises(ConfigError, match="block_pattern: no block is named `aa`; try `a`"):
        resolved({"mlp": {}}, block_pattern=["aa"])


def test_a_mixer_name_that_torch_reserves_is_refused():
    with pytest.raises(ConfigError, match="`train`"):
        resolved({"mixer": {"type": "stochastic", "mixers": {"train": {"type": "mamba"}}}}).get_layer()


def test_defaults_flow_down_and_the_nearest_wins():
    fill = {"weight": {"initialization": {"type": "fill", "value": 3.0}}}
    mixer = {"type": "attention", "init_std": 0.25, "dense_layer": fill}
    config = resolved({"mixer": mixer, "mlp": {"add_linear_biases": True}}, add_linear_biases=False, init_std=0.5)
    tensors = config.tensors()
    assert biases(config) == {"mlp.layer_1", "mlp.layer_2"}
    assert tensors["embeddings.word_embeddings_weight"].initialization.std == 0.5
    assert tensors["decoder.0.mlp.layer_1.weight"].initialization.std == 0.5
    assert tensors["decoder.0.mixer.key.weight"].initialization.std == 0.25
    assert config.get_layer().decoder[0].mixer.dense.weight.eq(3).all()
    assert config.resolve() == config


@pytest.mark.parametrize(
    ("mixer", "layer", "name"),
    [
        ({"type": "attention"}, "value_layer", "value"),
        ({"type": "mamba"}, "convolution_layer", "convolution"),
        ({"type": "mamba"}, "z_layer", "in_proj.z"),
        ({"type": "mamba_2"}, "b_layer", "in_proj.b"),
        ({"type": "mamba_2"}, "dt_layer", "dt_proj"),
        ({"type": "ssd", "head_size": 8}, "c_layer", "in_proj.c"),
    ],
)
def test_each_bias_is_switched_alone(mixer, layer, name):
    def with_bias(enabled):
        config = resolved({"mixer": {**mixer, layer: {"bias": {"enabled": enabled}}}}, add_linear_biases=not enabled)
        assert dict(config.get_layer().named_parameters()).keys() == config.tensors().keys()
        return biases(config)

    assert with_bias(True) == {f"mixer.{name}"}
    assert biases(resolved({"mixer": mixer})) - with_bias(False) == {f"mixer.{name}"}


def test_the_discrete_gate_keeps_its_bias():
    assert biases(resolved({"mixer": {"type": "discrete_mamba_2"}}, add_linear_biases=False)) == {"mixer.in_proj.z"}


def test_learning_rates_multiply_and_zero_freezes():
    mixer = {
        "type": "mamba",
        "lr_scale": 0.5,
        "dt_layer": {"lr_scale": 3.0, "bias": {"lr_scale": 5.0}, "weight": {"weight_decay": 0.7}},
        "x_layer": {"lr_scale": 0.0},
        "d_weight": {"lr_scale": 0.0},
    }
    block = {"lr_scale": 0.25, "mixer": mixer, "mlp": {"lr_scale": 0.0}}
    model = resolved(block, lr_scale=2.0, head={"lr_scale": 0.0}).get_layer()
    names = {parameter: name.removeprefix("decoder.0.") for name, parameter in model.named_parameters()}
    groups = torch.optim.AdamW(model.parameter_groups(lr=8.0, weight_decay=0.1)).param_groups
    found = {names[each]: (group["lr"], group["weight_decay"]) for group in groups for each in group["params"]}
    assert found["mixer.dt_proj.bias"] == (30, 0)
    assert found["mixer.dt_proj.weight"] == (6, 0.7)
    assert found["mixer.out_proj.weight"] == (2, 0.1)
    assert found["mixer.A_log"] == (2, 0)
    assert found["embeddings.word_embeddings_weight"] == (16, 0.1)
    frozen = {name for name in names.values() if name.startswith(("mlp.", "head.", "mixer.in_proj.x.", "mixer.D"))}
    assert set(names.values()) - found.keys() == frozen
    assert {name for parameter, name in names.items() if not parameter.requires_grad} == frozen


def draw(**initialization):
    return ParameterConfig.parse({"initialization": initialization}).get_parameter(5000, 4).detach()


@pytest.mark.parametrize(
    ("initialization", "transform", "low", "high", "mean", "std"),
    [
        ({"type": "fill", "value": 2.5}, None, 2.5, 2.5, 2.5, 0),
        ({"type": "normal", "mean": 1.0, "std": 0.5}, None, -2, 4, 1, 0.5),
        ({"type": "normal", "min": 0.0}, None, 0, 6, 0.399, 0.584),
        ({"type": "normal", "max": 0.0}, None, -6, 0, -0.399, 0.584),
        ({"type": "truncated_normal", "mean": 1.0, "std": 2.0, "cutoff": 1.0}, None, -1, 3, 1, 2 * 0.540),
        ({"type": "uniform", "mean": 1.0, "scale": 3.0}, None, -2, 4, 1, math.sqrt(3)),
        ({"type": "mamba_dt_bias"}, lambda x: x.exp().log1p().log10(), -3, -1, -2, 1 / math.sqrt(3)),
        ({"type": "mamba_dt_bias", "floor": 0.5}, lambda x: x.exp().log1p(), 0.5, 0.5, 0.5, 0),
        ({"type": "decay_rate", "min": 0.0, "max": 2.0}, torch.exp, 0, 2, 1, 1 / math.sqrt(3)),
    ],
)
def test_initialization_has_its_distribution(initialization, transform, low, high, mean, std):
    values = draw(**initialization)
    assert values.isfinite().all()
    values = transform(values) if transform else values
    assert low - 1e-5 <= values.min() <= values.max() <= high + 1e-5
    assert (float(values.mean()), float(values.std())) == pytest.approx((mean, std), abs=0.03)


def test_mamba_a_counts_along_the_state():
    np.testing.assert_allclose(draw(type="mamba_a").exp(), np.tile([1, 2, 3, 4], (5000, 1)), rtol=1e-6)


def test_parameters_follow_torchs_seed():
    first, second = draw(type="normal"), draw(type="normal")
    torch.manual_seed(0)
    assert torch.equal(draw(type="normal"), first)
    assert not torch.equal(first, second)
