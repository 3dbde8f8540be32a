"""This package reads the checkpoints of Megatron-LM and Megatron-Bridge. It writes none."""
