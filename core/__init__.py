"""The computation, with no pipeline in it."""
