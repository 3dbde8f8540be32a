"""A standalone folder's code is the source of `model`, with these two modules in place of blockport and pydantic."""
