"""This module translates 0.2, with one `transformer` section for all layers, to the named blocks of 0.3."""

from collections import Counter
from dataclasses import dataclass

from blockport.converters.core.draft import DEFAULT, Draft
from blockport.converters.formats.fast_llm.config_reading import from_0_2_ssm, layer_ranges
from blockport.converters.formats.fast_llm.config_reading.numbering import block_numbers, is_windowed, layer_scales
from blockport.converters.formats.fast_llm.versions import eras, legacy_keys
from blockport.converters.formats.fast_llm.versions.eras import Provenance
from blockport.model.config.model import MAX_BLOCKS

_BOUNDS = ("std", "min", "max")
_HYBRID_KEYS = ("ssm", "hybrid_block_layout", "default_mtp_type")
_WITHOUT_EFFECT = (
    *("debug_transformer", "debug_transformer_memory", "random_bias_init", "cross_document_attention"),
    *("projection_size", "num_unshared_experts", "ssm_block_type", "type"),
)
_ATTENTION_LAYERS = ("query_layer", "key_layer", "value_layer", "dense_layer")
_MODEL_KEYS = {
    *legacy_keys.MODEL,
    *_HYBRID_KEYS,
    *_WITHOUT_EFFECT,
    *(f"init_method_{bound}_embed" for bound in _BOUNDS),
    *("transformer", "layers", "word_embeddings_layer", "position_embeddings_layer", "output_layer"),
}
_TRANSFORMER_KEYS = {
    *legacy_keys.ATTENTION,
    *legacy_keys.MLP,
    *legacy_keys.EXPERTS,
    *_WITHOUT_EFFECT,
    *_ATTENTION_LAYERS,
    *(f"init_method_{bound}{suffix}" for bound in _BOUNDS for suffix in ("", *legacy_keys.INIT_SUFFIXES)),
    *("num_layers", "hidden_size", "normalization", "peft", "hidden_dropout", "full_precision_residual"),
    *("add_linear_biases", "max_window_layers", "per_layer_lr_scale", "mlp_lr_scale", "layer_1", "layer_2", "router"),
}
_ROTARY_FIELDS = {
    "none": (),
    "default": ("theta", "triton"),
    "llama3": (
        "theta",
        "triton",
        "scale_factor",
        "original_context_length",
        "low_frequency_factor",
        "high_frequency_factor",
    ),
    "yarn": (
        "theta",
        "triton",
        "scale_factor",
        "original_context_length",
        "beta_fast",
        "beta_slow",
        "attention_factor",
    ),
}


def is_0_2(model: Draft) -> bool:
    return any(key in model for key in _MODEL_KEYS - {"output_layer", "type", *legacy_keys.MODEL.values()})


@dataclass(frozen=True)
class _Layer:
    """This holds all that can make one block differ from another."""

    section: Draft
    mixer: str
    windowed: bool
    lr_scale: float | None


