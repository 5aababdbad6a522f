"""A run's folder: its tables, its checkpoints and its record."""
