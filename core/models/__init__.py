"""Keras files, and how a table's columns become a model's inputs."""