def to_0_3(model: Draft, provenance: Provenance) -> Draft:
    for key in ("transformer.mixer", "transformer.mlp", "embeddings_layer"):
        if key in model:
            raise model.refuse(
                key,
                f"this mixes keys of 0.2 and 0.3, as Fast-LLM did for a few hours of {eras.SPLIT_CONFIG}, and that "
                "spelling cannot be read",
                "Rewrite the config in the spelling of one of the two",
            )
    legacy_keys.refuse_unknown(model, _MODEL_KEYS)
    transformer = model.detach("transformer")
    legacy_keys.refuse_unknown(transformer, _TRANSFORMER_KEYS)
    extra = model.count("prediction_heads", 1, 1, MAX_BLOCKS) - 1
    if provenance.partial:  # The depth is the pretrained model's, but these lists give it away.
        if scales := transformer.typed("per_layer_lr_scale", list, []):
            transformer.default("num_layers", max(len(scales) - 1 - extra, 1))
        if layout := model.typed("hybrid_block_layout", list, []):
            transformer.default("num_layers", len(layout))
    depth = transformer.count("num_layers", 12, 0, MAX_BLOCKS)
    if any(key in transformer for key in (*_ATTENTION_LAYERS, "layer_1", "layer_2")):
        provenance.era = "0.2-split"
        provenance.since(eras.SPLIT_CONFIG)

    if isinstance(transformer.get("add_linear_biases"), str):
        provenance.until(eras.SPLIT_CONFIG)

    hybrid = provenance.model_type == "hybrid_ssm" or any(key in model for key in _HYBRID_KEYS)
    ssm = model.detach("ssm")
    mixers = (
        from_0_2_ssm.mixer_types(model, ssm, depth, extra, provenance) if hybrid else ["attention"] * (depth + extra)
    )
    numbers = block_numbers(transformer, ssm if hybrid else None, depth, extra, provenance)
    from_0_2_ssm.drop_unused(ssm, provenance)
    sections = layer_ranges.sections(model, transformer, depth + extra)
    scales = layer_scales(transformer, depth + extra)
    layers = [
        _Layer(section, mixer, mixer == "attention" and is_windowed(section, number, provenance), scales[number])
        for section, mixer, number in zip(sections, mixers, numbers, strict=True)
    ]

    result = _outer_layers(model, transformer, provenance)
    distinct = dict.fromkeys(layers or [_Layer(transformer, "attention", False, None)])
    names = _name({layer: _block(layer, ssm, provenance) for layer in distinct}, result.section("decoder.blocks"))
    sources = model.sources("hybrid_block_layout")
    if len(set(names.values())) > 1:
        sources += transformer.sources("max_window_layers", "per_layer_lr_scale")
    pattern = shortest_period([names[layer] for layer in layers[:depth] or distinct])
    result.set("decoder.type", "pattern")
    reason = "Layers that differ are now named blocks in a pattern." if len(set(names.values())) > 1 else None
    result.set("decoder.pattern", pattern, reason, sources)
    for _, block in () if provenance.partial else result.section("decoder.blocks").sections():
        block.credit("mixer.type", model.sources("hybrid_block_layout"))
    result.set("decoder.num_blocks", depth, None, transformer.sources("num_layers"))
    if extra:
        result.set(
            "prediction_blocks", [names[layer] for layer in layers[depth:]], None, model.sources("default_mtp_type")
        )
    if set(mixers) <= {"attention"}:
        ssm.drop(ssm, "The model has no SSM block.")
    model.drop("default_mtp_type", "The model has no extra prediction heads.")
    model.drop(model, "Without effect.")
    return result


def shortest_period(names: list[str]) -> list[str]:
    size = next(size for size in range(1, len(names) + 1) if names[size:] == names[: len(names) - size])
    return names[:size] if len(names) % size == 0 else names


def _name(blocks: dict[_Layer, Draft], named: Draft) -> dict[_Layer, str]:
    """Give each distinct block a name, and put it into `named`."""
    some_global = any(layer.mixer == "attention" and not layer.windowed for layer in blocks)
    names, seen, counts = {}, dict[str, str](), Counter[str]()
    for layer, block in blocks.items():
        content = repr(block.plain())
        if content not in seen:
            stem = "windowed_attention" if layer.windowed and some_global else layer.mixer
            counts[stem] += 1
            seen[content] = stem if counts[stem] == 1 else f"{stem}_v{counts[stem]}"
            named.put(seen[content], block)
        names[layer] = seen[content]
    return names


def _outer_layers(model: Draft, transformer: Draft, provenance: Provenance) -> Draft:
    """Translate the embeddings and the head, which took several settings from the `transformer` section."""
    result, shared = model.new(), transformer.copy()
    if model.get("use_position_embeddings") is None and transformer.get("rotary.type", "none") == "none":
        model.set("use_position_embeddings", True, "0.2 switched learned positions on where there was no rotary.")
    model.default("tie_word_embeddings", True, "0.2 tied the output matrix by default, and 0.4 does not.")
    model.drop(["word_embeddings_layer", "position_embeddings_layer", "output_layer"], "It had no fields yet.")
    model.rename(legacy_keys.MODEL, result)
    shared.rename({key: f"embeddings_layer.{key}" for key in ("hidden_size", "full_precision_residual")}, result)
    shared.move("hidden_dropout", "embeddings_layer.dropout", result)
    shared.move("peft", "peft", result)
    result.put("output_layer.normalization", _normalization(shared))

    embedding = {bound: f"init_method_{bound}_embed" for bound in _BOUNDS}
    model.rename({key: key for key in embedding.values()}, shared)
    tables = ["embeddings_layer.word_embeddings"]
    tables += ["embeddings_layer.position_embeddings"] * bool(
        result.get("embeddings_layer.position_embeddings.enabled")
    )
    tables += ["output_layer.output_weight"] * (not result.get("output_layer.tied_weight"))
    for table in tables:
        _initialize(result, table, shared, "_embed", provenance)
    return result


