"""This package holds what every route uses: error documents, paging, request bodies and the listener."""
