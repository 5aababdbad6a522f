"""Turning columns into a model's input arrays."""