def _normalization(transformer: Draft) -> Draft:
    norm = transformer.section("normalization").copy()
    if norm.get("type") == "none":
        norm.drop([key for key in norm if key != "type"], "There is no norm.")
    if spread := norm.typed("initialization_range", float, 0.0):
        scheme = {"type": "uniform", "scale": spread, "mean": 0.0 if norm.get("zero_centered") else 1.0}
        norm.set("weight.initialization", scheme, "Now an initialisation scheme.", norm.sources("initialization_range"))
    norm.drop("initialization_range", DEFAULT)
    return norm


def _initialize(result: Draft, parameter: str, transformer: Draft, suffix: str, provenance: Provenance) -> None:
    """Give one matrix the normal distribution that 0.2 gave it, where that is not today's default."""
    usual = transformer.count("hidden_size", 1024) ** -0.5
    keys = {
        bound: own if transformer.get(own := f"init_method_{bound}{suffix}") is not None else f"init_method_{bound}"
        for bound in _BOUNDS
    }
    std, reason = transformer.typed(keys["std"], float, usual), "Initialisation is now set for each parameter."
    if suffix in legacy_keys.DEPTH_SCALED and not keys["std"].endswith(suffix):
        if provenance.partial and not transformer.sources("num_layers"):
            return
        std /= max(2 * transformer.count("num_layers", 12, 0), 1) ** 0.5
        reason = "0.2 divided this layer's init_method_std by the root of twice the depth; later versions do not."
    bounds = [bound for bound in ("min", "max") if transformer.get(keys[bound]) is not None]
    if std != usual or bounds:
        scheme = result.section(f"{parameter}.initialization")
        scheme.set("type", "normal")
        scheme.set("std", std, reason, transformer.sources(keys["std"]))
        for bound in bounds:
            scheme.set(bound, transformer.get(keys[bound]), None, transformer.sources(keys[bound]))


def _biases(section: Draft) -> tuple[bool, bool]:
    """Tell whether the query, key and value layers have a bias, and whether all layers have one."""
    choice = section.get("add_linear_biases", True)
    if not isinstance(choice, bool) and choice not in ("everywhere", "nowhere", "only_attn_qkv"):
        raise section.refuse(
            "add_linear_biases",
            f"expected true, false, everywhere, nowhere or only_attn_qkv, found {choice!r:.80}",
            "Choose one of these",
        )
    return choice not in (False, "nowhere"), choice in (True, "everywhere")


def _block(layer: _Layer, ssm: Draft, provenance: Provenance) -> Draft:
    section, block = layer.section.copy(), ssm.new()
    legacy_keys.refuse_unknown(section, _TRANSFORMER_KEYS)
    biases = _biases(section)[1], section.sources("add_linear_biases")
    if layer.mixer == "attention":
        block.put("mixer", _attention(section, layer.windowed))
    else:
        block.put("mixer", from_0_2_ssm.typed_mixer(ssm, layer.mixer, section, biases, provenance))
    block.put("mlp", _mlp(section, biases, provenance))
    block.put("normalization", _normalization(section))
    section.move("hidden_dropout", "dropout", block)
    if layer.lr_scale is not None:
        reason = "Each learning-rate scale is now a named block."
        block.set("lr_scale", layer.lr_scale, reason, section.sources("per_layer_lr_scale"))

    for suffix, path in legacy_keys.INIT_SUFFIXES.items():
        if path.startswith("mlp") or layer.mixer == "attention":
            _initialize(block, f"{path}.weight", section, suffix, provenance)
    if block.get("mlp.type") == "moe":
        _initialize(block, "mlp.router.weight", section, "", provenance)
    if (query := block.node("mixer.query_layer")) is not None:
        block.put("mixer.key_layer", query)
    section.drop([key for key in section if key.startswith("init_method")], DEFAULT)
    section.drop(["max_window_layers", "per_layer_lr_scale"], "It makes no block differ from another.")
    section.drop([key for key in section if key in _WITHOUT_EFFECT], "Without effect on the model.")
    for key in ("normalization", "peft", "hidden_size", "num_layers", "full_precision_residual", "add_linear_biases"):
        section.pop(key)  # These live on elsewhere.
    section.drop(section, "No block of this model uses it.")
    return block


