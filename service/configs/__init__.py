"""This package migrates the configs that requests send."""
