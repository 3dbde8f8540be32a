from blockport.transformers import BlockportConfig, BlockportForCausalLM  # noqa: F401
