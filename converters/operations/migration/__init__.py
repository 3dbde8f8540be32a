"""Migrating configs without their weights."""
