"""Refuses a task whose keys are missing, conflict or would have no effect."""
