"""In 0.2, a block's number decided two of its settings: its window and its learning-rate scale."""

from blockport.converters.core.draft import Draft
from blockport.converters.core.option_names import option
from blockport.converters.formats.fast_llm.versions import eras
from blockport.converters.formats.fast_llm.versions.eras import Provenance


def block_numbers(transformer: Draft, ssm: Draft | None, depth: int, extra: int, provenance: Provenance) -> list[int]:
    """Blocks count from 1. Those of the extra heads at first all had the last block's number, and later counted on."""
    change = eras.HEADS_NUMBERED if ssm is None else eras.PARALLEL_SSM
    if provenance.latest < change or (ssm is not None and "normalization" in ssm):
        repeats = True
    elif provenance.earliest >= change:
        repeats = False
    elif provenance.code_date is not None:
        repeats = provenance.code_date < change
    else:
        repeats = False
        if transformer.get("window_size") and depth < transformer.count("max_window_layers", 0, 0) <= depth + extra:
            transformer.log.warn(
                f"max_window_layers reaches only the extra prediction heads, as it has since {change}. In older code "
                f"they followed the last block: for such a source, pass {option('code_date')}."
            )
    return [min(number, depth) if repeats else number for number in range(1, depth + extra + 1)]


def layer_scales(transformer: Draft, count: int) -> list[float | None]:
    """List the learning-rate scales by block number."""
    scales = transformer.typed("per_layer_lr_scale", list, []) or [None] * (count + 1)
    if len(scales) != count + 1 or any(type(scale) not in (int, float, type(None)) for scale in scales):
        raise transformer.refuse(
            "per_layer_lr_scale",
            f"expected {count + 1} numbers (one unused), found {scales!r:.80}",
            "Give one unused number, and then one for each block",
        )
    return [None if scale == 1 else scale for scale in scales]


def is_windowed(section: Draft, number: int, provenance: Provenance) -> bool:
    if section.get("window_size") is None and not provenance.partial:
        return False
    if number >= section.count("max_window_layers", 0, 0):
        return True
    if provenance.partial and "num_layers" not in section:
        raise section.refuse(
            "max_window_layers", "it becomes a pattern of blocks", "To place them, add transformer.num_layers"
        )
    flash = provenance.half_precision and section.typed("use_flash_attention", bool, True)
    section.log.warn(
        "max_window_layers took effect only under flash attention, which needs a 16-bit training_dtype. "
        + (
            "This model ran that way, so its first blocks have no window here. In float32 it would window them all."
            if flash
            else "This config does not run that way, so every block has the window here, as it had in Fast-LLM. If the "
            "model was in fact trained in 16 bits, set distributed.training_dtype in the source and convert again."
        )
    )
    return not flash
