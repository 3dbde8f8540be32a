import dataclasses
from typing import Any

from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from blockport.model.cache import Cache, KeyValueCache

_OUTPUT_FIELDS = {each.name for each in dataclasses.fields(CausalLMOutputWithPast)}
CACHE_ARGUMENT = "cache" if "cache" in _OUTPUT_FIELDS else "past_key_values"
"""transformers renamed this argument during version 5."""


class BlockportCache(Cache):
    """This is the native cache with the methods that transformers' `generate` calls."""

    is_compileable = False
    is_croppable = False
    seen = 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.seen

    def reorder_cache(self, rows: Tensor) -> None:
        def select(value: Any) -> Any:
            if isinstance(value, KeyValueCache):
                value.buffers, value.padding = select(value.buffers), select(value.padding)
            elif isinstance(value, dict):
                return {key: select(child) for key, child in value.items()}
            elif isinstance(value, list | tuple):
                return type(value)(select(child) for child in value)
            return value.index_select(0, rows.to(value.device)) if isinstance(value, Tensor) else value

        self.lengths, self.states = select(self.lengths), select(self.states)
