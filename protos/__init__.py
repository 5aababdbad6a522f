"""Wire formats and the task schema."""
