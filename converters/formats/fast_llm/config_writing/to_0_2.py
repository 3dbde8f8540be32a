"""This module translates the named blocks of 0.3 to the one `transformer` and one `ssm` section of the last 0.2."""

from blockport.converters.core.draft import DEFAULT, Draft, leaves
from blockport.converters.core.log import IMPLIED
from blockport.converters.core.settings import keyless_architecture
from blockport.converters.formats.fast_llm.config_writing.limits import first_windowed_block
from blockport.converters.formats.fast_llm.versions import legacy_keys
from blockport.converters.formats.fast_llm.versions.dialects import EXTRA_KEYS
from blockport.converters.formats.fast_llm.versions.sections import blocks, is_attention, walk
from blockport.model.config import ModelConfig
from blockport.model.config.ssm import SSMConfig

_LETTERS = {kind: letter for letter, kind in legacy_keys.MIXER_TYPES.items()}
_SSM_FIELDS = (
    *("type", "d_inner", "state_size", "d_xb", "dt_rank", "repeat_kv_before_conv"),
    *("n_qk_heads", "n_v_heads", "chunk_size", "convolution_layer.kernel_size", "convolution_layer.activation"),
)
_SSM_LAYERS = (
    "z_layer",
    "x_layer",
    "b_layer",
    "c_layer",
    "dt_input_layer",
    "dt_layer",
    "convolution_layer",
    "output_layer",
)


def _reverse(names: dict[str, str]) -> dict[str, str]:
    return {new: old for old, new in names.items()}


def to_0_2(model: Draft, config: ModelConfig, training: set[str]) -> Draft:
    """Merge the blocks, which may differ only in training options and windows.

    `training` names the source settings that matter only to training.
    """
    result = model.new()
    transformer = result.section("transformer")
    named = {name: block for name, (_, block) in zip(config.blocks, blocks(model), strict=True)}
    _layout(model, result, named, config)

    for name, block in named.items():
        section, mixer = model.new(), config.blocks[name].mixer
        block.rename({"normalization": "normalization", "dropout": "hidden_dropout"}, section)
        _normalization(section.section("normalization"))
        _mlp(block.section("mlp"), section)
        if is_attention(block.section("mixer")):
            _attention(block.section("mixer"), section)
        elif isinstance(mixer, SSMConfig) and "ssm" not in result:
            _ssm(block.section("mixer"), result.section("ssm"), mixer)
        for suffix, path in legacy_keys.INIT_SUFFIXES.items():
            if path.startswith("mlp") or not isinstance(mixer, SSMConfig):
                _initialization(block, f"{path}.weight", section, suffix, config)
        _initialization(block, "mlp.router.weight", section, "", config)
        _unite(transformer, section)
    transformer.default("num_attention_heads", 1)  # It must divide hidden_size even where there is no attention.

    model.default("embeddings_layer.position_embeddings.enabled", False)
    _initialization(model, "embeddings_layer.word_embeddings", result, "_embed", config)
    if "init_method_std" in transformer:  # It was set for the router alone, and must not reach the embeddings.
        result.default("init_method_std_embed", config.hidden_size**-0.5)
    model.rename(_reverse(legacy_keys.MODEL), result)
    model.rename({f"embeddings_layer.{key}": key for key in ("hidden_size", "full_precision_residual")}, transformer)
    model.rename({"decoder.num_blocks": "num_layers", "peft": "peft"}, transformer)
    for key in model.section("output_layer.normalization"):
        if model.get(head := f"output_layer.normalization.{key}") == transformer.get(f"normalization.{key}"):
            transformer.credit(f"normalization.{key}", model.sources(head))
    _drop_the_rest(model, result, training)
    return result


def _layout(model: Draft, result: Draft, named: dict[str, Draft], config: ModelConfig) -> None:
    letters = {name: _LETTERS[block.get("mixer.type")] for name, block in named.items()}
    uses, sources = config.uses(), model.sources("decoder.pattern")
    if set(letters.values()) != {"t"}:
        result.set(
            "hybrid_block_layout", [letters[name] for name in config.layout], "One entry for each layer.", sources
        )
        if config.prediction_blocks:
            result.set(
                "default_mtp_type", letters[config.prediction_blocks[0]], None, model.sources("prediction_blocks")
            )
    if any(use.config.lr_scale != 1 for use in uses):
        origins = [source for block in named.values() for source in block.sources("lr_scale")]
        result.set("transformer.per_layer_lr_scale", [None, *(use.config.lr_scale for use in uses)], None, origins)
    if first := first_windowed_block(config):
        result.set("transformer.max_window_layers", first, "The first block with a window, counted from 1.", sources)
        result.log.warn(
            "The first blocks have no window, which Fast-LLM 0.2 honours only under flash attention. Run this model "
            "with a 16-bit training_dtype: in float32 it would window every block."
        )
    for block in named.values():
        block.drop("lr_scale", DEFAULT)
        result.credit("hybrid_block_layout", block.sources("mixer.type"))


def _unite(transformer: Draft, section: Draft) -> None:
    """The first block that has a setting decides it. What a later one states differently is a training option."""
    for path, leaf in leaves(section.tree):
        key = ".".join(path)
        if transformer.get(key) is None:
            transformer.put(key, leaf)
        elif transformer.get(key) == leaf.value:
            transformer.set(key, leaf.value, None, leaf.sources)
        elif key != "window_size":
            transformer.log.warn(f"The blocks differ in {key}, and Fast-LLM 0.2 has one value: the first block's.")
            section.drop(key, "Fast-LLM 0.2 has one value for all blocks.")


