"""Aggregation stages: what happens to an update between a client and the model."""
