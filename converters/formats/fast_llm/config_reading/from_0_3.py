"""This module translates early 0.3 to late 0.3, and that to 0.4. One version string covers all three."""

from blockport.converters.core.draft import Draft, leaves
from blockport.converters.formats.fast_llm.versions import eras
from blockport.converters.formats.fast_llm.versions.dialects import OLD_LOSS_KEYS
from blockport.converters.formats.fast_llm.versions.eras import Provenance
from blockport.converters.formats.fast_llm.versions.sections import EARLY_NAMES, blocks, mixers, walk
from blockport.model.config.base import dotted
from blockport.model.config.model import MAX_BLOCKS


def is_early(model: Draft) -> bool:
    return "embeddings_layer" in model or "output_layer" in model


def rename_sections(model: Draft) -> None:
    model.default(
        "output_layer.tied_weight", True, "0.3.0 tied the output matrix by default, and later versions do not."
    )
    for old in ("embeddings_layer", "output_layer"):
        if model.get(EARLY_NAMES[old]):
            raise model.refuse(
                old,
                f"this is the older name of `{EARLY_NAMES[old]}`, so only one may be given",
                "Remove one of the two",
            )
    model.rename(EARLY_NAMES)


def date_by_keys(model: Draft, provenance: Provenance) -> None:
    """Tell late 0.3 from 0.4, and narrow down when in late 0.3."""
    provenance.since(eras.SECTIONS_RENAMED)
    head = model.section("head.head" if "head.head" in model else "head")
    sections = [section for _, section in walk(model)]
    types = [section.get("type") for section in sections]
    if "embeddings.hidden_size" in model:
        provenance.until(eras.HIDDEN_SIZE_MOVED)
    if "mamba_2" in types or "discrete_mamba_2" in types or any("x_projection_layer" in each for each in sections):
        provenance.until(eras.MAMBA_1_REMOVED)
    if any(key in head for key in OLD_LOSS_KEYS) or any("rotary.triton" in each for each in sections):
        provenance.until(eras.LOGITS_UNSCALED)
    if "head.type" in model:
        provenance.until(eras.VERSION_0_4 + eras.DAY)
    if "losses" in head:
        provenance.since(eras.LOGITS_UNSCALED)
    # Fast-LLM always wrote `head.type` while there was one. A training config need not, and may then be of either era.
    if provenance.written_by_fast_llm and provenance.latest > eras.VERSION_0_4:
        provenance.since(eras.VERSION_0_4)
    dated_late = provenance.code_date is not None and provenance.earliest <= provenance.code_date < eras.VERSION_0_4
    provenance.era = "0.4" if provenance.latest > eras.VERSION_0_4 and not dated_late else "0.3 (late)"
    if provenance.written_by_fast_llm and provenance.version == "0.3.0":
        provenance.until(eras.VERSION_0_4 + 2 * eras.DAY)


def flatten_head(model: Draft, provenance: Provenance) -> None:
    """Late 0.3's multi-token head held a block for each head, the first included."""
    model.move("embeddings.hidden_size", "hidden_size")
    if model.get("head.type") == "multi_token_prediction":
        outer = model.detach("head")
        count = outer.count("prediction_heads", 1, 1, MAX_BLOCKS)
        model.put("head", outer.detach("head"))
        outer.rename({key: f"head.{key}" for key in ("prediction_heads", "prediction_loss_coefficient")}, model)

        decoder = model.section("decoder")
        depth = decoder.count("num_blocks", 12, 0, MAX_BLOCKS)
        named = {name: block.tree for name, block in blocks(model)}
        pattern = decoder.typed("pattern", list, list(named)) or list(named)
        block = outer.detach("block")
        outer.move("lr_scale", "lr_scale", block)
        same = [name for name, tree in named.items() if Draft(model.log, tree).plain() == block.plain()]
        name = same[0] if same else "prediction" + "_" * len(named) * ("prediction" in named)
        decoder.pop("block")
        for path, leaf in leaves(named[name]) if same else ():
            block.credit(dotted(path), leaf.sources)
        decoder.put("blocks", {**named, name: block.tree})
        reason = "The first prediction head's block is now the decoder's last."
        decoder.set("type", "pattern")
        decoder.set("pattern", [*(pattern * depth)[:depth], name], reason)
        decoder.set("num_blocks", depth + 1, reason)
        model.set("prediction_blocks", [name] * (count - 1))
        model.credit("head.prediction_heads", outer.sources("type"))
        outer.drop(outer, "Multi-token prediction is now part of the one head.")
        provenance.heads_own_blocks = True
    if model.get("head.type", "language_model_head") != "language_model_head":
        raise model.refuse(
            "head.type",
            f"expected a language model head, found {model.get('head.type')!r:.80}",
            "Name the checkpoint or config of a language model",
        )
    model.drop("head.type", "There is only one type of head.")


def settle_mamba(model: Draft, provenance: Provenance) -> None:
    """`mamba` meant Mamba 1 until that was removed, and the grouped mixer, until then `mamba_2`, took its name."""
    found = [mixer for _, block in blocks(model) for mixer in mixers(block) if mixer.get("type") == "mamba"]
    if not found:
        return
    if provenance.has_tensor(".x_proj.weight"):
        provenance.until(eras.MAMBA_1_REMOVED)
    elif provenance.latest >= eras.MAMBA_1_REMOVED and (
        provenance.has_tensor(".dt_in_proj.weight")
        or any(key in mixer for mixer in found for key in ("d_xb", "repeat_kv_before_conv", "dt_input_layer"))
    ):
        provenance.since(eras.MAMBA_1_REMOVED)
    if not provenance.predates(eras.MAMBA_1_REMOVED, "the mixer type `mamba` may mean Mamba 1 or the grouped Mamba 2."):
        for mixer in found:
            mixer.set("type", "mamba_2", "Since December 2025 Fast-LLM's `mamba` is what was `mamba_2`.")


def settle_changed_defaults(model: Draft, provenance: Provenance) -> None:
    for _, block in blocks(model):
        for mixer in mixers(block):
            unnamed = mixer.get("type") == "stochastic" and mixer.get("main_mixer_name") is None
            if unnamed and (provenance.code_date or provenance.earliest) <= eras.MAPPINGS_SORTED:
                model.log.warn(
                    "A stochastic mixer does not name its main one, so the first in alphabetical order is used, as "
                    f"Fast-LLM does on loading. In a run from before {eras.MAPPINGS_SORTED} it was the first in the "
                    "training config: if that is another, set main_mixer_name in the source."
                )
            if mixer.get("type") == "kda" and mixer.get("normalization.activation") is None:
                question = "the output gate of `kda` is left at its default, which was first sigmoid and then silu."
                if provenance.predates(eras.KDA_GATE_SILU, question):
                    mixer.set("normalization.activation", "sigmoid", "The default when this was written.")

    scale = model.typed("head.logits_scale_factor", float, 1.0)
    question = f"logits_scale_factor ({scale:g}) at first scaled the logits, and later only the training loss."
    if scale != 1 and not provenance.predates(eras.LOGITS_UNSCALED, question):
        model.move("head.logits_scale_factor", "head.loss_logits_scale")
        model.log.note(
            f"This version of Fast-LLM applies logits_scale_factor ({scale:g}) to the training loss alone, so the "
            "model's logits are not scaled."
        )
