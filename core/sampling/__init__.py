"""Who takes part in each round."""
