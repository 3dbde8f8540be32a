"""This package runs a model one sublayer at a time, in bounded memory."""
