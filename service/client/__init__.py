"""This package is a client of the REST API."""
