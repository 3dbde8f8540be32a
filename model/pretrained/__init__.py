"""These classes make the model a transformers model. They import nothing of the converters, so they can stand alone."""

from blockport.model.pretrained.cache import BlockportCache
from blockport.model.pretrained.config import BlockportConfig
from blockport.model.pretrained.tasks import BlockportForCausalLM, BlockportForSequenceClassification, BlockportModel

__all__ = [
    "BlockportCache",
    "BlockportConfig",
    "BlockportForCausalLM",
    "BlockportForSequenceClassification",
    "BlockportModel",
]
