"""This package holds the operations that users call."""
