"""Resolve a config against its datasets and checkpoint."""
