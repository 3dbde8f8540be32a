"""This module makes the overrides of a partial config reach the blocks of its pretrained model.

0.4 merges a config into the checkpoint's key by key. It then discards `decoder.block` if the decoder is a pattern, and
gives a block that the checkpoint does not name nothing but defaults. In both cases it trains on.
"""

from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from blockport.converters.core.draft import Draft, Leaf, leaves
from blockport.converters.core.option_names import option
from blockport.converters.formats.fast_llm.versions.sections import FIXED_BLOCK, blocks, walk
from blockport.converters.operations.migration.partial import keep_stated
from blockport.converters.operations.migration.pretrained import FIXED_FORMATS, Pretrained, repeat

_LETTERS = {"attention": "t", "mamba": "m2"}
_DEFAULT_TYPES = ("attention", "mlp", "decoder", "layer_norm", "rms_norm", "none")
_SWITCHES = {
    "tie_word_embeddings": "tied_embedding_weight",
    "use_position_embeddings": "embeddings.position_embeddings.enabled",
}
_PREFIX = "model.base_model."


@dataclass
class Overrides:
    stated: Draft
    """This is `base_model` as the config has it."""
    pretrained: Pretrained | None
    """It is None if the checkpoint cannot be read."""
    format: str
    is_hybrid: bool
    has_adapted: bool = False
    """`place` sets this if the checkpoint made it change the overrides."""

    @property
    def has_no_blocks(self) -> bool:
        """This says whether the config is from the time when one `transformer` section served all layers."""
        return "decoder" not in self.stated

    def with_implied_keys(self) -> dict[str, Any]:
        whole = self.stated.copy()
        for key, value in self._implied().items():
            whole.set(key, value)
        return whole.plain()

    def _implied(self) -> dict[str, Any]:
        """Return the old keys that the config left to the checkpoint, but on which the meaning of its own depends."""
        stated, model = self.stated, self.pretrained
        if "decoder.blocks" in stated and "decoder.pattern" not in stated:
            return {"decoder.pattern": self._pattern_by_mixer() or list(stated.copy().section("decoder.blocks"))}
        is_hybrid = self.is_hybrid or "ssm" in stated
        if not self.has_no_blocks or not (is_hybrid or "transformer" in stated or "hybrid_block_layout" in stated):
            return {}
        facts: dict[str, Any] = {"hybrid_block_layout": ["t"]} if is_hybrid else {}
        if model and model.layout:
            layout = repeat(model.layout, stated.count("transformer.num_layers", len(model.layout), 1, 1 << 16))
            letters = [_LETTERS.get(model.mixer_type(name), "t") for name in layout]
            outer = Draft.of(model.outer, stated.log)
            facts |= {"transformer.num_layers": len(layout), "transformer.hidden_size": outer.get("hidden_size")}
            facts |= {old: outer.get(new, False) for old, new in _SWITCHES.items() if model.is_complete}
            for block in (Draft.of(model.blocks[name], stated.log) for name in dict.fromkeys(layout)):
                facts["transformer.num_experts"] = block.get("mlp.experts")
                if block.get("mixer.type") == "mamba":
                    facts |= {"hybrid_block_layout": letters, "ssm.d_xb": block.get("mixer.d_xb")}
                    facts["ssm.dt_rank"] = block.get("mixer.dt_rank")
        return {key: value for key, value in facts.items() if value is not None and key not in stated}

    def _pattern_by_mixer(self) -> list[str] | None:
        """Return the checkpoint's layers as `t` and `m2`, if the config calls its blocks that, as Apriel's did."""
        model = self.pretrained
        letters = [_LETTERS.get(model.mixer_type(name), name) for name in model.layout] if model else []
        return letters if set(self.stated.copy().section("decoder.blocks")) <= set(letters) else None

    def place(self, base_model: Draft) -> dict[str, str]:
        """Cut a migrated `base_model` down to the overrides, put them into blocks, and return what is left to do."""
        implied = self._implied()
        _forget(base_model, {_PREFIX + key for key in implied})
        pattern = base_model.typed("decoder.pattern", list, [FIXED_BLOCK])
        mixers = {name: block.get("mixer", {}) for name, block in blocks(base_model)}
        self._unset_scales(base_model)
        keep_stated(base_model)
        if self.pretrained is None:
            return self._list_unplaced(base_model, implied)
        if not any(f"decoder.{key}" in base_model for key in ("block", "blocks", "pattern")):
            return {}
        decoder, to_do = base_model.section("decoder"), {}
        before = decoder.plain()
        if not self.has_no_blocks and _needs_no_move(decoder, self.pretrained):
            for name, block in blocks(base_model):
                _name_types(block, self.pretrained.blocks.get(name, {}))
        elif "decoder.pattern" in implied and not self._pattern_by_mixer():
            names = ", ".join(dict.fromkeys(self.pretrained.layout))
            advice = f"0.4 uses only the blocks that the pretrained model names: {names}. Rename this key's block."
            to_do = dict.fromkeys(decoder.sources("blocks"), advice)
        else:
            to_do = self._move(decoder, pattern, mixers, self.pretrained)
        self.has_adapted = decoder.plain() != before
        return to_do

    def _unset_scales(self, base_model: Draft) -> None:
        """Write out a learning-rate scale that the config sets to null, since the checkpoint's own may be 0."""
        for _, block in blocks(base_model):
            experts = block.get("mlp.type") == "moe"
            in_mlp = ["mlp.layer_1.lr_scale", "mlp.layer_2.lr_scale"] if experts else ["mlp.lr_scale"]
            for old, paths in (("transformer.per_layer_lr_scale", ["lr_scale"]), ("transformer.mlp_lr_scale", in_mlp)):
                for path in paths if old in self.stated else ():
                    block.default(path, None, "It overrides any scale that the pretrained model has.", [_PREFIX + old])

    def _list_unplaced(self, base_model: Draft, implied: dict[str, Any]) -> dict[str, str]:
        remedy = f"Migrate the old config again with {option('pretrained')}, naming the converted checkpoint."
        to_do = {}
        if "hybrid_block_layout" in implied:
            if "decoder.pattern" not in base_model and "decoder.blocks.attention" in base_model:
                base_model.put("decoder.block", base_model.detach("decoder.blocks").child("attention"))
                base_model.pop("decoder.type")
            for path, _ in leaves(self.stated.node("ssm") or {}):
                to_do[f"{_PREFIX}ssm.{'.'.join(path)}"] = f"It is left out, since its blocks are not known. {remedy}"
        if "transformer.init_method_std" in self.stated and "transformer.num_layers" not in self.stated:
            to_do[f"{_PREFIX}transformer.init_method_std"] = (
                f"Each block's output layers scale it by the depth, which is not known, so they lack it. {remedy}"
            )
        if "decoder.block" in base_model and self.format not in FIXED_FORMATS:
            problem = "It is written under decoder.block, which 0.4 discards if the pretrained decoder is a pattern."
            to_do |= dict.fromkeys(base_model.sources("decoder.block"), f"{problem} {remedy}")
        elif self.has_no_blocks:
            problem = "It is written under decoder.blocks, whose names may not be those of the pretrained model."
            to_do |= dict.fromkeys(base_model.sources("decoder.blocks", "decoder.pattern"), f"{problem} {remedy}")
        for path, section in walk(base_model):
            if path[-1:] == ("rotary",) and "type" not in section:
                problem = "0.4 refuses it without the type of the rotary embedding, which is not known."
                to_do |= dict.fromkeys(section.sources(*section), f"{problem} {remedy}")
        return to_do

    def _move(self, decoder: Draft, pattern: list[str], mixers: dict[str, Any], model: Pretrained) -> dict[str, str]:
        """Give each layer its overrides. A block of the checkpoint is split if its layers get different ones."""
        depth = decoder.count("num_blocks", len(model.layout), least=0)
        overrides = dict(blocks(Draft(decoder.log, {"decoder": decoder.copy().tree})))
        if FIXED_BLOCK in decoder:
            pattern, mixers = [FIXED_BLOCK], {FIXED_BLOCK: mixers[pattern[0]]}
        pairs = list(zip(repeat(model.layout, depth), repeat(pattern, depth), strict=False))
        variants = {
            (own, name): self._fit(overrides.get(name, decoder.new()), mixers[name], own, model)
            for own, name in dict.fromkeys(pairs)
        }
        distinct = list({variant.identity: variant for variant in variants.values()}.values())
        stays_fixed = model.is_fixed and len(distinct) == 1 and not distinct[0].replaces_mixer
        names = _name(distinct, model, stays_fixed)
        copies = [each for each in distinct if not stays_fixed and (model.is_fixed or names[each.identity] != each.own)]
        sources = decoder.sources("block", "blocks", "pattern")
        if copies and not model.is_complete:
            problem = "It needs new blocks that copy the pretrained model's, whose weights could not be read."
            return dict.fromkeys(sources, f"{problem} Name a whole checkpoint with {option('pretrained')}.")

        pattern_sources = decoder.sources("pattern")
        decoder.drop(["block", "blocks", "pattern"], "No block of the pretrained model needs it.")
        if stays_fixed:
            decoder.drop("type", "The pretrained decoder has one block.")
            if distinct[0].settings.tree:
                decoder.put(FIXED_BLOCK, distinct[0].settings)
        else:
            decoder.set("type", "pattern", "0.4 reads named blocks only under this type.")
            for each in distinct:
                block = each.whole(model) if each in copies else each.settings.copy()
                block.default("mixer.type", model.mixer_type(each.own))
                decoder.section("blocks").tree[names[each.identity]] = _explained(block, is_copy=each in copies)
            layout = [names[variants[pair].identity] for pair in pairs]
            decoder.set("pattern", layout, "The pretrained model's layers, by their blocks.", pattern_sources)
        for source in sources:
            if source not in (*decoder.sources(*decoder), *pattern_sources):
                decoder.log.warn(f"{source} is dropped: the pretrained model has no mixer that it applies to.")
        if any(each.mixer == {} for each in distinct):
            return {
                f"{_PREFIX}decoder.blocks": "Some layers get another mixer than the pretrained model has. It has only "
                "the settings that the old config stated, and 0.4's defaults differ. Check its sizes and biases."
            }
        return {}

    def _fit(self, override: Draft, mixer: dict[str, Any], own: str, model: Pretrained) -> "_Variant":
        """Fit one block's overrides to the checkpoint's block `own`. `mixer` is the config's, with its defaults."""
        settings, kind, replaces = override.copy(), mixer.get("type"), False
        if "decoder.blocks" in self.stated and not settings.sources("mixer.type"):
            kind = model.mixer_type(own)  # A named block leaves its mixer's type to the checkpoint.
        if kind != model.mixer_type(own):
            replaces = "hybrid_block_layout" in self.stated or bool(settings.sources("mixer.type"))
            if replaces:
                settings.set("mixer.type", kind)
            else:
                settings.pop("mixer")
        elif settings.get("mixer") == {"type": kind} and not settings.sources("mixer"):
            settings.pop("mixer")
        if not replaces:
            _name_types(settings, model.blocks[own])
            return _Variant(own, settings)
        # All of 0.2's mixers of one kind shared their settings, and a model without any had the default `ssm` section.
        others = [block.get("mixer", {}) for name, block in model.blocks.items() if model.mixer_type(name) == kind]
        known = [*others, *[mixer] * (kind == "mamba")] if self.has_no_blocks else []
        return _Variant(own, settings, next(iter(known), {}))


