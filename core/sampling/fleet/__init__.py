"""Devices on a virtual clock: how fast they are, when they are there, and who reports in time."""
