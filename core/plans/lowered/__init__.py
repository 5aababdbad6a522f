"""A plan's client phase as a client program, which runs a block of clients in one call."""
