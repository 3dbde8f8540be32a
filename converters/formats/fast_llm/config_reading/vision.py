"""This module brings the vision encoder of a `multimodal` config, from late 0.3 on, to one spelling."""

from blockport.converters.core.draft import Draft
from blockport.converters.formats.fast_llm.config_reading import from_0_3
from blockport.converters.formats.fast_llm.versions import eras
from blockport.converters.formats.fast_llm.versions.eras import Provenance
from blockport.converters.formats.fast_llm.versions.sections import blocks, is_attention, mixers
from blockport.converters.formats.fast_llm.versions.shared_tables import share_within_stochastic_mixers
from blockport.model.config.vision import ENCODER

MULTIMODAL = "multimodal"


def has_encoder(model: Draft, provenance: Provenance) -> bool:
    return provenance.model_type == MULTIMODAL or ENCODER in model or "image_token_index" in model


def date_by_keys(model: Draft, provenance: Provenance) -> None:
    """Narrow down the date before anything else depends on it."""
    provenance.since(eras.FIRST_VISION)
    if f"{ENCODER}.patch_convolution" in model:
        provenance.until(eras.PATCHES_LINEAR)


def settle_encoder(model: Draft, provenance: Provenance) -> None:
    """Call the encoder's stack `decoder`, so that the steps for blocks serve it too, and take those of 0.3."""
    vision = model.section(ENCODER)
    if "decoder" in vision:
        raise vision.refuse("decoder", "unknown key; the blocks of a vision encoder are under `encoder`", "Rename it")
    vision.move("patch_convolution.convolution", "patch_convolution.patch_embeddings")
    vision.rename({"encoder": "decoder", "patch_convolution": "embeddings"})
    model.move("image_token_index", "image_token_index", vision)
    from_0_3.settle_mamba(vision, provenance)
    from_0_3.settle_changed_defaults(vision, provenance)
    if provenance.written_by_fast_llm:
        share_within_stochastic_mixers(vision, provenance)
    if provenance.era != "0.4" or provenance.version == "0.3.0":
        _settle_late_0_3(vision, provenance)


def _settle_late_0_3(vision: Draft, provenance: Provenance) -> None:
    attention = [mixer for _, block in blocks(vision) for mixer in mixers(block) if is_attention(mixer)]
    if not provenance.partial and any(mixer.typed("cross_document_attention", bool, True) for mixer in attention):
        vision.log.warn(
            "The vision encoder leaves cross_document_attention on, so Fast-LLM 0.3 let each patch attend to the other "
            "images of its batch, and to their padding. Here, as in 0.4, it sees only its own image, so the logits "
            "will differ from those of training."
        )
    question = "`default_2d` rotary at first gave rows and columns the same frequencies, and later each its own."
    for mixer in attention if provenance.written_by_fast_llm else ():
        if mixer.get("rotary.type") == "default_2d" and provenance.predates(eras.AXES_APART, question):
            mixer.set("rotary.shared_frequencies", True, "Fast-LLM computed it so when this was written.")
