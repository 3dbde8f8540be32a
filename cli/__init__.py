"""This package is the command line. Its commands parse options, call the library and print a report."""