@dataclass(frozen=True)
class _Variant:
    """A variant is a block of the checkpoint, called `own` there, with the overrides for some of its layers."""

    own: str
    settings: Draft
    mixer: dict[str, Any] | None = None
    """If the config gives these layers another kind of mixer, this is what is known of it beside the overrides."""

    @property
    def replaces_mixer(self) -> bool:
        return self.mixer is not None

    @property
    def identity(self) -> tuple[str, str]:
        return self.own, repr(self.settings.plain())

    def whole(self, model: Pretrained) -> Draft:
        block = Draft.of(model.blocks[self.own], self.settings.log)
        if self.replaces_mixer:
            block.set("mixer", self.mixer)
        block.merge(self.settings)
        return block


def _name(variants: list[_Variant], model: Pretrained, stays_fixed: bool) -> dict[tuple[str, str], str]:
    """The first variant of a block keeps its name, and so inherits its settings. The others get new names."""
    names: dict[tuple[str, str], str] = {}
    for each in variants:
        if not each.replaces_mixer and each.own not in names.values() and (stays_fixed or not model.is_fixed):
            names[each.identity] = each.own
            continue
        stem = each.own if not model.is_fixed and not each.replaces_mixer else None
        stem = stem or each.settings.get("mixer.type") or model.mixer_type(each.own)
        candidates = (stem if number == 1 else f"{stem}_v{number}" for number in count(1))
        names[each.identity] = next(name for name in candidates if name not in (*model.blocks, *names.values()))
    return names