def _attention(section: Draft, windowed: bool) -> Draft:
    mixer = section.new()
    mixer.set("type", "attention")
    hidden, heads = section.count("hidden_size", 1024), section.count("num_attention_heads", 8)
    section.default("kv_channels", hidden // heads, "The old default, hidden_size / heads. Later versions use 128.")
    if not windowed:
        section.drop("window_size", "No block has a window.")
    section.rename(legacy_keys.ATTENTION, mixer)

    rotary = mixer.section("rotary")
    kind = rotary.typed("type", str, "")
    if kind in _ROTARY_FIELDS:  # Until June 2025 one class held the fields of all types.
        others = {key for fields in _ROTARY_FIELDS.values() for key in fields} - set(_ROTARY_FIELDS[kind])
        rotary.drop(others, f"Rotary of type {kind} does not use it.")

    section.rename({"query_layer": "query_layer", "dense_layer": "dense_layer"}, mixer)
    section.drop(["key_layer", "value_layer"], "Ignored: query_layer governed the keys and values too.")
    qkv, everywhere = _biases(section)
    sources = section.sources("add_linear_biases")
    mixer.set("add_linear_biases", everywhere, None, sources)
    if qkv != everywhere:
        mixer.default("query_layer.bias.enabled", True, "only_attn_qkv is now a switch on each layer.", sources)
    return mixer


def _mlp(section: Draft, biases: tuple[bool, tuple[str, ...]], provenance: Provenance) -> Draft:
    mlp = section.new()
    section.default("ffn_hidden_size", 4 * section.count("hidden_size", 1024), "The old default, 4 x hidden_size.")
    section.rename(legacy_keys.MLP, mlp)
    mlp.set("add_linear_biases", biases[0], None, biases[1])
    if (first := section.node("layer_1.bias")) is not None:  # In the split spelling it governs both layers.
        mlp.put("layer_1.bias", first)
        mlp.put("layer_2.bias", first)
    section.drop("layer_2", "Ignored: layer_1 governed both layers.")

    scale, sources = section.get("mlp_lr_scale"), section.sources("mlp_lr_scale")
    if isinstance(scale, list):
        if any(each != scale[0] for each in scale):
            section.log.warn(f"Dropped mlp_lr_scale {scale}: later versions have one scale for all experts.")
        scale = scale[0] if scale and all(each == scale[0] for each in scale) else None
    unset = section.get("mlp_lr_scale") in (None, [], [None])
    section.drop("mlp_lr_scale", DEFAULT if unset else "It does not give one scale for the whole MLP.")

    unknown_count = (
        provenance.partial and "num_experts" not in section and any(key in section for key in legacy_keys.EXPERTS)
    )
    if section.count("num_experts", 1) > 1 or unknown_count:
        mlp.set("type", "moe", "Experts are now a type of MLP.", section.sources("num_experts"))
        section.rename(legacy_keys.EXPERTS, mlp)
        if provenance.partial or not biases[1]:
            mlp.set("add_linear_biases", False)
        scaled = ["layer_1.lr_scale", "layer_2.lr_scale"]  # The router has a scale of its own.
    else:
        section.drop("num_experts", DEFAULT)
        scaled = ["lr_scale"]
    for path in scaled if scale is not None else ():
        mlp.set(path, scale, None, sources)
    return mlp
