"""This module builds the native config from Megatron's settings, and refuses those that the model cannot follow."""

from collections.abc import Collection
from dataclasses import dataclass

from blockport.converters.core.draft import CORRECT_IT, Draft, Leaf, Tree
from blockport.converters.formats.megatron import mixers, mlps
from blockport.converters.formats.megatron.settings import Settings
from blockport.model.config import ModelConfig
from blockport.model.config.base import InvalidConfigError
from blockport.model.config.model import MAX_BLOCKS

PATTERN = "hybrid_layer_pattern"

# Each row has a setting, the values with which it changes nothing, and what the model would need otherwise.
_REFUSED: list[tuple[str, tuple[object, ...], str]] = [
    ("mtp_num_layers", (0,), "prediction heads of Megatron's kind"),
    ("use_mup", (False,), "muP multipliers"),
    ("apply_residual_connection_post_layernorm", (False,), "residual that starts after the norm"),
    ("experimental_attention_variant", ("gated_delta_net",), "such attention"),
    ("position_embedding_type", ("learned_absolute", "rope", "yarn", "none"), "such position embeddings"),
    ("normalization", ("LayerNorm", "RMSNorm"), "such norm"),
    ("heterogeneous_layers_config_path", (), "layers that another file describes"),
    ("heterogeneous_layers_config_encoded_json", (), "layers that another file describes"),
    ("yaml_cfg", (), "settings that another file describes"),
    ("use_legacy_models", (False,), "reader for the models that preceded Megatron Core"),
    ("use_transformer_engine_full_layer_spec", (False,), "reader for Transformer Engine's own layers"),
    ("restore_modelopt_state", (False,), "quantisers of Model Optimizer"),
]
_LETTERS = {
    "M": ("ssd", None),
    "G": ("gdn", None),
    "*": ("attention", None),
    "+": ("latent_attention", None),
    "-": (None, "mlp"),
    "E": (None, "moe"),
}
_SIGNS = {"mixer.A_log": "M", "self_attention.linear_proj.weight": "*", "mlp.router.weight": "E"}


@dataclass(frozen=True)
class _Layer:
    mixer: str | None
    mlp: str | None
    windowed: bool
    rotated: bool

    @property
    def name(self) -> str:
        marks = ["local"] * self.windowed + ["unrotated"] * (not self.rotated)
        mlp = None if self.mixer and self.mlp == "mlp" else self.mlp
        return "_".join(filter(None, (*marks, self.mixer, mlp)))


def read_config(settings: Settings, names: Collection[str], rows: int | None) -> tuple[ModelConfig, Draft]:
    """`names` are those of the tensors, and `rows` is the height of the embeddings, which Bridge does not record."""
    for name, allowed, lacks in _REFUSED:
        settings.require(name, *allowed, lacks=lacks)
    hybrid = bool(settings.raw(PATTERN)) or "decoder.final_norm.weight" in names
    layers = _layers(settings, _hybrid_kinds(settings, names) if hybrid else _gpt_kinds(settings))
    # Before 0.17, the hybrid's layer spec had no place for these norms, whatever the flag said.
    normed = settings.flag("qk_layernorm") and (not hybrid or any("k_layernorm" in name for name in names))
    dropout = settings.take("hidden_dropout", 0.0)
    blocks: Tree = {}
    for layer in dict.fromkeys(layers):
        block: Tree = {"normalization": mixers.norm(settings), "dropout": dropout}
        match layer.mixer:
            case "ssd":
                block["mixer"] = mixers.ssd(settings)
            case "gdn":
                block["mixer"] = mixers.gated_delta_net(settings)
            case "latent_attention":
                block["mixer"] = mixers.latent_attention(settings, windowed=layer.windowed)
            case "attention":
                block["mixer"] = mixers.attention(
                    settings, windowed=layer.windowed, rotated=layer.rotated, normed=normed, hybrid=hybrid
                )
        if layer.mlp:
            block["mlp"] = mlps.experts(settings) if layer.mlp == "moe" else mlps.dense(settings, "ffn_hidden_size")
        blocks[layer.name] = block
    order = ("num_layers", PATTERN, "moe_layer_freq", "linear_attention_freq", "window_attn_skip_freq", "no_rope_freq")
    tree: Tree = {
        "hidden_size": settings.size("hidden_size"),
        "add_linear_biases": Leaf(False),
        "embeddings": {**_embeddings(settings, rows), "dropout": dropout},
        "blocks": blocks,
        "block_pattern": settings.leaf([layer.name for layer in layers], *order),
        "head": {"normalization": mixers.norm(settings)},
        "tied_embedding_weight": _tied(settings),
    }
    draft = Draft(settings.log, tree)
    try:
        return ModelConfig.parse(draft.plain()).resolve(), draft
    except InvalidConfigError as error:
        raise draft.restate(error) from None