def _needs_no_move(decoder: Draft, model: Pretrained) -> bool:
    """Return whether each block of the config is one of the checkpoint's, or a whole block of its own."""
    if FIXED_BLOCK in decoder:
        return model.is_fixed
    named = dict(decoder.copy().section("blocks").sections())
    return all(
        (name in model.blocks and not model.is_fixed) or (name in named and "mlp.intermediate_size" in named[name])
        for name in (*named, *decoder.typed("pattern", list, []))
    )


def _name_types(override: Draft, block: dict[str, Any]) -> None:
    """0.4 checks a section's keys against its type before it merges, so the section must repeat the checkpoint's."""
    types = Draft.of(block, override.log)
    for path, section in walk(override):
        kind = types.get(".".join((*path, "type")))
        is_open = not section.sources("type") and path[-1:] != ("initialization",)
        if is_open and kind != section.get("type") and kind and (kind not in _DEFAULT_TYPES or "type" in section):
            section.set("type", kind, "As in the pretrained model. 0.4 needs it to read the keys beside it.")


def _explained(block: Draft, *, is_copy: bool) -> dict[str, Any]:
    """Return the block's tree, with a reason on each override that had none."""
    reason = "This new block copies the pretrained model's." if is_copy else "The pretrained model has this block."
    for section in _sections(block):
        for key, leaf in section.tree.items():
            if isinstance(leaf, Leaf) and leaf.sources and not leaf.reason:
                section.tree[key] = replace(leaf, reason=reason)
    return block.tree


def _forget(base_model: Draft, keys: set[str]) -> None:
    """Treat these source keys as if the config had never had them."""
    for key in keys:
        base_model.log.source.pop(key, None)
    for section in _sections(base_model):
        for name, leaf in section.tree.items():
            if isinstance(leaf, Leaf):
                section.tree[name] = replace(leaf, sources=tuple(each for each in leaf.sources if each not in keys))


def _sections(section: Draft) -> list[Draft]:
    return [section, *(each for _, child in section.sections() for each in _sections(child))]
