"""Federated analytics: a query on each client, and statistics across them."""
