"""This package changes how a model is stored without changing what it computes.

A rewrite takes a `Checkpoint` and returns another, and records in the log what it did. If it has nothing to do, it
returns the same object. Formats only choose among these rewrites.
"""
