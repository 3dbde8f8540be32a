"""This module translates 0.4 to the native config. It writes out the defaults, and makes the quirks explicit."""

from blockport.converters.core.draft import DEFAULT, UNSUPPORTED, Draft, Leaf
from blockport.converters.core.log import IMPLIED, TENSORS
from blockport.converters.formats.fast_llm.versions.dialects import EXTRA_KEYS, V0_4
from blockport.converters.formats.fast_llm.versions.eras import Provenance
from blockport.converters.formats.fast_llm.versions.sections import FIXED_BLOCK, blocks, is_attention, parts, walk
from blockport.model.config.base import Variant
from blockport.model.config.mixer import MixerConfig
from blockport.model.config.mlp import MLPBaseConfig
from blockport.model.config.model import MAX_BLOCKS
from blockport.model.config.rotary import RotaryConfig
from blockport.model.config.vision import ENCODER

FUSED_LAYERS = {
    "attention": ("key_layer", "value_layer"),
    "mamba": ("z_layer", "x_layer"),
    "mamba_2": ("z_layer", "x_layer", "b_layer", "c_layer"),
    "discrete_mamba_2": ("z_layer", "x_layer", "b_layer", "c_layer", "a_layer"),
}
"""Fast-LLM stores these layers as one. It obeys the config of the first, and ignores the others."""

_SIZES: dict[str, dict[str, int]] = {
    "attention": {"head_groups": 1, "head_size": 128},
    "mamba": {"d_inner": 2048, "dt_rank": 64},
    "mamba_2": {"d_inner": 2048, "dt_rank": 64, "d_xb": 1024},
    "discrete_mamba_2": {"d_inner": 2048},
}


def to_native(model: Draft, provenance: Provenance) -> Draft:
    """Rewrite `model` in place, and return the settings that the native config has no place for."""
    model.drop("type", "Without effect.")
    model.default("hidden_size", 1024)
    model.default("embeddings.vocab_size", 49152)
    _name_blocks(model, provenance)
    if vision := ENCODER in model and model.section(ENCODER):
        vision.default("hidden_size", 1024)
        _name_blocks(vision, provenance)
    for _, section in list(walk(model)):
        _drop_unset(section)
    extras = _take_extras(model)
    _blocks(model.section("blocks"), provenance, provenance.interleaved, only_causal=True)
    if vision:
        _blocks(vision.section("blocks"), provenance, provenance.interleaved_in_encoder, only_causal=False)
        _mlp(vision.section("adapter"), provenance)
    return extras


def _blocks(named: Draft, provenance: Provenance, interleaved: set[tuple[str, str]], *, only_causal: bool) -> None:
    """The mixers whose rotary pairs neighbouring channels are added to `interleaved`."""
    for name in named:
        block = named.child(name)
        if block.get("type", "decoder") != "decoder":
            raise block.refuse(
                "type",
                f"expected a decoder block, found {block.get('type')!r:.80}",
                "Write `decoder`, or remove this key",
            )
        block.drop("type", "There is only one type of block.")
        for prefix, mixer in parts(block.child("mixer")):
            _mixer(mixer, provenance)
            if not is_attention(mixer):
                continue
            if mixer.typed("causal", bool, True):
                mixer.drop("causal", "Attention is causal by default.")
            elif only_causal:
                raise mixer.refuse("causal", "only causal language models can be converted", UNSUPPORTED)
            if _rotary(mixer.section("rotary"), provenance):
                interleaved.add((name, prefix))
        _mlp(block.section("mlp"), provenance)


def _name_blocks(model: Draft, provenance: Provenance) -> None:
    named = {name: block.tree for name, block in blocks(model)}
    decoder = model.detach("decoder")
    if "blocks" not in decoder and decoder.get("type") != "pattern":
        kind = decoder.get("block.mixer.type", "attention")
        named = {kind if isinstance(kind, str) else FIXED_BLOCK: named[FIXED_BLOCK]}
    if decoder.get("type", "fixed") not in ("fixed", "pattern"):
        raise decoder.refuse(
            "type", f"expected fixed or pattern, found {decoder.get('type')!r:.80}", "Choose one of the two"
        )
    model.tree["blocks"] = dict(named)
    decoder.rename({"pattern": "block_pattern", "num_blocks": "num_blocks"}, model)
    if len(named) == 1 or provenance.partial:
        model.default("block_pattern", list(named))
    model.default("num_blocks", 12)
    depth, pattern = model.count("num_blocks", 12, 0, MAX_BLOCKS), model.typed("block_pattern", list, [])
    for name in pattern if provenance.partial else ():  # The pretrained model defines the blocks that it leaves out.
        model.section("blocks").child(str(name))

    extra = model.count("head.prediction_heads", 1, 1, MAX_BLOCKS) - 1
    if "prediction_blocks" not in model and extra and pattern:
        model.set("prediction_blocks", [pattern[(depth - 1) % len(pattern)]] * extra)
    if extra or model.sources("head.prediction_heads"):
        reason, sources = "Each extra head names its block.", model.sources("head.prediction_heads")
        model.set("prediction_blocks", model.get("prediction_blocks", []), reason, sources)
    model.pop("head.prediction_heads")

    if (scale := decoder.typed("lr_scale", float, 1.0)) != 1:
        for _, block in model.section("blocks").sections():
            reason = "The decoder's scale, multiplied into each block's."
            block.set("lr_scale", scale * block.typed("lr_scale", float, 1.0), reason, decoder.sources("lr_scale"))
    decoder.pop("blocks" if decoder.get("type") == "pattern" or "block" not in decoder else "block")
    decoder.drop(["block", "blocks"], "A decoder of this type does not use it.")
    decoder.drop("lr_scale", DEFAULT)
    model.log.keep(decoder.sources("type"), IMPLIED, "The blocks and their order say it.")
    decoder.pop("type")
    for key in decoder:
        raise decoder.refuse(
            key,
            "unknown key; a decoder has `block`, or `blocks` and `pattern`, and `num_blocks`",
            "Rename or remove it",
        )