def _tied(settings: Settings) -> Leaf:
    if settings.provider:
        return settings.take("share_embeddings_and_output_weights", False)
    untied = "untie_embeddings_and_output_weights"
    return settings.leaf(not settings.flag(untied), untied)


def _embeddings(settings: Settings, rows: int | None) -> Tree:
    tree: Tree = {
        "vocab_size": settings.size("padded_vocab_size", rows),
        "full_precision_residual": settings.take("fp32_residual_connection", False),
    }
    if settings.get("position_embedding_type", "learned_absolute") == "learned_absolute":
        tree["position_embeddings"] = {"enabled": settings.leaf(True, "position_embedding_type")}
        tree["num_position_embeddings"] = settings.size("max_position_embeddings")
    return tree


def _gpt_kinds(settings: Settings) -> list[tuple[str | None, str | None]]:
    depth = settings.count("num_layers", most=MAX_BLOCKS)
    attention = "latent_attention" if settings.flag("multi_latent_attention") else "attention"
    linear, sparse = [False] * depth, [False] * depth
    if settings.raw("experimental_attention_variant"):
        linear = _marked(settings, "linear_attention_freq", depth)
    if settings.optional("num_moe_experts", int):
        sparse = _marked(settings, "moe_layer_freq", depth)
    return [
        ("gdn" if is_linear else attention, "moe" if is_sparse else "mlp")
        for is_linear, is_sparse in zip(linear, sparse, strict=True)
    ]


def _hybrid_kinds(settings: Settings, names: Collection[str]) -> list[tuple[str | None, str | None]]:
    pattern = settings.get(PATTERN, "").replace("|", "")
    if not pattern:  # Up to 0.16, two ratios could stand in for the pattern.
        pattern = "".join(
            next((letter for sign, letter in _SIGNS.items() if f"decoder.layers.{index}.{sign}" in names), "-")
            for index in range(settings.count("num_layers", most=MAX_BLOCKS))
        )
    if unknown := next((letter for letter in pattern if letter not in _LETTERS), None):
        lacks = {"/": "prediction heads of Megatron's kind", "D": "sparse attention"}.get(unknown, "such layer")
        raise settings.refuse(PATTERN, f"it has {unknown!a}, but blockport's model has no {lacks}")
    if len(pattern) > MAX_BLOCKS:
        raise settings.refuse(PATTERN, f"expected at most {MAX_BLOCKS} layers, found {len(pattern)}", CORRECT_IT)
    return [_LETTERS[letter] for letter in pattern]


def _layers(settings: Settings, kinds: list[tuple[str | None, str | None]]) -> list[_Layer]:
    depth = len(kinds)
    windowed, unrotated = [mixers.window(settings) is not None] * depth, [False] * depth
    if windowed[0] and settings.raw("window_attn_skip_freq") is not None:
        windowed = _marked(settings, "window_attn_skip_freq", depth)
    if settings.raw("no_rope_freq"):
        unrotated = _marked(settings, "no_rope_freq", depth)
    return [
        _Layer(mixer, mlp, local and mixer in ("attention", "latent_attention"), not (still and mixer == "attention"))
        for (mixer, mlp), local, still in zip(kinds, windowed, unrotated, strict=True)
    ]


def _marked(settings: Settings, name: str, depth: int) -> list[bool]:
    """Return the layers that a setting marks. It is a list of ones and zeros, or a period that each counts its way."""
    if isinstance(settings.raw(name), list | tuple):
        return list(map(bool, settings.numbers(name, depth)))
    if name == "moe_layer_freq":
        return [index % settings.count(name, 1) == 0 for index in range(depth)]
    last_of_period = [(index + 1) % settings.count(name) == 0 for index in range(depth)]
    return last_of_period if name == "no_rope_freq" else [not last for last in last_of_period]
