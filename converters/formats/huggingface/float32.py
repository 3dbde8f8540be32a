"""transformers keeps a few tensors in float32 when it loads a model in 16 bits. This module names them."""

import re

from blockport.converters.core.checkpoint import Checkpoint
from blockport.converters.formats.native import HUGGINGFACE_SECTION

_SELECTION_BIAS = r"\.router_selection_bias"
"""Every type that has this bias keeps it. Its values are large and close together, and they pick the experts."""
_ROUTER = r"\.router\.weight"
_BY_TYPE = {
    "deepseek_v3": (_ROUTER,),
    "kimi_linear": (_ROUTER, r"\.mixer\.dt_bias"),
    "nemotron_h": (_ROUTER,),
    "olmo_hybrid": (r"\.mixer\.A_log",),
}


def float32_pattern(*model_types: object) -> str:
    """Return the regular expression that finds these tensors by their native names, for a model of these types."""
    endings = [_SELECTION_BIAS, *(ending for name in model_types for ending in _BY_TYPE.get(str(name), ()))]
    return f"({'|'.join(endings)})$"


def float32_tensors(checkpoint: Checkpoint, becomes: object = None) -> set[str]:
    """Return the native names of the tensors that are kept by the type that the model had, or the one it `becomes`."""
    pattern = re.compile(float32_pattern(checkpoint.carried.get(HUGGINGFACE_SECTION, {}).get("model_type"), becomes))
    return set(filter(pattern.search, checkpoint.tensors))
