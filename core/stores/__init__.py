"""Example stores: users' files, sharded by client and indexed."""
