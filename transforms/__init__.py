"""Beam transforms, thin over `fedbeam.core`."""
