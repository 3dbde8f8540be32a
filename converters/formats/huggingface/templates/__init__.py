"""This package holds the building blocks from which a model family is described."""
