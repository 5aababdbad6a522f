"""The types that the layers above share."""
