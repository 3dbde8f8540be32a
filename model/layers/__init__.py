"""Blocks and mixers are built from these layers."""
