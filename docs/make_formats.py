"""Rewrites the tables of formats.md, by asking each writer about a tiny model of each kind."""

import re
import tempfile
from pathlib import Path
from typing import Any

import blockport
from blockport.converters.formats import registry
from blockport.converters.formats.huggingface.families import READABLE, STOCK, WRITABLE, vision

PAGE = Path(__file__).with_name("formats.md")
# The Hugging Face targets share one column, and a new model has no optimizer state to resume from.
COLUMNS = [
    name
    for name, target in registry.targets().items()
    if name.partition(":")[0] != "hf" and target.optimizer != "required"
]

_MLP = {"intermediate_size": 32, "gated": True}
_ATTENTION = {"type": "attention", "heads": 4, "head_groups": 2, "rotary": {"type": "default"}}
_CONVOLUTION = {"convolution_layer": {"bias": {"enabled": True}}}
_STEPS = {**_CONVOLUTION, "dt_layer": {"bias": {"enabled": True}}}
_MAMBA = {"type": "mamba", **_STEPS}
_INNER_NORMS = {name: {"type": "rms_norm"} for name in ("dt_norm", "b_norm", "c_norm")}
_LATENT = {"type": "latent_attention", "normalization": {"epsilon": 1e-6, "type": "rms_norm"}}
_SSD = {"type": "ssd", "head_size": 8, **_STEPS}


def _hybrid(mixer: dict[str, Any], attention: dict[str, Any] = _ATTENTION) -> list[dict[str, Any]]:
    return [{"mixer": mixer, "mlp": _MLP}, {"mixer": attention, "mlp": _MLP}]


MODELS: dict[str, list[dict[str, Any]]] = {
    "Attention": _hybrid(_ATTENTION)[:1],
    "Attention with a window in some blocks": _hybrid(_ATTENTION | {"window_size": 8})[::-1],
    "Attention with experts": [
        {"mixer": _ATTENTION, "mlp": _MLP | {"type": "moe", "experts": 4, "experts_per_token": 2}}
    ],
    "`mamba` alone": [{"mixer": _MAMBA}],
    "`ssd` alone": [{"mixer": _SSD}],
    "Attention and `mamba`": _hybrid(_MAMBA),
    "The same, with inner norms and no rotary": _hybrid(
        _MAMBA | _INNER_NORMS, _ATTENTION | {"rotary": {"type": "none"}}
    ),
    "Attention and `mamba_2`": _hybrid({"type": "mamba_2", "d_inner": 32, "d_xb": 16, **_STEPS}),
    "Attention and `discrete_mamba_2`": _hybrid(
        {"type": "discrete_mamba_2", "n_qk_heads": 2, "n_v_heads": 2, **_CONVOLUTION}
    ),
    "Attention and `ssd`": _hybrid(_SSD),
    "Attention and `gdn`": _hybrid({"type": "gdn"}),
    "Attention with an output gate and query and key norms, and `gdn`": _hybrid(
        {"type": "gdn"},
        _ATTENTION | {"query_norm": {"type": "rms_norm"}, "key_norm": {"type": "rms_norm"}, "output_gate_layer": {}},
    ),
    "`latent_attention`": [{"mixer": _LATENT | {"rotary": {"type": "default"}}, "mlp": _MLP}],
    "`latent_attention` and `kda`": _hybrid({"type": "kda", "normalization": {"activation": "sigmoid"}}, _LATENT),
    "Attention and `kda`": _hybrid({"type": "kda"}),
    "Attention with query and key norms, and `gated_convolution`": _hybrid(
        {"type": "gated_convolution"},
        _ATTENTION | {"query_norm": {"type": "rms_norm"}, "key_norm": {"type": "rms_norm"}},
    ),
    "Attention and `ssd` in `parallel`": [
        {"mixer": {"type": "parallel", "mixers": {"attention": _ATTENTION, "ssd": _SSD}}, "mlp": _MLP}
    ],
    "`stochastic`": [{"mixer": {"type": "stochastic", "mixers": {"a": _ATTENTION, "g": {"type": "gdn"}}}, "mlp": _MLP}],
}


def _row(name: str, blocks: list[dict[str, Any]]) -> list[str]:
    norm = {"normalization": {"type": "rms_norm"}}
    named = {f"block_{number}": block | norm for number, block in enumerate(blocks)}
    config = {"hidden_size": 32, "embeddings": {"vocab_size": 16}, "add_linear_biases": False, "head": norm}
    with tempfile.TemporaryDirectory() as folder:
        blockport.init(config | {"blocks": named, "block_pattern": list(named)}, Path(folder, "model"))
        targets = blockport.inspect(Path(folder, "model")).targets
    types = [target.removeprefix("hf:") for target, fit in targets.items() if fit.fits and target.startswith("hf:")]
    return [name, *("yes" if targets[target].fits else "no" for target in COLUMNS), _names(types) or "none"]


def _names(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(*rows: list[str]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def page() -> str:
    tables = {
        "models": _table(
            ["The model has", *map("`{}`".format, COLUMNS), "`hf:TYPE`"], *(_row(*each) for each in MODELS.items())
        ),
        "types": _table(
            ["`model_type`", "Read", "Written"],
            [
                _names(STOCK),
                "yes",
                "By `hf` or `hf:TYPE`. These are the *stock* types, which transformers has built in",
            ],
            [_names(name for name in WRITABLE if name not in STOCK), "yes", "By `hf:TYPE`"],
            [_names(name for name in READABLE if name not in WRITABLE), "yes", "no"],
            [_names(vision.STOCK), "yes, [with a Pixtral encoder](vision.md)", "By `hf` or `hf:TYPE`"],
            [_names(name for name in vision.WRITABLE if name not in vision.STOCK), "yes", "By `hf:TYPE`"],
            [_names(name for name in vision.READABLE if name not in vision.WRITABLE), "yes", "no"],
        ),
    }
    return re.sub(r"(<!-- (\w+) -->\n\n)(\|.*\n)*", lambda match: match[1] + tables[match[2]], PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
