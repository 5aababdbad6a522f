"""Graph rewrites that make a step fast, and safe, under XLA."""
