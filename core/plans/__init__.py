"""Runs Federated Compute plans, client and server, on stock TensorFlow."""
