"""This package merges a LoRA adapter that PEFT saved into the weights of a checkpoint."""
