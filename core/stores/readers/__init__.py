"""Readers of users' files and providers."""
