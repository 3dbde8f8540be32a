"""A conversion job makes a new revision of a model in another format."""
