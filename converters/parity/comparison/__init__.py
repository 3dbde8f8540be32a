"""This package decides whether two results differ by more than rounding explains."""
