"""This package holds the routes of the pages."""
