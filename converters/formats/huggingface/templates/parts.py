"""These are the templates of layers that several families have."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from blockport.converters.formats.huggingface.templates.keys import Keys, Place, Setting, Template, key, named

ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_accurate": "gelu",
    "gelu_python_tanh": "gelu",
    "gelu": "gelu_exact",
    "gelu_python": "gelu_exact",
    "relu": "relu",
    "relu2": "squared_relu",
    "sigmoid": "sigmoid",
    "linear": "identity",
    "identity": "identity",
}
QKV = ("query", "key", "value")
_NO_LIMIT = 3e38
"""This stands in for infinity beside a lower limit. It is about the largest float32, so more is no limit too."""


def activation(name: str = "hidden_act", default: str = "silu") -> Setting:
    return named(name, default, ACTIVATIONS)


def rms_norm(name: str, default: float) -> Template:
    return {"type": "rms_norm", "epsilon": key(name, default)}


def biases(layers: Iterable[str], enabled: Setting | bool) -> Template:
    return {f"{layer}_layer.bias.enabled": enabled for layer in layers}


def dropout(name: str, default: float = 0.0) -> Setting:
    return key(name, default, nullable=True)


def attention(heads: int, groups: int | None, bias: Setting | bool = False, **others: Any) -> Template:
    return {
        "type": "attention",
        "heads": key("num_attention_heads", heads),
        "head_groups": key("num_key_value_heads", groups, nullable=True),
        "head_size": key("head_dim", None),
        "dropout": dropout("attention_dropout"),
        **biases((*QKV, "dense"), bias),
        **others,
    }


def mlp(size: int, bias: Setting | bool = False, **others: Any) -> Template:
    return {
        "type": "mlp",
        "intermediate_size": key("intermediate_size", size),
        "gated": True,
        "activation": activation(),
        "layer_1.bias.enabled": bias,
        "layer_2.bias.enabled": bias,
        **others,
    }


def experts(size: int, count: Setting, routing: str) -> Template:
    return {
        "type": "moe",
        "intermediate_size": key("intermediate_size", size),
        "gated": True,
        "activation": activation(),
        "experts": count,
        "experts_per_token": key("num_experts_per_tok", 2),
        "routing": routing,
        "auxiliary_loss_coefficient": key("router_aux_loss_coef", 0.001, nullable=True),
    }


def with_and_without_experts(
    mixers: Mapping[str, Template], dense: Template, sparse: Template, **block: Any
) -> dict[str, Template]:
    """Make two blocks of each mixer. The name of the one with the `sparse` MLP ends in `_experts`."""
    mlps = {"": dense, "_experts": sparse}
    return {name + end: {"mixer": mixer, "mlp": mlps[end], **block} for name, mixer in mixers.items() for end in mlps}


def expanded(name: str, hidden_size: int, hidden_key: str = "hidden_size", default: int = 2) -> Setting:
    """Describe an inner width that is a multiple of the model's. transformers takes only whole multiples."""
    return Setting(
        lambda keys: int(keys.positive(name, default) * keys.count(hidden_key, hidden_size)),
        lambda place: {name: max(place.value // place.hidden_size, 1)},
    )


def step_rank(name: str) -> Setting:
    return Setting(lambda keys: None if keys.get(name) == "auto" else keys.get(name), lambda place: {name: place.value})


def step_limits(name: str) -> Template:
    """Infinity is bare in files of version 4 and an object in those of version 5, and neither reads the other's."""

    def read(keys: Keys, index: int) -> Any:
        limits = keys.typed(name, list, [0.0, math.inf])
        if len(limits) != 2:
            raise keys.refuse(
                name, f"expected a lower and an upper limit, found {limits!r:.80}", "Write a list of two numbers"
            )
        return None if index and limits[index] in (math.inf, {"__float__": "Infinity"}) else limits[index]

    def write(place: Place) -> dict[str, Any]:
        low, high = place.section["min_step_size"], place.section["max_step_size"]
        return {name: [low, high or _NO_LIMIT]} if low or high else {}

    def read_upper(keys: Keys) -> Any:
        high = read(keys, 1)
        return None if isinstance(high, int | float) and high >= _NO_LIMIT else high

    return {"min_step_size": Setting(lambda keys: read(keys, 0), write), "max_step_size": Setting(read_upper, write)}


def mamba_1(bias: Setting, convolution_bias: Setting, /, **others: Any) -> Template:
    return {
        "type": "mamba",
        **biases(("x", "z", "output"), bias),
        "convolution_layer.bias.enabled": convolution_bias,
        "dt_layer.bias.enabled": True,
        **others,
    }


def ssd(bias: Setting, convolution_bias: Setting, /, **others: Any) -> Template:
    return {
        "type": "ssd",
        **biases(("z", "x", "b", "c", "dt", "output"), bias),
        "convolution_layer.bias.enabled": convolution_bias,
        **others,
    }


def ssd_head_size(name: str, default: int | None, heads: str, usual_heads: int, inner: Setting) -> Setting:
    """These configs state the heads' size, their number and the inner width, and the three must agree."""

    def read(keys: Keys) -> int:
        with keys.checking():
            width = inner.read(keys)
        count = keys.count(heads, usual_heads)
        size = width // count if keys.get(name, default or "auto") == "auto" else keys.count(name, default or 1)
        if size * count != width:
            raise keys.refuse(
                heads,
                f"expected {count} heads of size {size} to fill the inner width, which is {width}",
                "Make the number of heads, their size and the width agree",
            )
        return size

    def write(place: Place) -> dict[str, Any]:
        return {name: place.value, heads: place.section["d_inner"] // place.value}

    return Setting(read, write)


def padded_vocabulary(size: int, multiple: int) -> Setting:
    """Describe a vocabulary that is padded to a multiple. The extra rows give logits too, so they are kept."""

    def read(keys: Keys) -> int:
        step = keys.count("pad_vocab_size_multiple", multiple)
        return round_up(keys.count("vocab_size", size), step)

    return Setting(read, lambda _: {})


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step
