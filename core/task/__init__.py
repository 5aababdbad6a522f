"""Reading and checking task files."""
