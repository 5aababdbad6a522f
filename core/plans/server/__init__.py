"""A plan's server phase, of either version."""
