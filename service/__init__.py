"""This package is the server: the zoo of models, its jobs, the REST API, the Hub's protocol and the pages."""
