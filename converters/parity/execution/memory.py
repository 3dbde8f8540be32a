"""This module works out how much memory a check needs, from shapes alone."""

from collections.abc import Iterable

from blockport.converters.core.option_names import option
from blockport.converters.parity.execution.parts import Sublayer
from blockport.model.config import MoEConfig

EXPERT_VALUES = 1 << 27
"""A mixture whose experts have more values than this is run in groups of experts, none of which has more."""
_WORKING_ROOM = 1.25


def experts_on_disk(sublayer: Sublayer) -> dict[str, int]:
    """Map the path of each mixture that is too large to load whole to the number of its experts that run at a time."""
    groups = {}
    for prefix, leaf in sublayer.config.mlp.leaves().items() if sublayer.config.mlp else ():
        path = f"mlp.{prefix}".removesuffix(".")
        if isinstance(leaf, MoEConfig) and (values := _expert_values(sublayer, path)) > EXPERT_VALUES:
            groups[path] = max(EXPERT_VALUES * leaf.experts // values, 1)
    return groups


def expert_stacks(path: str) -> list[str]:
    return [f"{path}.layer_1.weight", f"{path}.layer_2.weight"]


def _expert_values(sublayer: Sublayer, path: str) -> int:
    return sum(sublayer.tensors[name].size for name in expert_stacks(path))


def _loaded_values(sublayer: Sublayer) -> int:
    values = sublayer.parameters
    for path, count in experts_on_disk(sublayer).items():
        experts = sublayer.tensors[expert_stacks(path)[0]].shape[0]
        values -= _expert_values(sublayer, path) * (experts - count) // experts
    return values


def what_does_not_fit(sublayers: Iterable[Sublayer], device: object, free: int, *, copies: int = 1) -> str | None:
    """Explain why the largest sublayer cannot be run, or return None if it can.

    Other code holds several `copies` of a sublayer, and each with all its experts.
    """

    def needed(sublayer: Sublayer) -> float:
        return 4 * _WORKING_ROOM * (_loaded_values(sublayer) if copies == 1 else copies * sublayer.parameters)

    largest = max(sublayers, key=needed, default=None)
    if largest is None or needed(largest) <= free:
        return None
    return (
        f"The {largest.kind} of block {largest.block} needs {needed(largest) / 2**30:.3g} GiB in float32, "
        f"and {device} has {free / 2**30:.3g} GiB free. {more_memory()}"
    )


def more_memory() -> str:
    return f"Run the check on a machine or a {option('device')} with more free memory."