def _drop_unset(section: Draft) -> None:
    """Fast-LLM spells an unset option in ways that the native config does not."""
    for key in ("lr_scale", "type", "activation", "softmax_scale_power", "weight", "bias"):
        if isinstance(section.node(key), Leaf) and section.get(key) is None:
            section.drop(key, "Unset.")
    if "initialization" in section and section.get("initialization.type") is None:
        section.drop("initialization", "Unset.")
    if section.get("initialization.type") == "mamba_a":
        section.drop(["initialization.state_size", "initialization.d_inner"], "The tensor's shape says it.")
    if section.get("initialization.type") == "uniform" and section.get("initialization.mean") is None:
        section.drop("initialization.mean", "Unset.")


def _take_extras(model: Draft) -> Draft:
    extras = model.new()
    for path, section in walk(model):
        for key in [key for key in section if key in EXTRA_KEYS]:
            target = extras
            for step in path:
                target = target.child(step)
            section.move(key, key, target)
    return extras


def _guess_type(section: Draft, family: type[Variant], usual: str, provenance: Provenance) -> str:
    """A partial config may set fields of a type that only the pretrained model names."""
    if provenance.partial and "type" not in section:
        fitting = [name for name, variant in family.variants.items() if set(section) <= variant.model_fields.keys()]
        fitting.sort(key=lambda name: family.variants[name] not in V0_4.fields)
        usual = usual if usual in fitting or not fitting else fitting[0]
    section.default("type", usual)
    return section.typed("type", str, usual)


def _mixer(mixer: Draft, provenance: Provenance) -> None:
    kind = _guess_type(mixer, MixerConfig, "attention", provenance)
    for key, value in _SIZES.get(kind, {}).items():
        mixer.default(key, value)
    if kind in FUSED_LAYERS:
        lead, *followers = FUSED_LAYERS[kind]
        mixer.drop(followers, f"Fast-LLM ignores it: {lead} governs the whole fused layer.")
        for follower in followers if lead in mixer else ():
            mixer.put(follower, mixer.section(lead), f"{lead} governed the whole fused layer.")
    if kind == "discrete_mamba_2" and mixer.get("z_layer.bias.enabled") is False:
        mixer.set("z_layer.bias.enabled", True, "Without a fused bias, the gate has one of its own: z_bias.")
    if kind == "stochastic":
        provenance.mixer_names.append(list(mixer.section("mixers")))


def _rotary(rotary: Draft, provenance: Provenance) -> bool:
    """Return whether the weights pair neighbouring channels."""
    interleaved = not rotary.typed("triton", bool, True) or rotary.typed("complex_format", bool, False)
    layout = rotary.sources("triton", "complex_format")
    rotary.drop(["triton", "complex_format"], DEFAULT)
    if _guess_type(rotary, RotaryConfig, "none", provenance) == "none":
        known = {key for variant in RotaryConfig.variants.values() for key in variant.model_fields}
        rotary.drop(known - {"type"}, "There is no rotary.")
        rotary.log.drop(layout, "There is no rotary.")
        return False
    if interleaved:
        reason = "The query and key rows are reordered to the one rotary layout that remains."
        rotary.log.keep(layout, TENSORS, reason)
        rotary.log.note(
            "The source pairs neighbouring channels for rotary (`triton: false`). Its query and key rows are "
            "reordered, head by head, to pair each channel with the one half a head away, as every target does."
        )
    return interleaved


def _mlp(mlp: Draft, provenance: Provenance, usual: str = "mlp") -> None:
    kind = _guess_type(mlp, MLPBaseConfig, usual, provenance)
    if kind == "hybrid_moe":
        _mlp(mlp.section("dense"), provenance)
        _mlp(mlp.section("routed"), provenance, "moe")
        return
    mlp.default("intermediate_size", 4096)
    if kind == "moe":
        for layer in ("layer_1", "layer_2"):
            if mlp.get(f"{layer}.bias.enabled"):
                raise mlp.refuse(
                    f"{layer}.bias.enabled", "Fast-LLM never applied a bias in a mixture of experts", "Remove this key"
                )
            mlp.drop(f"{layer}.bias", "Experts have no biases.")
