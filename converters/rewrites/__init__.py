"""This package changes how a model is stored without changing what it computes."""
