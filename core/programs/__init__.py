"""Client programs, and the runner that compiles them into blocks."""
