"""Keras models as client programs: local training, evaluation and the server's step."""
