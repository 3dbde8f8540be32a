"""`config` describes a model without importing torch, and the other modules build and run it."""
