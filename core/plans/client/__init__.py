"""A plan's client phase, run whole, as a device runs it."""
