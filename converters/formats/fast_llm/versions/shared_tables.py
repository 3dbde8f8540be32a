"""Fast-LLM may build one rotary table and one mask for several attention layers, from the last one's settings."""

from collections.abc import Iterator

from blockport.converters.core.draft import Draft, leaves
from blockport.converters.formats.fast_llm.versions import eras
from blockport.converters.formats.fast_llm.versions.eras import Provenance
from blockport.converters.formats.fast_llm.versions.sections import blocks, is_attention
from blockport.model.config.base import dotted


def share_among_blocks(model: Draft, provenance: Provenance) -> None:
    """Give all blocks the last one's rotary and window, since early 0.3 had one of each for the whole model."""
    for key, group in _groups({name: block.section("mixer") for name, block in blocks(model)}, provenance):
        if key == "rotary" and _differ_in_head_size(group):
            raise model.refuse(
                "decoder.blocks",
                "0.3.0 cannot have run this: its rotary blocks differ in head_size",
                "Give them one head_size, or restore the config that the run saved",
            )
        last = list(group)[-1]
        for name, mixer in group.items():
            if _adopt(mixer, group[last], key, f"0.3.0 ran every block with the {key} of the last one, `{last}`."):
                model.log.warn(
                    f"Block `{name}` states its own {key}, but Fast-LLM 0.3.0 gave it that of `{last}`, the last entry "
                    "of `blocks`, and so does this conversion. Saving sorts those entries, so in training another one "
                    "may have been last: check the training config, and correct the source if so."
                )


def share_within_stochastic_mixers(model: Draft, provenance: Provenance) -> None:
    """Give the main part of a stochastic mixer the last part's rotary and window, as later versions do."""
    for name, block in blocks(model):
        mixer = block.section("mixer")
        if mixer.get("type") != "stochastic":
            continue
        parts = mixer.section("mixers")
        order = sorted(parts) if provenance.era == "0.4" else list(parts)
        main = mixer.typed("main_mixer_name", str, min(order, default=""))
        for key, group in _groups({part: parts.child(part) for part in order}, provenance):
            if main not in group or (key == "rotary" and _differ_in_head_size(group)):
                continue
            last = list(group)[-1]
            differ = any(part.get(key) != group[main].get(key) for part in group.values())
            if differ and (provenance.code_date or provenance.earliest) <= eras.MAPPINGS_SORTED:
                model.log.warn(
                    f"The attention mixers of block `{name}` differ in {key}, and Fast-LLM used the last one's. Saving "
                    f"sorts `mixers`, so in a run from before {eras.MAPPINGS_SORTED} another may have been last: if "
                    "so, put them into the order of the training config in the source."
                )
            if _adopt(group[main], group[last], key, f"Fast-LLM ran it with the {key} of the last part, `{last}`."):
                model.log.warn(
                    f"In block `{name}` the main mixer `{main}` states its own {key}, but Fast-LLM gave it that of "
                    f"`{last}`, the last attention among `mixers`, and so does this conversion."
                    + (" Only flash attention, in 16 bits, keeps each part's window." if key == "window_size" else "")
                )


def _groups(mixers: dict[str, Draft], provenance: Provenance) -> Iterator[tuple[str, dict[str, Draft]]]:
    """Yield each shared setting with its mixers. Flash attention needs no mask, so it keeps its own window."""
    attention = {name: mixer for name, mixer in mixers.items() if is_attention(mixer)}
    if rotated := {name: mixer for name, mixer in attention.items() if mixer.get("rotary.type", "none") != "none"}:
        yield "rotary", rotated
    if masked := {
        name: mixer for name, mixer in attention.items() if not (provenance.half_precision and may_flash(mixer))
    }:
        yield "window_size", masked


def may_flash(mixer: Draft) -> bool:
    return mixer.typed("use_flash_attention", bool, True) and mixer.get("implementation", "auto") in ("auto", "flash")


def _differ_in_head_size(group: dict[str, Draft]) -> bool:
    return len({mixer.count("head_size", 128) for mixer in group.values()}) > 1


def _adopt(mixer: Draft, donor: Draft, key: str, reason: str) -> bool:
    """Give a mixer the donor's value of a setting, and tell whether that changed it."""
    if mixer.get(key) == donor.get(key):
        return False
    own = mixer.copy()
    mixer.drop(key, reason)
    if (node := donor.node(key)) is not None:
        mixer.put(key, node, reason)
        for path, leaf in leaves(node, (key,)):
            if own.get(dotted(path)) == leaf.value:
                mixer.credit(dotted(path), own.sources(dotted(path)))
    return True
