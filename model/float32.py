"""transformers keeps a few tensors in float32 when it loads a model in 16 bits. This module names them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from blockport.model.document import HUGGINGFACE_SECTION

_SELECTION_BIAS = r"\.router_selection_bias"
"""Every type that has this bias keeps it. Its values are large and close together, and they pick the experts."""
_ROUTER = r"\.router\.weight"
_BY_TYPE = {
    "deepseek_v3": (_ROUTER,),
    "kimi_linear": (_ROUTER, r"\.mixer\.dt_bias"),
    "nemotron_h": (_ROUTER,),
    "olmo_hybrid": (r"\.mixer\.A_log",),
}


def float32_tensors(names: Iterable[str], carried: Mapping[str, Any], becomes: object = None) -> list[str]:
    """Choose among native names by the `model_type` that a checkpoint has `carried`, and the one that it `becomes`."""
    types = (carried.get(HUGGINGFACE_SECTION, {}).get("model_type"), becomes)
    endings = [_SELECTION_BIAS, *(ending for name in types for ending in _BY_TYPE.get(str(name), ()))]
    return list(filter(re.compile(f"({'|'.join(endings)})$").search, names))
