"""These helpers start real servers, and drive them over HTTP and in a browser."""
