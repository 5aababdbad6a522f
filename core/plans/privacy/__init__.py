"""A plan's own clip and noise: what its checkpoint states, and what its graphs are seen to do."""
