"""This module finds the stored values that make a result NaN or infinite."""

from collections.abc import Mapping

import numpy as np

from blockport.converters.core.checkpoint import Weights
from blockport.converters.tensors.casts import decode
from blockport.converters.tensors.compare import read_strips
from blockport.converters.tensors.lazy import LazyTensor
from blockport.converters.tensors.nodes import Stored

_NAMED = 3


def explain_not_finite(inputs: Mapping[str, Weights], problem: str) -> str:
    """Say which inputs hold NaN or infinity, then the `problem`, then what to do. It reads every tensor.

    A later input is named only for what the earlier ones do not hold too, since a conversion copies such values.
    """
    seen: set[tuple[str, str]] = set()
    sentences, holders = [], []
    for role, tensors in inputs.items():
        found = [(name, kind) for name, tensor in tensors.items() if (kind := _kind(tensor))]
        if new := [f"{kind} in {_label(name, tensors[name])}" for name, kind in found if (name, kind) not in seen]:
            more = f", and such values in {len(new) - _NAMED} more tensors" * (len(new) > _NAMED)
            sentences.append(f"{role.capitalize()} holds {', '.join(new[:_NAMED])}{more}.")
            holders.append(role)
        seen.update(found)
    if not holders:
        advice = "Every stored value is finite, so look there for a setting or a weight that makes the result overflow."
    elif holders[0] == "the source":
        advice = "Use a checkpoint from before those values appeared, or convert this one as it is, without verifying."
    else:
        advice = f"Make {holders[0]} again, and repeat the check."
    return " ".join([*sentences, problem, advice])


def _kind(tensor: LazyTensor) -> str:
    kinds = set()
    for bits in read_strips(tensor):
        values = decode(bits, tensor.dtype)
        kinds |= {kind for kind, test in (("NaN", np.isnan), ("infinity", np.isinf)) if test(values).any()}
    return " and ".join(sorted(kinds))


def _label(name: str, tensor: LazyTensor) -> str:
    """Add the name that the tensor has in its file, if that is another."""
    stored = {extent.tensor for node in tensor.node.walk() if isinstance(node, Stored) for extent in node.extents}
    return f"{name} (stored as {stored.pop()})" if len(stored) == 1 and name not in stored else name
