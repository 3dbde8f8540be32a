"""This package describes tensors as lazy expressions over byte ranges, and streams them into files."""
