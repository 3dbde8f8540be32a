"""This package finds where tensors lie in files, without knowing what they mean."""
