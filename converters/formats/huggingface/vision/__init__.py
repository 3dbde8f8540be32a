"""A vision-language type wraps a text type. This package takes the two apart and puts them together."""
