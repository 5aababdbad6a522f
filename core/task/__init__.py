"""Reading a task, checking it and resolving it."""
