"""A diff lists what differs between two revisions."""
