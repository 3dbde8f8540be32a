"""This package serves the web pages. A page is a route in `pages` and a file in `templates`, listed in `site`."""
