"""This package records who changed what, and tells the operator's webhooks."""
