"""Many trials of one task, and their comparison."""