def _normalization(norm: Draft) -> None:
    usual_mean = 0 if norm.get("zero_centered") else 1
    if (norm.get("weight.initialization.type"), norm.get("weight.initialization.mean")) == ("uniform", usual_mean):
        norm.move("weight.initialization.scale", "initialization_range")
    norm.drop(["weight", "bias", "lr_scale"], "Fast-LLM 0.2 cannot express it.")


def _bias(owner: Draft, layer: str) -> tuple[bool, tuple[str, ...]]:
    key = f"{layer}.bias.enabled" if f"{layer}.bias.enabled" in owner else "add_linear_biases"
    return bool(owner.get(key)), owner.sources(key)


def _mlp(mlp: Draft, section: Draft) -> None:
    enabled, sources = _bias(mlp, "layer_1")
    section.set("add_linear_biases", enabled, None, sources)
    mlp.rename(_reverse(legacy_keys.MLP | legacy_keys.EXPERTS), section)
    scale = "layer_1.lr_scale" if mlp.get("type") == "moe" else "lr_scale"
    mlp.move(scale, "mlp_lr_scale", section)


def _attention(mixer: Draft, section: Draft) -> None:
    mixer.rename(_reverse(legacy_keys.ATTENTION), section)
    for layer in ("query_layer", "dense_layer"):
        enabled, sources = _bias(mixer, layer)
        if enabled != section.get("add_linear_biases"):
            # Only the first obeys its own switch, but the other two are written for whoever reads this.
            for name in ("query_layer", "key_layer", "value_layer") if layer == "query_layer" else (layer,):
                section.set(f"{name}.bias.enabled", enabled, "Single biases are now a switch on each layer.", sources)


def _ssm(mixer: Draft, ssm: Draft, config: SSMConfig) -> None:
    mixer.rename({**{key: key for key in _SSM_FIELDS}, "lr_scale": "mamba_lr_scale"}, ssm)
    for layer in (layer for layer in _SSM_LAYERS if hasattr(config, layer)):
        enabled, sources = _bias(mixer, layer)
        ssm.set(
            f"{layer}.bias.enabled",
            enabled,
            "An SSM's biases are now a switch on each layer." if sources else None,
            sources,
        )
    if mixer.get("dt_layer.bias.initialization.type") == "mamba_dt_bias":
        mixer.section("dt_layer.bias.initialization").rename(_reverse(legacy_keys.DT_BIAS), ssm)
    scheme = mixer.section("dt_layer.weight.initialization")
    if ssm.get("type") == "mamba_2" and (size := scheme.get("scale") or scheme.get("value")):
        sources = scheme.sources("scale", "value")
        ssm.set("dt_init", "random" if scheme.get("type") == "uniform" else "constant", None, scheme.sources("type"))
        ssm.set("dt_scale", round(size * ssm.count("dt_rank", 1) ** 0.5, 12), None, sources)
        mixer.drop("dt_layer.weight.initialization", "Fast-LLM 0.2 cannot express it.")


def _initialization(owner: Draft, parameter: str, section: Draft, suffix: str, config: ModelConfig) -> None:
    scheme = owner.get(f"{parameter}.initialization", {"type": "normal", "std": config.hidden_size**-0.5})
    if scheme["type"] != "normal" or scheme.get("mean"):
        return
    usual = config.hidden_size**-0.5
    if suffix in legacy_keys.DEPTH_SCALED:
        usual /= max(2 * len(config.layout), 1) ** 0.5
    # In a mixture of experts, the router's `init_method_std` would otherwise reach these too.
    pinned = legacy_keys.INIT_SUFFIXES if "mlp.router.weight.initialization" in owner else ()
    for bound in ("std", "min", "max"):
        sources = owner.sources(f"{parameter}.initialization.{bound}")
        if bound in scheme and (bound != "std" or sources or scheme["std"] != usual or suffix in pinned):
            section.set(f"init_method_{bound}{suffix}", scheme[bound], None, sources)
    owner.log.keep(owner.sources(f"{parameter}.initialization.type"), IMPLIED, "Fast-LLM 0.2 has only this scheme.")
    owner.drop(f"{parameter}.initialization", DEFAULT)


def _drop_the_rest(model: Draft, result: Draft, training: set[str]) -> None:
    """Only what is said again elsewhere in the result, and training options of single layers, can be left."""
    kept = {source for _, leaf in leaves(result.tree) for source in leaf.sources}
    for _, section in walk(model):
        for key in ("initialization", "lr_scale", "dropout", "apply_peft"):
            if lost := [
                source for source in section.sources(key) if source not in kept and not source.endswith("type")
            ]:
                model.log.warn(f"Dropped {lost[0]}, a training option that Fast-LLM 0.2 cannot express.")
    for _, section in walk(model):
        section.drop([key for key in section if key in EXTRA_KEYS], "Fast-LLM 0.2 has no key for it here.")
    implied = list(keyless_architecture(model, result, "Fast-LLM 0.2", training))
    model.log.keep(implied, IMPLIED, "Fast-LLM 0.2 has no separate key for it: the other settings decide it.")
