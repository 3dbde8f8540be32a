"""This package holds the forms that start jobs. Each module turns the fields of one form into a request."""
