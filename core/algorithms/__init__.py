"""The server's optimizers, learning-rate schedules, and state kept per client."""
