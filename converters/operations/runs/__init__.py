"""A run is a trainer's experiment folder. These modules migrate its config and its last checkpoint together."""
