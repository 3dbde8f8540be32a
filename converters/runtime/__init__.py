"""This package loads checkpoints into torch, and generates text with them."""
