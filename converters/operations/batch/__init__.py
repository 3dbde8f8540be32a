"""Whole archives of checkpoints."""
