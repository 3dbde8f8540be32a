"""This package stores a zoo in one data directory."""
