"""This package migrates configs without their weights."""
