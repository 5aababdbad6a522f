"""The server's aggregation intrinsics, on NumPy and Arrow."""
