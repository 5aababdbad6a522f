"""Keras models: loading, saving, and what they take and give."""
